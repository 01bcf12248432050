"""Fine-tuning on a directory holds people out and calibrates on them."""

import pytest

from gaitcli.datasets.source import LoadedWalks, RecordingSource, WorkerPool
from gaitcli.datasets.writer import write_store
from gaitcli.errors import GaitError
from gaitcli.evaluation import calibration
from gaitcli.evaluation.subject_overlap import describe_training_subjects, find_store_subjects
from gaitcli.models.resnet import GaitResNet, ResNetConfig
from gaitcli.recognition.embed import GaitModel
from gaitcli.training.holdout import select_holdout_people
from gaitcli.walk import Walk
from gaitcli.zoo import modelfile
from tests.miniatures import align_masks, render_walker

PEOPLE = [f"person-{index:02}" for index in range(20)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A store of masks in which the last ten people have four recordings, and the others have one."""
    sources = [
        RecordingSource(
            person=name,
            condition=f"door-{take}",
            view="walk",
            load_walks=lambda index=index, take=take: LoadedWalks(
                [Walk(align_masks(render_walker(index, take, 30)[0]))]
            ),
            fingerprint="",
        )
        for index, name in enumerate(PEOPLE)
        for take in range(1 if index < 10 else 4)
    ]
    options = {"notes": [], "poses_aligned": True, "segmenter": None, "pool": WorkerPool(1), "progress": None}
    return write_store(tmp_path_factory.mktemp("holdout") / "store", "folder", sources, **options)


@pytest.fixture
def run_fine_tuning(run_gait, store, tmp_path):
    network = GaitResNet(ResNetConfig(channels=(4, 4, 4, 8), parts=4, width=8))
    modelfile.save_network(tmp_path / "init", network, {})
    (tmp_path / "recipe.toml").write_text("frames = [4, 4]\nrate = 0.001")
    arguments = ["--dataset", "folder", "--root", store.directory, "--init", tmp_path / "init", "--steps", 1]
    arguments += ["--recipe", tmp_path / "recipe.toml", "--out", tmp_path / "run", "--device", "cpu"]
    return lambda *options, batch="2x2": run_gait("train", *arguments, "--batch", batch, *options)


def test_fine_tuned_model_is_calibrated_on_held_out_people(run_fine_tuning, store, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "SYNTHETIC_WALK_COUNT", 2)
    result = run_fine_tuning()
    assert "on 40 recordings of 10 people" in result.stdout, result.stderr
    assert "Video is not covered" in result.stderr
    model = GaitModel(tmp_path / "run")
    assert model.get_calibration("masks") is not None
    assert find_store_subjects(model.metadata, store) == set(PEOPLE[:10])
    assert b"person-0" not in model.path.read_bytes()


def test_run_without_holdout_resumes_with_everybody(run_fine_tuning, tmp_path):
    for option in "--no-calibrate", "--resume":
        assert run_fine_tuning(option, "--json").records[0]["calibration"] is None
        assert modelfile.read_metadata(tmp_path / "run/model.safetensors")["training"]["people"] == 20


def test_too_few_people_train_without_calibration(run_fine_tuning):
    result = run_fine_tuning(batch="11x2")
    assert result.status == 0
    assert "would leave 10 for training" in result.stderr and "gait models calibrate" in result.stderr


@pytest.mark.parametrize(("subjects", "message"), [(PEOPLE, "got 0 such"), (PEOPLE[1:], "may have these")])
def test_subjects_of_initial_model_are_not_held_out(store, subjects, message):
    metadata = {"training": describe_training_subjects(("folder", name) for name in subjects)}
    with pytest.raises(GaitError, match=message):
        select_holdout_people(store, [metadata], 2)
