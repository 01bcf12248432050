"""Recipes that mix datasets, freeze modules, distil teachers and train the skeleton branch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gaitcli.errors import UsageError
from gaitcli.evaluation.subject_overlap import find_training_subjects
from gaitcli.models import gaitref
from gaitcli.synthetic.scene import sample_scene
from gaitcli.synthetic.silhouettes import render_silhouettes
from gaitcli.training import checkpoint, learner
from gaitcli.training.recipe import RECIPE_DIRECTORY, apply_recipe_file, get_paper_recipe
from gaitcli.training.run_config import create_run_config
from gaitcli.zoo import modelfile
from tests.miniatures import create_miniature_dataset, render_walker, write_file
from tests.synthetic.kinect_data import write_kinect_dataset

CASIA_C_RECIPE = 'frames = [6, 6]\nwarped_copies = 2\n[[mix]]\ndataset = "casia-c"\nroot = "casia-c"\n'


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return create_miniature_dataset("casia-b", tmp_path_factory.mktemp("recipes") / "casia-b", pickled=True)


@pytest.fixture
def run_training(run_gait, tmp_path, dataset_root):
    root = tmp_path / "casia-b"
    root.symlink_to(dataset_root, target_is_directory=True)

    def run(recipe, *arguments, init="hih-s"):
        (tmp_path / "recipe.toml").write_text(recipe)
        data = ["--dataset", "casia-b", "--root", root, "--out", tmp_path / "run", "--init", init]
        options = ["--recipe", tmp_path / "recipe.toml", "--batch", "2x2", "--validate-every", 0]
        return run_gait("train", *data, *options, *arguments)

    return run


def write_casia_c(directory, people):
    for person in people:
        for number, mask in enumerate(render_walker(person)[0]):
            write_file(directory / f"casia-c/{person:03}/fn00/{number:03}.png", mask)


def find_changed_modules(tmp_path, init, module_name=""):
    """Return the children of the submodule `module_name` whose tensors differ from the model `init`."""
    before = modelfile.load_network(modelfile.locate_model(init)).state_dict()
    trained = modelfile.load_network(tmp_path / "run" / "model.safetensors")
    after = trained.get_submodule(module_name).state_dict()
    return {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])}


def test_bundled_recipes_are_valid_and_differ_from_the_paper():
    paper = get_paper_recipe("hih-s", "casia-b")
    assert all(apply_recipe_file(paper, path.stem) != paper for path in RECIPE_DIRECTORY.glob("*.toml"))


def test_mixed_dataset_subjects_are_recorded_and_excluded_from_evaluation(run_gait, run_training, tmp_path):
    write_casia_c(tmp_path, [1, 120, 121])
    write_file(tmp_path / "split.json", {"TRAIN_SET": ["001", "075"], "TEST_SET": ["076", "077"]})
    result = run_training(CASIA_C_RECIPE, "--steps", 2, "--partition", tmp_path / "split.json", init="hih-m")
    assert result.status == 0
    seen = modelfile.read_metadata(tmp_path / "run" / "model.safetensors")["training"]["seen"]
    assert seen == {"casia-b": ["001", "075"], "casia-c": ["001", "120"]}
    data = ["--dataset", "casia-b", "--root", tmp_path / "casia-b"]
    (record,) = run_gait("bench", *data, "--model", tmp_path / "run", "--json").records
    assert record["people"] == 2 and not record["paper"] and "not this set's protocol" in record["notes"][0]


def test_partition_of_a_mixed_dataset_selects_its_training_people(run_training, tmp_path):
    write_casia_c(tmp_path, [40, 41])
    recipe, run = CASIA_C_RECIPE + 'partition = "casia-c-040"', tmp_path / "run"
    assert run_training(recipe, "--steps", 1).status == 0
    assert modelfile.read_metadata(run / "model.safetensors")["training"]["seen"]["casia-c"] == ["040"]
    # Checkpoints from before the partition setting resume only if the stored entries have the same keys.
    (entry,) = checkpoint.read_header(run / "checkpoint.safetensors")["run"]["mix"]
    assert entry.keys() == {"dataset", "root", "weight"}

    resumed = run_training(CASIA_C_RECIPE, "--steps", 2, "--resume")
    assert resumed.status == 2 and "identities" in resumed.stderr
    assert run_training(CASIA_C_RECIPE, "--steps", 1, "--out", tmp_path / "next", init=run).status == 0
    assert "casia-c-040" in run_training(CASIA_C_RECIPE + 'partition = "missing"', "--steps", 1).stderr


@pytest.mark.parametrize("model", ["hih-s", "gaitref"])
def test_shipped_models_trained_on_the_first_40_people_of_casia_c(model):
    metadata = modelfile.read_metadata(modelfile.locate_model(model))
    people = [f"{number:03}" for number in range(1, 154)]
    assert find_training_subjects(metadata, "casia-c", people) == people[:40]


@pytest.mark.parametrize("name", ["door_view_share", "segmenter_error_share", "joint_weight"])
@pytest.mark.parametrize("value", [-0.5, 1.5])
def test_invalid_shares_and_joint_weight_without_skeletons_only_are_rejected(name, value):
    with pytest.raises(UsageError, match=name):
        replace(get_paper_recipe("hih-s", "casia-b"), **{name: value})


def test_guidance_recipe_trains_only_dse_and_dta(run_training, tmp_path):
    recipe = 'base = "guidance"\nframes = [6, 6]\nmargin = 2.0'
    assert run_training(recipe, "--steps", 2, init="hih-m").status == 0
    assert find_changed_modules(tmp_path, "hih-m") == {"dse", "dta"}


def test_unknown_frozen_module_error_lists_the_valid_ones(run_training):
    assert "it has stem, stage1" in run_training('frozen = ["stage9"]', "--steps", 1).stderr


def test_skeleton_recipe_requires_a_gaitref_model(run_training):
    result = run_training('base = "skeletons"', "--steps", 1)
    assert result.status == 2 and "skeletons_only requires" in result.stderr


def test_skeleton_recipe_trains_only_that_branch_and_adds_it_to_the_embedding(run_training, tmp_path):
    write_kinect_dataset(tmp_path / "KinectGait" / "Data")
    recipe = 'base = "skeletons"\nsynthetic_people = 100\nframes = [10, 10]'
    assert run_training(recipe, "--steps", 40, "--model", "gaitref").status == 0
    assert not find_changed_modules(tmp_path, "hih-s", "silhouette_encoder")
    path = tmp_path / "run" / "model.safetensors"
    network, template = modelfile.load_network(path), modelfile.load_template(path)
    silhouettes, keypoints = render_silhouettes(
        sample_scene([1, 2], np.arange(60).reshape(2, 30) / 25, np.random.default_rng(0))
    )
    with torch.no_grad():
        matching, mismatched = (
            template(network(silhouettes[0, ..., 10:54], joints - torch.tensor([10, 0, 0]), [30]))
            for joints in keypoints
        )
    assert matching.shape == (1, 512) and 0.5 < (matching * mismatched).sum() < 0.99


def test_joint_loss_continues_a_gaitref_and_keeps_its_silhouette_dimensions(run_training, tmp_path):
    (record,) = run_training(
        'base = "skeletons-refine"\nancestors = ""', "--steps", 1, "--json", init="gaitref"
    ).records
    losses = record["losses"]
    assert losses["loss"] > losses["triplet"] + losses["identity"] + 1
    before, after = (
        modelfile.load_template(modelfile.locate_model(name)).projection
        for name in ("gaitref", record["model"])
    )
    assert after.shape == before.shape and torch.equal(after[:, :464], before[:, :464])


def test_skeleton_recipe_rejects_a_correction_network_that_reads_silhouettes(tmp_path):
    config = replace(gaitref.get_compact_config(refine=True), correct_with_silhouettes=True)
    path = tmp_path / "init.safetensors"
    modelfile.save_network(path, gaitref.GaitRef(config), {"model": "gaitref"})
    with pytest.raises(UsageError, match="correct_with_silhouettes"):
        create_run_config("casia-b", init=str(path), recipe_file="skeletons")


def test_nan_weights_do_not_replace_a_valid_checkpoint(run_training, tmp_path, monkeypatch):
    assert run_training("frames = [6, 6]", "--steps", 1).status == 0
    valid_checkpoint = (tmp_path / "run" / "checkpoint.safetensors").read_bytes()
    train_step, steps = learner.Learner.train_step, []

    def run_diverging_step(self, *batch):
        steps.append(metrics := train_step(self, *batch))
        if len(steps) == 2:  # after the loss of this step was computed
            self.objective.network.fc.weight.data[0] = torch.nan
        return metrics

    monkeypatch.setattr(learner.Learner, "train_step", run_diverging_step)
    for step_count in 3, 4:
        steps.clear()
        assert "not finite" in run_training("frames = [6, 6]", "--steps", step_count, "--resume").stderr
        assert (tmp_path / "run" / "checkpoint.safetensors").read_bytes() == valid_checkpoint


def test_missing_compiler_disables_compilation_with_a_warning(caplog):
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}):
        assert not learner.can_compile(torch.device("cpu"))
    assert "not compiled" in caplog.text


def test_training_subjects_of_a_teacher_count_as_seen():
    metadata = {"training": {"taught_by": [{"seen": {"casia-c": ["001"]}}]}}
    assert find_training_subjects(metadata, "casia-c", ["001", "041"]) == ["001"]


def test_teacher_adds_a_loss_term_and_is_recorded(run_training, tmp_path):
    def get_first_loss(teachers, run):
        recipe = f"frames = [6, 6]\nteachers = {teachers}\nteaching_weight = 100"
        (record,) = run_training(recipe, "--steps", 1, "--out", tmp_path / run, "--json").records
        return record["losses"]["loss"]

    assert get_first_loss(["hih-m"], "taught") > get_first_loss([], "alone") + 0.1
    assert modelfile.read_metadata(tmp_path / "taught" / "model.safetensors")["training"]["taught_by"]
