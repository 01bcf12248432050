"""`gait identify` and `gait compare`."""

import csv
import io
import os
import shutil
import sys

import av
import numpy as np
import pytest

from gaitcli.gallery import walks
from gaitcli.gallery.database import Gallery
from gaitcli.recognition.decision import RejectionReason
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.embedding_statistics import EmbeddingStatistics
from gaitcli.runtime import cpu
from gaitcli.zoo import modelfile
from tests.clips import PEOPLE, get_clip_path, read_middle_frames, write_masks, write_video

BLANK_FRAMES = [np.full((120, 160, 3), 90, np.uint8)] * 10
OUT_OF_DISTRIBUTION = RejectionReason.OUT_OF_DISTRIBUTION.value


@pytest.fixture
def identify_track(run_gait):
    """A function that runs `gait identify` successfully and returns the JSON of the only track."""

    def get_track(*arguments):
        result = run_gait("identify", *arguments, "--json")
        assert result.status == 0
        (track,) = result.records[0]["tracks"]
        return track

    return get_track


def test_each_person_is_identified_in_another_clip(run_gait, enrolled_gallery):
    result = run_gait("identify", *(get_clip_path(name, 2) for name in PEOPLE), "--json")
    assert (result.status, result.stderr) == (0, "")
    for name, record in zip(PEOPLE, result.records, strict=True):
        (track,) = record["tracks"]
        assert (record["video"], record["error"]) == (str(get_clip_path(name, 2)), None)
        assert (track["track"], track["outcome"], track["id"], track["reason"]) == (1, "match", name, None)
        assert 0 <= track["start"] < track["end"]
        scores = [candidate["score"] for candidate in track["candidates"]]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True)


def test_search_does_not_modify_the_gallery(identify_track, enrolled_gallery):
    original = enrolled_gallery.read_bytes()
    identify_track(get_clip_path("ada", 2))
    assert enrolled_gallery.read_bytes() == original


def test_impostor_is_unknown(run_gait, identify_track, enrolled_gallery):
    run_gait("forget", "ben", "--yes")
    track = identify_track(get_clip_path("ben", 2))
    assert (track["outcome"], track["id"], len(track["candidates"])) == ("unknown", None, 2)


def test_lower_false_name_rate_raises_the_threshold(identify_track, enrolled_gallery):
    video = get_clip_path("ada", 2)
    lenient, strict = (identify_track(video, "--false-name-rate", rate) for rate in (0.2, 0.001))
    assert lenient["threshold"] < strict["threshold"]


def test_each_bad_input_gets_one_error_and_blocks_no_other(run_gait, enrolled_gallery, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    (tmp_path / "directory").mkdir()
    write_video("blank.mp4", BLANK_FRAMES)
    bad_inputs = ["./missing.mp4", "empty.mp4", "text.mp4", "directory", "blank.mp4"]
    result = run_gait("identify", *bad_inputs, get_clip_path("ada", 1), "--json")
    *failures, success = result.records
    assert (result.status, success["tracks"][0]["id"]) == (1, "ada")
    assert [record["video"] for record in failures] == bad_inputs
    assert all(record["error"] and record["tracks"] == [] for record in failures)
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == bad_inputs


def test_empty_gallery_gives_one_error_line_and_no_file(run_gait, gait_home):
    result = run_gait("identify", get_clip_path("ada", 1), get_clip_path("ben", 1), "--json")
    (line,) = result.stderr.splitlines()
    assert result.status == 1 and "is empty" in line and "gait enroll VIDEO --id NAME" in line
    assert ["is empty" in record["error"] for record in result.records] == [True, True]
    assert not (gait_home / "gallery.sqlite").exists()


def test_markup_in_names_is_printed_literally(run_gait, enrolled_gallery, tmp_path):
    run_gait("rename", "ada", "=[bold]李:smile:")
    shutil.copy(get_clip_path("ada", 1), tmp_path / "[red] é 1.mp4")
    (tmp_path / "notes.txt").write_text("not a video")
    table = run_gait("identify", tmp_path).stdout
    assert "[red] é 1.mp4" in table and "=[bold]李:smile:" in table
    (row,) = csv.DictReader(io.StringIO(run_gait("identify", tmp_path, "--csv").stdout))
    assert (row["outcome"], row["id"]) == ("match", "'=[bold]李:smile:")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a file name")
def test_undecodable_file_name_is_accepted(run_gait, identify_track, warm_cache, tmp_path):
    video = shutil.copy(get_clip_path("ada", 1), tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert run_gait("enroll", video, "--id", "Lovelace").status == 0
    assert ",match,Lovelace," in run_gait("identify", video, "--csv").stdout
    assert identify_track(video, "--report", tmp_path / "report.html")["id"] == "Lovelace"


def test_subdirectories_are_not_searched_by_default(run_gait, enrolled_gallery, tmp_path):
    (tmp_path / "2030").mkdir()
    shutil.copy(get_clip_path("ada", 2), tmp_path / "2030")
    assert run_gait("identify", tmp_path).status == 1


def test_recorded_time_is_null_without_a_timestamp(run_gait, enrolled_gallery):
    assert run_gait("identify", get_clip_path("ben", 2), "--json").records[0]["recorded"] is None


def test_who_reports_when_one_person_was_recorded(run_gait, enrolled_gallery, tmp_path):
    year = tmp_path / "2030"
    (year / "06").mkdir(parents=True)
    shutil.copy(get_clip_path("ada", 2), year / "06" / "door_2030-06-30_09-18-04.mp4")
    shutil.copy(get_clip_path("ben", 2), year / "ben.mp4")
    write_video(year / "blank.mp4", BLANK_FRAMES)
    with av.open(get_clip_path("ada", 1)) as source, av.open(year / "tagged.mkv", "w") as target:
        target.metadata["creation_time"] = "2030-01-02T03:04:05Z"
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.mux(packet)

    result = run_gait("identify", tmp_path, "--recursive", "--who", "ada", "--json")
    from_metadata, from_file_name = (record["recorded"] for record in result.records)
    assert (result.status, result.stderr) == (0, "")
    assert (from_metadata, from_file_name[:19]) == ("2030-01-02T03:04:05+00:00", "2030-06-30T09:18:04")
    assert "2030-06-30 09:18:04" in run_gait("identify", tmp_path, "-r", "--who", "ada").stdout


def test_who_suggests_a_similar_name(run_gait, enrolled_gallery):
    assert "did you mean 'ada'" in run_gait("identify", get_clip_path("ada", 2), "--who", "adda").stderr


def test_url_input_suggests_watch_without_the_password(run_gait, enrolled_gallery):
    result = run_gait("identify", "rtsp://admin:hunter2@127.0.0.1/door", "--json")
    assert result.status == 1 and "gait watch" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize(("second", "outcome"), [("cleo", "same"), ("ben", "unknown")])
def test_compare_needs_no_gallery_and_stores_nothing(run_gait, gait_home, tmp_path, second, outcome):
    videos = [
        write_video(tmp_path / f"{number}.mp4", read_middle_frames(get_clip_path(name, number)))
        for number, name in enumerate(["cleo", second], 1)
    ]
    (record,) = run_gait("compare", *videos, "--json").records
    assert record["outcome"] == outcome and (record["score"] >= record["threshold"]) == (outcome == "same")
    assert [path.name for path in gait_home.iterdir()] == ["models"]


def test_concurrent_tracks_do_not_share_a_name(run_gait, enrolled_gallery, get_pair_video):
    (record,) = run_gait("identify", get_pair_video("ada", "ada"), "--json").records
    tracks = [track for track in record["tracks"] if track["candidates"]]
    assert [track["candidates"][0]["id"] for track in tracks] == ["ada", "ada"]
    assert {track["id"] for track in tracks} == {"ada", None}


def test_expired_person_is_not_matched_until_renewed(run_gait, identify_track, enrolled_gallery):
    video = get_clip_path("ada", 1)
    warning = run_gait("enroll", video, "--id", "ada", "--expires", "2020-01-01").stderr
    assert "expired" in warning and "--expires" in warning
    assert sorted(candidate["id"] for candidate in identify_track(video)["candidates"]) == ["ben", "cleo"]
    run_gait("enroll", video, "--id", "ada", "--expires", "never")
    assert identify_track(video)["candidates"][0]["id"] == "ada"


def test_uncalibrated_model_ranks_but_does_not_identify(run_gait, enrolled_gallery, tmp_path):
    model = shutil.copy(modelfile.locate_model(None), tmp_path / "uncalibrated.safetensors")
    modelfile.update_metadata(model, {"calibration": {}})
    result = run_gait("identify", get_clip_path("ada", 1), "--model", model, "--json")
    (track,) = result.records[0]["tracks"]
    assert "gait models calibrate" in result.stderr
    assert (track["outcome"], track["candidates"][0]["id"]) == ("unknown", "ada")


@pytest.fixture
def loaded_model_keys(enrolled_gallery, monkeypatch):
    """The keys of the CPU models that the test loads."""
    keys, load_model = [], cpu.load_or_compile_model

    def record_load(key, *arguments):
        keys.append(key)
        return load_model(key, *arguments)

    monkeypatch.setattr(cpu, "load_or_compile_model", record_load)
    return keys


def test_cached_video_loads_no_network(identify_track, loaded_model_keys):
    identify_track(get_clip_path("ben", 2), "--device", "cpu")
    assert loaded_model_keys == []


def test_cached_video_with_another_model_loads_only_that_model(identify_track, loaded_model_keys):
    model = next(name for name in modelfile.SHIPPED_MODELS if name != modelfile.DEFAULT_MODEL)
    assert identify_track(get_clip_path("ben", 1), "--device", "cpu", "--model", model)["id"] == "ben"
    (key,) = loaded_model_keys
    assert GaitModel(model).hash in key


def test_mask_directories_are_enrolled_and_identified(run_gait, enrolled_gallery, tmp_path):
    names = ["ada", "ben"]
    with Gallery(enrolled_gallery).read_transaction() as db:
        directories = [
            write_masks(tmp_path / name, walks.load_latest_walks(db, name, 1)[0]) for name in names
        ]
    options = ["--silhouettes", "--gallery", tmp_path / "masks"]
    for directory in directories:
        assert run_gait("enroll", directory, "--id", directory.name, *options).status == 0
    records = run_gait("identify", *directories, "--json", *options).records
    assert [record["tracks"][0]["id"] for record in records] == names


@pytest.mark.parametrize(
    "options",
    [
        "--json --csv",
        "--annotate out.webm",
        "--fps 2",
        "--false-name-rate 1",
        "--false-name-rate nan",
        "--false-name-rate 1e-30",
        "--model no-such-model",
        "--device abacus",
        "--profile heavy",
        "--segmenter yolo",
        "--silhouettes --annotate out.mp4",
    ],
)
def test_usage_error_prints_one_line(run_gait, enrolled_gallery, options):
    result = run_gait("identify", get_clip_path("ada", 1), *options.split())
    assert (result.status, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_worker_processes_give_the_same_records(run_gait, enrolled_gallery, tmp_path):
    inputs = get_clip_path("ada", 2), tmp_path / "missing.mp4", get_clip_path("ben", 2)
    serial, parallel = (run_gait("identify", *inputs, "--json", "--jobs", jobs) for jobs in (1, 2))
    assert (parallel.status, parallel.records) == (1, serial.records)
    assert parallel.records[2]["tracks"][0]["id"] == "ben"


@pytest.fixture
def perturbation_checks(enrolled_gallery, monkeypatch):
    """Make every shape perturbation check fail, and list the similarities that the checks measured."""
    similarities, compute_similarity = [], EmbeddingStatistics.compute_perturbation_similarity

    def record_and_fail(statistics, embeddings):
        similarities.append(compute_similarity(statistics, embeddings))
        return 9

    monkeypatch.setattr(EmbeddingStatistics, "compute_perturbation_similarity", record_and_fail)
    return similarities


@pytest.mark.parametrize("jobs", [1, 2])
def test_perturbation_check_runs_only_above_the_threshold(run_gait, perturbation_checks, jobs):
    run_gait("forget", "cleo", "--yes")
    mated, impostor = get_clip_path("ben", 2), get_clip_path("cleo", 2)
    result = run_gait("identify", mated, impostor, "--json", "--no-cache", "--jobs", jobs)
    tracks = [record["tracks"][0] for record in result.records]
    assert [track["id"] for track in tracks] == [None, None]
    assert [track["reason"] == OUT_OF_DISTRIBUTION for track in tracks] == [True, False]
    (similarity,) = perturbation_checks

    run_gait("identify", mated)  # from the cache
    assert perturbation_checks[1:] == [pytest.approx(similarity, abs=0.02)]


def test_perturbation_check_applies_to_compare(run_gait, perturbation_checks):
    (record,) = run_gait("compare", get_clip_path("ben", 1), get_clip_path("ben", 2), "--json").records
    assert (record["outcome"], record["reason"]) == ("unknown", OUT_OF_DISTRIBUTION)


def test_perturbation_check_applies_to_watch(run_gait, perturbation_checks):
    (event,) = run_gait("watch", get_clip_path("ben", 2), "--json").records
    assert (event["id"], event["reason"]) == (None, OUT_OF_DISTRIBUTION)
