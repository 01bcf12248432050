import csv
import io
import json
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout

import cv2
import numpy as np
import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.cli.bench.accuracy import print_open_set_report
from gaitcli.errors import GaitError
from gaitcli.evaluation import evaluator
from gaitcli.evaluation.evaluator import compute_mean_silhouettes, evaluate_store
from gaitcli.evaluation.published import get_published_metrics
from gaitcli.models import gaitref
from gaitcli.zoo import modelfile
from tests.command import run_command
from tests.miniatures import DATASETS, create_miniature_dataset

EXPECTED_METRICS = {
    "casia-b": ["nm", "bg", "cl"],
    "casia-b-star": ["nm", "bg", "cl"],
    "gait3d": ["rank1", "rank5", "rank10", "map", "minp"],
    "grew": ["rank1", "rank5", "rank10", "rank20", "map", "minp"],
    "oumvlp": ["rank1", "rank1_valid"],
    "folder": ["rank1", "rank5", "map", "minp"],
}
MAIN_WITHOUT_VIDEO_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["av", "faiss", "openvino", "platformdirs", "ultralytics"]))
from gaitcli.cli import main
main()
"""


def run_bench(directory, dataset, *options):
    """Run `gait bench` on a miniature of `dataset` in `directory`, and return its standard output."""
    root = create_miniature_dataset(dataset, directory / "dataset", pickled=True)
    arguments = ["--dataset", dataset, "--root", root, "--store", directory / "store"]
    with redirect_stdout(io.StringIO()) as stdout:
        assert run_command("bench", *arguments, *options) == 0
    return stdout.getvalue()


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def gaitref_report(tmp_path_factory):
    """The printed report and the output directory of an untrained GaitRef on Gait3D."""
    directory = tmp_path_factory.mktemp("gaitref")
    training = {"dataset": "casia-b", "departures": ["steps 1 (paper: 80000)"]}
    path, network = directory / "model.safetensors", gaitref.GaitRef(gaitref.get_compact_config(True))
    modelfile.save_network(path, network, {"model": "gaitref", "training": training})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(directory))
        stdout = run_bench(directory, "gait3d", "--model", path, "--out", directory / "out", "--baseline")
    return stdout, directory / "out"


@pytest.fixture
def oumvlp_store(tmp_path):
    return prepare_dataset("oumvlp", create_miniature_dataset("oumvlp", tmp_path, pickled=True))


@pytest.mark.parametrize("dataset", [*DATASETS, "folder"])
def test_mean_silhouette_separates_stick_figures(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = json.loads(run_bench(tmp_path, dataset, "--model", "mean-silhouette", "--json"))
    assert list(record["metrics"].items()) == [(metric, 100) for metric in EXPECTED_METRICS[dataset]]
    assert record["people"] == 3


def test_grew_submission_is_written_without_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "unofficial" in run_bench(tmp_path, "grew", "--model", "mean-silhouette")
    with zipfile.ZipFile(tmp_path / "runs/grew-mean-silhouette/submission.zip") as archive:
        rows = list(csv.reader(archive.read("submission.csv").decode().splitlines()))
    assert [row[:3] for row in rows] == [["videoId", "rank1", "rank2"], *([f"P{n}x", n, n] for n in "123")]


def test_report_prints_paper_and_baseline_rows(gaitref_report):
    rows = [line.split() for line in gaitref_report[0].splitlines()]
    assert ["paper", "49.0", "69.3", "40.7", "25.3"] in rows
    assert ["mean", "silhouette", *["100.0"] * 5] in rows


def test_report_prints_differences_from_paper(gaitref_report):
    assert "trained on casia-b, and the paper's on gait3d" in gaitref_report[0]
    assert "steps 1 (paper: 80000)" in gaitref_report[0]


def test_saved_cmc_starts_at_rank1(gaitref_report):
    record = json.loads((gaitref_report[1] / "results.json").read_text())
    assert record["cmc"]["rank1"][0] == record["metrics"]["rank1"]


@pytest.mark.parametrize("name", ["cmc.png", "det.png", "skeletons.png"])
def test_saved_plot_is_not_blank(gaitref_report, name):
    assert cv2.imread(str(gaitref_report[1] / name)).std() > 10


def test_template_distance_evaluates_shipped_model(tmp_path):
    options = ["--model", "hih-s", "--distance", "template", "--people", "2", "--json"]
    record = json.loads(run_bench(tmp_path, "oumvlp", *options))
    assert (record["people"], record["paper"]["rank1"]) == (2, 92.4)
    assert record["metrics"]["rank1"] >= 50


def test_cross_dataset_model_gets_published_cross_dataset_result():
    assert get_published_metrics("hih-s", "gait3d", "grew") == ({"rank1": 32.2}, "grew")


def test_memory_mapping_and_small_batches_do_not_change_distances(oumvlp_store, monkeypatch):
    expected = evaluate_store(oumvlp_store, compute_mean_silhouettes).retrievals["rank1"]
    monkeypatch.setattr(evaluator, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(evaluator, "BATCH_FRAMES", 50)
    actual = evaluate_store(oumvlp_store, compute_mean_silhouettes).retrievals["rank1"]
    assert np.array_equal(actual.mate_distance, expected.mate_distance)


def test_non_finite_embeddings_raise(oumvlp_store):
    with pytest.raises(GaitError, match="not finite"):
        evaluate_store(oumvlp_store, lambda walks: compute_mean_silhouettes(walks) * np.nan)


def test_evaluation_needs_no_video_detector_or_faiss_package(tmp_path):
    root = create_miniature_dataset("casia-b", tmp_path / "dataset", pickled=True)
    arguments = ["bench", "--dataset", "casia-b", "--root", root, "--store", tmp_path / "store", "--json"]
    command = [sys.executable, "-c", MAIN_WITHOUT_VIDEO_PACKAGES, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert list(json.loads(process.stdout)["metrics"]) == EXPECTED_METRICS["casia-b"]


@pytest.mark.parametrize("dataset", ["gait3d", "casia-b", "folder"])
def test_probe_scores_agree_with_distance_matrix(dataset, tmp_path):
    run_bench(tmp_path, dataset, "--model", "mean-silhouette", "--out", tmp_path / "out", "--scores")
    probes, distances = read_csv(tmp_path / "out/probes.csv"), np.load(tmp_path / "out/distances.npy")
    keys = [tuple(sequence.values())[:3] for sequence in read_csv(tmp_path / "out/sequences.csv")]
    assert probes
    assert distances.shape == (len(keys), len(keys))
    for probe in probes:
        row = distances[keys.index(tuple(probe.values())[:3])]
        mate_distances = row[[key[0] == probe["person"] for key in keys]]
        assert np.abs(mate_distances - float(probe["mate_distance"])).min() < 0.01
        assert (probe["rank"] == "1") == (probe["nearest"] == probe["person"])


def test_small_sample_has_wide_interval_and_no_miss_rate(tmp_path):
    stdout = run_bench(tmp_path, "folder", "--model", "mean-silhouette", "--out", tmp_path / "out")
    assert "29.2 to 100.0" in stdout
    assert "6 impostor searches cannot resolve an FPIR of 1%" in stdout
    assert "missed, with" not in stdout and "trained on" not in stdout
    record = json.loads((tmp_path / "out/results.json").read_text())
    assert record["open_set"]["misses"] == {"rank1": None}
    assert record["margins"]["rank1"] == pytest.approx(70.76, abs=0.01)


def test_miss_rate_is_reported_at_resolvable_fpir(tmp_path):
    options = ["--model", "mean-silhouette", "--false-name-rate", 0.5, "--json"]
    assert json.loads(run_bench(tmp_path, "oumvlp", *options))["open_set"]["misses"] == {"rank1": 0}


@pytest.mark.parametrize(("impostor_count", "expected"), [(8, ["25.00"]), (200, ["0.00", "25.00"])])
def test_open_set_table_omits_unresolved_fpir(capsys, impostor_count, expected):
    record = {"dataset": "folder", "model": "m", "people": 4, "recordings": 8, "false_name_rate": 0.01}
    record |= {"same": {}, "changed": {}, "refused": {}, "notes": []}
    record |= {"strangers": {"walks": {1: 0.0, 2: 25.0}}, "impostor_counts": {"walks": impostor_count}}
    print_open_set_report(record)
    assert ["walks", *expected] in [line.split() for line in capsys.readouterr().out.splitlines()]
