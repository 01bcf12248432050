"""`gait reproduce`, on miniatures."""

from dataclasses import replace

import pytest

from gaitcli.evaluation.published import load_tables
from gaitcli.training.baselines import BASELINES
from gaitcli.training.run_config import MODELS
from gaitcli.zoo import modelfile
from tests.miniatures import create_miniature_dataset


def test_every_ablation_changes_its_paper_network():
    for section in (section for table in load_tables().values() for section in table):
        for row in (row for row in section.rows if row.model not in (None, *BASELINES)):
            _, package, is_full = MODELS[row.model]
            config = package.get_paper_config(section.trained_on, is_full)
            assert (replace(config, **row.network) == config) == (row.name == row.model)


def test_table_list_counts_shared_runs_once(run_gait):
    tables = {entry["table"]: entry for entry in run_gait("reproduce", "--json").records[0]["tables"]}
    assert len(tables) == 16
    assert (tables["hih-9"]["runs"], tables["hih-9"]["frames"]) == (1, 60_000 * 64 * 30)


def test_table_trains_resumes_and_prints_the_figures_of_bench(run_gait, tmp_path, monkeypatch):
    monkeypatch.setattr("gaitcli.evaluation.closed_set_report.write_results", lambda *arguments: [])  # plots
    root = create_miniature_dataset("casia-b", tmp_path / "set", pickled=True)
    (tmp_path / "recipe.toml").write_text("frames = [3, 3]\nnetwork = { channels = [4, 4, 4, 4] }")
    arguments = [
        "reproduce",
        "hih-9",
        "--root",
        root,
        "--out",
        tmp_path,
        "--recipe",
        tmp_path / "recipe.toml",
    ]
    arguments += ["--size", "compact", "--batch", "2x2", "--device", "cpu"]
    assert run_gait(*arguments, "--steps", 1).status == 0
    output, run = run_gait(*arguments, "--steps", 2).stdout, tmp_path / "casia-b-hih-s"
    training = modelfile.read_metadata(run / "model.safetensors")["training"]
    assert training["steps"] == 2 and training["recipe"]["anchor_as_positive"]
    (expected,) = run_gait("bench", "--dataset", "casia-b", "--root", root, "--model", run, "--json").records
    assert f"{expected['metrics']['cl']:.1f} (89.2)" in output
    assert f"{expected['by_view']['bg']['090']:.1f} (92.9)" in output
    assert "steps 2 (paper: 60000)" in output and "a partial copy" in output


@pytest.mark.parametrize(("table", "cause"), [("hih-10", "gaitref-7"), ("hih-7", "then one for grew")])
def test_invalid_table_or_root_count_raises_usage_error(run_gait, tmp_path, table, cause):
    result = run_gait("reproduce", table, "--root", tmp_path)
    assert result.status == 2 and cause in result.stderr
