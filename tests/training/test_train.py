import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets.source import LoadedWalks, RecordingSource
from gaitcli.datasets.writer import write_store
from gaitcli.recognition.sequence_embedding import create_network_input
from gaitcli.training.run_config import MODELS
from gaitcli.walk import CROP_MARGIN, Walk
from gaitcli.zoo import modelfile
from tests.miniatures import DATASETS, create_miniature_dataset

TINY_NETWORK = (
    "{ stem_stride = 2, channels = [8, 8, 16, 16], blocks = [1, 1, 1, 1], strides = [2, 1, 1, 1], "
    "levels = [1, 2, 2, 1], parts = 4, width = 16, unit_parts = true }"
)
TINY_GAITREF = f"{{ encoder_channels = [4, 4], decoder_channels = [4], hih = {TINY_NETWORK} }}"
COMMON_ARGUMENTS = ["--size", "compact", "--batch", "2x2", "--device", "cpu"]


@pytest.fixture(scope="module")
def dataset_roots(tmp_path_factory):
    return {
        name: create_miniature_dataset(name, tmp_path_factory.mktemp(name) / "set")
        for name in (*DATASETS, "folder")
    }


@pytest.fixture
def make_arguments(dataset_roots, tmp_path):
    """A factory of the arguments of a short run. Recipes have a BOM and CRLF, as Notepad writes them."""

    def make_arguments(dataset="casia-b", model="hih-s", out="run", recipe="", tiny=True, frames=(4, 7)):
        recipe_path = tmp_path / f"{out}.toml"
        if tiny:
            recipe += f"\nnetwork = {TINY_NETWORK if 'hih' in model else TINY_GAITREF}"
        recipe_path.write_text(f"{recipe}\nframes = {list(frames)}\n", encoding="utf-8-sig", newline="\r\n")
        data = ["--dataset", dataset, "--root", dataset_roots[dataset], "--model", model]
        return [
            str(argument)
            for argument in (
                "train",
                *data,
                "--out",
                tmp_path / out,
                "--recipe",
                recipe_path,
                *COMMON_ARGUMENTS,
            )
        ]

    return make_arguments


def read_losses(run):
    return [json.loads(line)["loss"] for line in (run / "losses.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dataset", [*DATASETS, "folder"])
def test_each_model_trains_and_evaluates_on_each_layout(
    run_gait, make_arguments, dataset_roots, dataset, model
):
    trained = run_gait(*make_arguments(dataset, model), "--steps", 2, "--json")
    assert trained.status == 0, trained.stderr
    (record,) = trained.records
    assert record["finished"] and np.isfinite(record["losses"]["loss"])
    assert any(departure.startswith("steps 2 (paper: ") for departure in record["departures"])
    evaluated = run_gait(
        "bench", "--dataset", dataset, "--root", dataset_roots[dataset], "--model", record["model"], "--json"
    )
    assert evaluated.status == 0, evaluated.stderr
    assert all(0 <= value <= 100 for value in evaluated.records[0]["metrics"].values())


@pytest.fixture(scope="module")
def real_subset(shared_directory, tmp_path_factory):
    """A store of four CASIA-B training subjects, with six side-view walks each.

    Their keypoints are estimated here once, because training would estimate them in every step.
    """
    directory = tmp_path_factory.mktemp("real")
    packed = shared_directory / "data" / "casia-b"
    for person in "001", "002", "003", "004":
        shutil.copy(packed / f"{person}.xz", directory)
    header, *rows = (packed / "index.csv").read_text().splitlines()
    (directory / "index.csv").write_text(
        "\n".join([header, *(row for row in rows if ",nm-" in row and ",090," in row)])
    )
    subprocess.run(
        [sys.executable, shared_directory / "tools" / "casia_b.py", directory / "set", "--source", directory],
        check=True,
    )
    masks = prepare_dataset("casia-b", directory / "set", store_directory=directory / "masks")

    def load_walks(index):
        walk = masks.load_walk(index)
        keypoints = create_network_input([walk], "cpu", estimate_keypoints=True)[1].numpy()
        return LoadedWalks([Walk(walk.silhouettes, keypoints + np.float32([CROP_MARGIN, 0, 0]))])

    sources = [
        RecordingSource(
            person=person,
            condition=condition,
            view=view,
            load_walks=partial(load_walks, index),
            fingerprint="",
        )
        for index, (person, condition, view, *_) in enumerate(masks.sequences)
    ]
    return write_store(directory / "store", "casia-b", sources).directory


@pytest.mark.parametrize("model", MODELS)
def test_each_model_overfits_a_few_real_people(run_gait, make_arguments, tmp_path, real_subset, model):
    recipe = 'base = "wild"\nrate = 0.01\nsmoothing = 0\naugmentation = "none"\n'
    recipe += "synthetic_share = 0\nsynthetic_people = 0"
    arguments = make_arguments(model=model, recipe=recipe, frames=(9, 9))
    assert run_gait(*arguments, "--root", real_subset, "--steps", 80, "--batch", "4x2").status == 0
    losses = read_losses(tmp_path / "run")
    assert np.mean(losses[-5:]) < np.mean(losses[:3]) / 3


def test_validation_metrics_reach_the_result_and_tensorboard(run_gait, make_arguments, tmp_path):
    (record,) = run_gait(*make_arguments(), "--steps", 3, "--validate-every", 2, "--json").records
    assert {"nm", "bg", "cl", "people"} <= set(record["validation"])
    (events,) = (tmp_path / "run").glob("events.out.tfevents.*")
    assert b"validation/nm" in events.read_bytes() and b"training/triplet" in events.read_bytes()


def test_a_killed_run_resumes_to_the_same_losses_and_weights(run_gait, make_arguments, tmp_path):
    uninterrupted, interrupted = (
        [*make_arguments(model="hih-m", out=out, recipe='base = "wild"'), "--steps", "20"] for out in "ab"
    )
    assert run_gait(*uninterrupted).status == 0
    process = subprocess.Popen([sys.executable, "-m", "gaitcli", *interrupted, "--save-every", "0"])
    while not (tmp_path / "b" / "model.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert 0 < len(read_losses(tmp_path / "b")) < 20

    assert run_gait(*interrupted, "--resume").status == 0
    assert read_losses(tmp_path / "b") == pytest.approx(read_losses(tmp_path / "a"), rel=1e-5)
    weights = (modelfile.load_network(tmp_path / out / "model.safetensors").state_dict() for out in "ab")
    torch.testing.assert_close(*weights)


def test_distributed_losses_and_update_match_a_single_process(run_gait, make_arguments, tmp_path):
    """One `torchrun` job serves both comparisons, because its start takes most of the time."""
    recipe = 'rate = 1e-9\naugmentation = "paper"\nprecision = "float32"'
    single, distributed = (
        [*make_arguments(model="hih-m", out=out, recipe=recipe), "--steps", "2"] for out in ("one", "two")
    )
    assert run_gait(*single).status == 0
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [Path(__file__).with_name("distributed_job.py"), tmp_path, *distributed]
    subprocess.run([*launcher, "--nproc-per-node=2", *job], check=True, timeout=300)
    assert read_losses(tmp_path / "two") == pytest.approx(read_losses(tmp_path / "one"), rel=2e-3)
    assert modelfile.read_metadata(tmp_path / "two/model.safetensors")["training"]["hardware"] == "2 x CPU"
    weights = (load_file(tmp_path / f"{name}.safetensors") for name in ("distributed", "single"))
    torch.testing.assert_close(*weights, atol=1e-9, rtol=1e-7)


def test_minutes_without_steps_complete_the_schedule(run_gait, make_arguments):
    (record,) = run_gait(*make_arguments(), "--minutes", 0.01, "--json").records
    assert record["finished"]


def test_minutes_with_steps_pause_a_resumable_run(run_gait, make_arguments):
    (paused,) = run_gait(*make_arguments(out="paused"), "--minutes", 0.001, "--steps", 1000, "--json").records
    assert not paused["finished"]
    (resumed,) = run_gait(
        *make_arguments(out="paused"), "--minutes", 0.001, "--steps", 1000, "--resume", "--json"
    ).records
    assert resumed["steps"] > paused["steps"]


@pytest.mark.parametrize("model", MODELS)
def test_init_loads_weights_without_their_calibration(run_gait, make_arguments, tmp_path, model):
    arguments = make_arguments(model=model, recipe="rate = 1e-9", tiny=False)
    assert run_gait(*arguments, "--init", "hih-s", "--steps", 1).status == 0
    path = tmp_path / "run" / "model.safetensors"
    network, pretrained = (
        modelfile.load_network(path),
        modelfile.load_network(modelfile.locate_model("hih-s")),
    )
    torch.testing.assert_close(
        getattr(network, "silhouette_encoder", network).fc.weight, pretrained.fc.weight
    )
    assert "calibration" not in modelfile.read_metadata(path)


def test_resume_keeps_calibration_only_if_weights_are_unchanged(run_gait, make_arguments, tmp_path):
    model = tmp_path / "run" / "model.safetensors"
    assert run_gait(*make_arguments(), "--steps", 1).status == 0
    modelfile.update_metadata(model, {"calibration": {}})
    for steps, is_calibrated in (1, True), (2, False):
        assert run_gait(*make_arguments(), "--steps", steps, "--resume").status == 0
        assert ("calibration" in modelfile.read_metadata(model)) == is_calibrated


def test_init_accepts_a_variant_with_more_parts(run_gait, make_arguments, tmp_path):
    both_skeletons = f"network = {{ raw_part = true, hih = {TINY_NETWORK} }}"
    assert (
        run_gait(*make_arguments(model="gaitref", recipe=both_skeletons, tiny=False), "--steps", 1).status
        == 0
    )
    started = run_gait(
        *make_arguments(model="gaitmix", out="mix", tiny=False), "--init", tmp_path / "run", "--steps", 1
    )
    assert started.status == 0
    parts = [modelfile.load_network(tmp_path / out / "model.safetensors").parts for out in ("run", "mix")]
    assert parts == [6, 5]


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "--resume"), (["--resume", "--batch", "3x2"], "people")]
)
def test_existing_run_is_not_overwritten_or_resumed_with_other_settings(
    run_gait, make_arguments, tmp_path, arguments, cause
):
    assert run_gait(*make_arguments(), "--steps", 1).status == 0
    before = (tmp_path / "run" / "model.safetensors").read_bytes()
    result = run_gait(*make_arguments(), "--steps", 2, *arguments)
    assert result.status == 2 and cause in result.stderr
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("recipe", "arguments", "cause"),
    [
        ("", ["--batch", "8"], "PxK"),
        ("", ["--batch", "1x4"], "2x2"),
        ("", ["--batch", "40x2"], "--batch"),
        ("", ["--size", "huge"], "paper or compact"),
        ("", ["--model", "gaitset"], "hih-m"),
        ("", ["--init", "nowhere"], "no model nowhere"),
        ("rat = 1", [], "unknown setting 'rat'"),
        ('rate = "fast"', [], "wrong type"),
        ('milestones = ["half"]', [], "wrong type"),
        ("rate = -1", [], "rate"),
        ("rate =", [], "not valid UTF-8 TOML"),
        ("network = { depth = 3 }", [], "[network]"),
        ("network = { parts = 7 }", [], "[network]"),
    ],
)
def test_invalid_options_raise_a_usage_error_before_writing(
    run_gait, make_arguments, tmp_path, recipe, arguments, cause
):
    result = run_gait(*make_arguments(recipe=recipe, tiny=False), "--steps", 1, *arguments)
    assert result.status == 2 and cause in result.stderr
    assert not (tmp_path / "run").exists()
