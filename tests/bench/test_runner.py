"""The contents and side effects of the speed benchmark. No test asserts on a duration."""

import json
from pathlib import Path

import numpy as np
import pytest

from gaitcli.bench import baseline, commands, measurement, networks, stages, training
from gaitcli.bench.measurement import BenchmarkConfig, Measurement
from gaitcli.bench.runner import run_benchmarks
from gaitcli.cli.bench.speed import print_speed_report
from tests.clips import get_clip_path


def disable_repeats_and_subprocesses(monkeypatch):
    monkeypatch.setattr(measurement, "MIN_TIMING_SECONDS", 0)
    monkeypatch.setattr(commands, "FAST_COMMAND_RUNS", 1)
    for section in (commands, networks, stages):
        monkeypatch.setattr(section, "run_in_subprocess", lambda function, *arguments: function(*arguments))


@pytest.fixture(scope="module")
def video_benchmark(tmp_path_factory, download_directory):
    """The record of the video sections on a 100-frame clip, and the `GAIT_HOME` that they were started in."""
    home = tmp_path_factory.mktemp("bench-home")
    (home / "models").symlink_to(download_directory, target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(home))
        disable_repeats_and_subprocesses(patch)
        record = run_benchmarks(
            [Path(get_clip_path("ben", 2))],
            ["stages", "commands"],
            model=None,
            profile=None,
            device="cpu",
            baseline=False,
            max_gallery_walks=100,
            progress=lambda *_: None,
        )
    return json.loads(json.dumps(record)), home


@pytest.fixture
def video_rows(video_benchmark):
    sections = video_benchmark[0]["sections"].values()
    return {row["name"].split(" (")[0]: row for section in sections for row in section}


@pytest.fixture
def run_section(run_gait):
    def run(name, *options):
        result = run_gait("bench", "--device", "cpu", "--json", "--only", name, *options)
        assert result.status == 0, result.stderr
        return result.records[0]["sections"][name]

    return run


def test_video_sections_count_frames(video_rows):
    assert video_rows["decoding alone"]["frames"] == 100
    assert video_rows["identify, first video, cached"]["frames"] == 100
    assert 50 < video_rows["embed"]["frames"] <= 100


def test_every_stage_and_command_reports_peak_memory(video_rows):
    assert {"detect", "segment and pose", "align", "embed", "gait --help", "gait list"} <= set(video_rows)
    assert all(row["peak_mb"] > 10 for row in video_rows.values())


def test_benchmark_does_not_write_to_gait_home(video_benchmark):
    assert [path.name for path in video_benchmark[1].iterdir()] == ["models"]


def test_report_prints_real_time_factor(video_benchmark, capsys):
    print_speed_report(video_benchmark[0])
    assert "real time" in capsys.readouterr().out


def test_network_is_compared_with_eager_baseline(run_section, monkeypatch):
    disable_repeats_and_subprocesses(monkeypatch)
    (row,) = run_section("networks", "--model", "hih-s", "--baseline")
    assert (row["name"], row["frames"]) == ("hih-s", 240)
    assert row["gain"] == row["plain_seconds"] / row["seconds"]


def test_eager_training_step_has_finite_losses():
    step, recipe = training.create_training_step("cpu", True, "compact", (4, 4))
    assert sum(recipe.clip_lengths) == 480
    assert step().isfinite().all()


def test_search_section_agrees_with_exact_search(run_section):
    rows = run_section("search", "--walks", "100")
    names = [row["name"].partition(": ")[2] for row in rows]
    assert names == ["open and search", "a further search", "enrol one more"]
    assert rows[1]["top1_equals_exact"] == 100


@pytest.fixture
def baseline_comparison(monkeypatch, tmp_path):
    """The rows for a 10 fps video with fixed network timings, and the workload passed to the networks."""
    workload = []
    timings = {"YOLO": (100, np.array([40.0, 10.0])), "HRNet": (75, np.array([20.0, 20.0]))}
    monkeypatch.setattr(baseline, "run_in_subprocess", lambda _, *args: workload.extend(args) or timings)
    config = BenchmarkConfig(
        videos=[],
        model=None,
        profile=None,
        device="cpu",
        baseline=True,
        max_gallery_walks=0,
        temporary_directory=tmp_path,
    )
    tracks = [{"start": 0, "end": 2, "outcome": "match"}, {"start": 3, "end": 4, "outcome": "unusable"}]
    identify = Measurement(name="identify", seconds=5, frames=100)
    rows = baseline.compare_with_baseline(config, [(100, 10.0, (1920, 1080))], [tracks], identify)
    return [row.to_record() for row in rows], workload


def test_speedup_factors_multiply_to_total(baseline_comparison):
    assert [row["gain"] for row in baseline_comparison[0]][-3:] == [2, 6, 12]


def test_baseline_workload_uses_video_frame_rate(baseline_comparison):
    assert baseline_comparison[1][:3] == [{(384, 640): 100}, 30, 20]


def test_baseline_yolo_runs_eager_and_optimized(monkeypatch, tmp_path):
    disable_repeats_and_subprocesses(monkeypatch)
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))
    assert (baseline.time_image_network("yolo", baseline.create_random_yolo(), (64, 64), "cpu") > 0).all()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--only", "nothing"], 2, "there is no section 'nothing'"),
        (["--root", "."], 2, "--root needs --dataset"),
        (["--dataset", "grew"], 2, "needs --root"),
        (["--dataset", "grew", "--root", ".", "clip.mp4"], 2, "VIDEO cannot be used with --dataset"),
        (["--dataset", "grown", "--root", "."], 2, "there is no data set 'grown'"),
        (["--model", "none"], 2, "there is no model none"),
        (["absent.mp4"], 1, "no such file"),
        ([Path(__file__), "--only", "stages"], 1, Path(__file__).name),
    ],
)
def test_invalid_arguments_print_one_error_line(arguments, status, message, run_gait):
    result = run_gait("bench", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.status == status
    assert message in line
