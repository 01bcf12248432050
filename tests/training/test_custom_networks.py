"""User-defined networks and losses, through the example, and the trainable baselines."""

import json
import sys
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from gaitcli.errors import UsageError
from gaitcli.evaluation import calibration
from gaitcli.training.baselines import get_baseline_recipe
from gaitcli.training.run_config import create_run_config
from gaitcli.zoo import modelfile
from tests.clips import REPOSITORY
from tests.miniatures import create_miniature_dataset, render_walker, write_file

NETWORK = "custom_network:StripNet"
CUSTOM_LOSS = 'losses = { "custom_network:CentreLoss" = 0.5 }'


@pytest.fixture(scope="module")
def dataset_options(tmp_path_factory):
    root = create_miniature_dataset("oumvlp", tmp_path_factory.mktemp("custom"), pickled=True)
    return ["--dataset", "oumvlp", "--root", root, "--device", "cpu"]


@pytest.fixture
def run_training(run_gait, dataset_options, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    monkeypatch.delenv("GAIT_NETWORKS", raising=False)

    def run(*arguments, model=NETWORK, out="run", recipe=""):
        (tmp_path / "recipe.toml").write_text(f"frames = [4, 4]\nmilestones = []\n{recipe}")
        options = ["--model", model, "--recipe", tmp_path / "recipe.toml", "--out", tmp_path / out]
        return run_gait("train", *dataset_options, *options, "--batch", "2x2", *arguments)

    return run


def test_example_has_under_40_lines():
    assert len((REPOSITORY / "examples/custom_network.py").read_text().splitlines()) < 40


def test_resumed_run_with_custom_loss_equals_uninterrupted_run(run_training, tmp_path):
    for out, steps in ("whole", 3), ("resumed", 1), ("resumed", 3):
        result = run_training("--steps", steps, "--resume", out=out, recipe=CUSTOM_LOSS)
        assert result.status == 0, result.stderr
    expected, actual = (load_file(tmp_path / out / "checkpoint.safetensors") for out in ("whole", "resumed"))
    assert "objective/custom_losses.0.centres.weight" in actual
    torch.testing.assert_close(actual, expected)


def test_custom_loss_replaces_built_in_losses(run_training):
    recipe = "disable_triplet = true\nidentity_weight = 0\n" + CUSTOM_LOSS
    results = [
        run_training("--steps", 1, "--json", out=weight, recipe=recipe.replace("0.5", weight))
        for weight in "12"
    ]
    single, double = (result.records[0]["losses"]["loss"] for result in results)
    assert single > 0 and double == pytest.approx(2 * single, rel=1e-3)


def test_model_file_loads_only_after_user_names_class(
    run_training, run_gait, dataset_options, tmp_path, monkeypatch
):
    assert run_training("--steps", 1, recipe="network = { channels = 4 }").status == 0
    del sys.modules["custom_network"]
    arguments = ["bench", *dataset_options, "--model", tmp_path / "run", "--json"]
    result = run_gait(*arguments)
    assert result.status == 2 and "GAIT_NETWORKS" in result.stderr
    assert "custom_network" not in sys.modules
    monkeypatch.setenv("GAIT_NETWORKS", NETWORK)
    assert run_gait(*arguments).records[0]["people"] == 3


def test_custom_network_is_calibrated_exported_and_identifies(run_training, run_gait, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "SYNTHETIC_WALK_COUNT", 2)
    assert run_training("--steps", 1).status == 0
    del sys.modules["custom_network"]
    monkeypatch.setenv("GAIT_NETWORKS", NETWORK)
    model, people = ["--model", tmp_path / "run"], tmp_path / "people"
    for person, take in product(range(10), range(4)):
        for index, mask in enumerate(render_walker(person, take, 50)[0]):
            write_file(people / str(person) / f"door-{take}" / f"{index}.png", mask)
    for person in "0", "2":
        result = run_gait("enroll", people / person / "door-0", "--id", person, "--silhouettes", *model)
        assert result.status == 0, result.stderr

    def identify_probe():
        (record,) = run_gait("identify", people / "2/door-1", "--silhouettes", "--json", *model).records
        return record["tracks"][0]

    assert identify_probe()["threshold"] is None
    result = run_gait("models", "calibrate", *model, "--dataset", "folder", "--root", people)
    assert result.status == 0, result.stderr
    track = identify_probe()
    assert track["candidates"][0]["id"] == "2" and track["threshold"] is not None
    exported = run_gait("models", "export", tmp_path / "strip.onnx", *model, "--json")
    assert json.loads(exported.stdout)["inputs"] == ["silhouettes"]


@pytest.mark.parametrize(
    ("model", "recipe", "cause"),
    [
        ("missing_module:Net", "", "PYTHONPATH"),
        ("custom_network:CentreLoss", "", "subclass of gaitcli.models.network.GaitNetwork"),
        ("gaitcli.models.network:GaitNetwork", "", "config_class"),
        (NETWORK, "network = { depth = 3 }", "depth"),
        (NETWORK, 'losses = { "custom_network:Missing" = 1 }', "cannot import"),
        (NETWORK, 'losses = { "custom_network:CentreLoss" = "high" }', "[losses]"),
    ],
)
def test_invalid_class_raises_usage_error(run_training, tmp_path, model, recipe, cause):
    result = run_training("--steps", 1, model=model, recipe=recipe)
    assert result.status == 2 and cause in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("model", "mode"), [("gaitbase", "2d"), ("deepgaitv2", "p3d")])
def test_baseline_trains_and_reloads(run_training, tmp_path, model, mode):
    result = run_training("--steps", 1, "--json", model=model, recipe="network = { channels = [4, 4, 4, 4] }")
    assert "steps 1 (paper: 120000)" in result.records[0]["departures"]
    assert modelfile.load_network(tmp_path / "run/model.safetensors").config.mode == mode


def test_baseline_recipe_has_published_schedule():
    recipe = get_baseline_recipe("gaitbase", "grew")
    assert [round(fraction * recipe.steps) for fraction in recipe.milestones] == [80_000, 120_000, 150_000]


def test_baseline_rejects_init_of_other_architecture():
    with pytest.raises(UsageError, match="cannot be initialized"):
        create_run_config("gait3d", "gaitbase", init="hih-s")
