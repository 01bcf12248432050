import json

import pytest

from gaitcli.evaluation import plots
from gaitcli.models.resnet import GaitResNet, ResNetConfig
from gaitcli.zoo import modelfile
from tests.miniatures import create_miniature_dataset


@pytest.fixture
def bench_arguments(tmp_path, monkeypatch):
    """Arguments that compare two tiny models, the second of which trained on test person 075."""
    monkeypatch.chdir(tmp_path)
    for name, subjects in ("first", []), ("second", ["075"]):
        network = GaitResNet(ResNetConfig(channels=(2, 2, 2, 2), parts=2, width=4))
        modelfile.save_network(tmp_path / name, network, {"training": {"seen": {"casia-b": subjects}}})
    root = create_miniature_dataset("casia-b", tmp_path / "dataset", pickled=True)
    return ["bench", "--dataset", "casia-b", "--root", root, "--model", "first", "--model", "second"]


def test_models_and_baseline_share_people_table_and_plots(run_gait, bench_arguments, tmp_path):
    result = run_gait(*bench_arguments, "--out", "out")
    assert result.status == 0, result.stderr
    record = json.loads((tmp_path / "out/results.json").read_text())
    runs = {run["model"]: run for run in record["runs"]}
    assert {name: run["people"] for name, run in runs.items()} == dict.fromkeys(
        ["first", "second", "mean-silhouette"], 2
    )
    assert len(record["differences"]) == 3
    for pair in record["differences"]:
        assert f"{pair['model']} minus {pair['reference']}" in result.stdout
        for metric, (lower, upper) in pair["intervals"].items():
            expected = runs[pair["model"]]["metrics"][metric] - runs[pair["reference"]]["metrics"][metric]
            assert lower <= pair["metrics"][metric] == expected <= upper
    assert [len(axes.lines) for axes in plots.plot_det(record["runs"]).axes] == [3, 3, 3]
    assert (tmp_path / "out/cmc.png").is_file()


@pytest.mark.parametrize("options", [["--enrol", "a"], ["--out", "out", "--scores"]])
def test_single_model_options_reject_several_models(run_gait, options):
    result = run_gait("bench", "--dataset", "folder", "--root", ".", "--model", "a", "--model", "b", *options)
    assert result.status == 2 and "several --model" in result.stderr
