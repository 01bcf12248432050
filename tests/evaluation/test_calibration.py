"""Threshold fitting, and the open-set evaluation of the fitted thresholds."""

import shutil
from functools import partial

import numpy as np
import pytest

from gaitcli.api.evaluation import calibrate_model
from gaitcli.datasets.source import LoadedWalks, RecordingSource
from gaitcli.datasets.store import Store
from gaitcli.datasets.writer import write_store
from gaitcli.evaluation.calibration import fit_calibration
from gaitcli.evaluation.calibration_data import CameraGroup
from gaitcli.evaluation.recordings import list_recordings
from gaitcli.evaluation.subject_overlap import describe_training_subjects
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import normalize_l2
from gaitcli.recognition.windows import stack_windows
from gaitcli.synthetic.silhouettes import generate_synthetic_walks
from gaitcli.zoo import modelfile
from tests.recognition.factories import identify_probe, make_enrolled_person, make_probe


def sample_embeddings(rng, person_count, walk_count=4, camera_offset=0.0):
    """Return unit embeddings [people, walks, 64], which all share `camera_offset` in every dimension."""
    identities = rng.normal(size=(person_count, 1, 64))
    return normalize_l2(identities + 0.5 * rng.normal(size=(person_count, walk_count, 64)) + camera_offset)


def create_store(directory, person_count, walks_per_recording=1):
    """Write a store with the recordings door-0 to door-3 of each person, attributed to the YOLO segmenter."""
    walks = iter(generate_synthetic_walks(np.repeat(range(person_count), 4).tolist(), frames=9))
    sources = [
        RecordingSource(
            person=str(person),
            condition=f"door-{index}.mp4",
            view="walk",
            load_walks=partial(LoadedWalks, [next(walks)] * walks_per_recording),
            fingerprint="1",
        )
        for person in range(person_count)
        for index in range(4)
    ]
    write_store(directory, "folder", sources, segmenter="yolo")
    return directory


@pytest.fixture(scope="module", autouse=True)
def fast_embedding(tmp_path_factory, download_directory):
    """Use fewer synthetic walks, and embed each batch only once, since the tests repeat the same walks."""
    embed_windows, cache = GaitModel._embed_windows, {}

    def embed_with_cache(model, windows):
        key = model.hash, *(hash(array.tobytes()) for array in stack_windows(windows))
        if key not in cache:
            cache[key] = embed_windows(model, windows)
        return cache[key].copy()

    home = tmp_path_factory.mktemp("calibration-home")  # For module fixtures, which run before `gait_home`.
    (home / "models").symlink_to(download_directory, target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(home))
        patch.setattr(GaitModel, "_embed_windows", embed_with_cache)
        patch.setattr("gaitcli.evaluation.calibration.SYNTHETIC_WALK_COUNT", 24)
        yield


@pytest.fixture(scope="module")
def calibration():
    rng = np.random.default_rng(0)
    embeddings = sample_embeddings(rng, 120).reshape(-1, 64)
    probes = [make_probe(embedding, energy_descriptor=rng.normal(size=256)) for embedding in embeddings]
    people = [str(index // 4) for index in range(len(probes))]
    group = CameraGroup(dataset="synthetic", people=people, full_probes=probes, short_probes=probes)
    return fit_calibration([group], "masks")


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("store"), 10)


@pytest.fixture(scope="module")
def calibrated_model(tmp_path_factory, store_directory):
    """A copy of HiH-S calibrated on the store. The shipped thresholds reject its nine-frame walks as OOD."""
    path = tmp_path_factory.mktemp("model") / "calibrated.safetensors"
    calibrate_model(GaitModel("hih-s"), [Store(store_directory)], out=path)
    return path


@pytest.fixture
def run_calibrate(run_gait, store_directory):
    return partial(run_gait, "models", "calibrate", "--dataset", "folder", "--root", store_directory)


@pytest.fixture
def run_bench(run_gait, store_directory, calibrated_model):
    arguments = ["--dataset", "folder", "--root", store_directory, "--model", calibrated_model]
    return partial(run_gait, "bench", *arguments)


@pytest.mark.parametrize(
    ("person_count", "walk_count", "camera_offset"),
    [(1, 2, 0.55), (2, 2, 0.55), (30, 2, 0), (30, 2, 1.0), (12, 16, 0)],
)
def test_thresholds_separate_unseen_impostors_from_enrolled_people(
    calibration, person_count, walk_count, camera_offset
):
    rng = np.random.default_rng(1)
    enrolled = sample_embeddings(rng, person_count, walk_count + 1, camera_offset)
    impostors = sample_embeddings(rng, 500, camera_offset=camera_offset)
    gallery = [make_enrolled_person(str(index), walks[1:]) for index, walks in enumerate(enrolled)]

    def identify_first_walk(walks):
        return identify_probe(make_probe(walks[0]), gallery, calibration)

    assert np.mean([identify_first_walk(walks) is not None for walks in impostors]) <= 0.012
    assert np.mean([identify_first_walk(walks) == str(index) for index, walks in enumerate(enrolled)]) > 0.8


def test_shipped_model_requires_output_file(run_calibrate):
    assert run_calibrate("--model", "hih-s").status == 2


def test_calibration_changes_only_requested_thresholds(run_calibrate, tmp_path):
    path = tmp_path / "copy.safetensors"
    (record,) = run_calibrate("--model", "hih-s", "--out", path, "--for", "masks", "--json").records
    shipped, calibrated = GaitModel("hih-s"), GaitModel(path)
    assert (record["people"], record["recordings"]) == (10, 40)
    assert calibrated.hash == shipped.hash
    assert calibrated.get_calibration("masks").tail != shipped.get_calibration("masks").tail
    assert calibrated.metadata["calibration"]["yolo"] == shipped.metadata["calibration"]["yolo"]


def test_calibration_rejects_training_subjects(run_calibrate, calibrated_model, tmp_path):
    path = shutil.copy(calibrated_model, tmp_path)
    subjects = describe_training_subjects(("folder", name) for name in "0123456789")
    modelfile.update_metadata(modelfile.locate_model(path), {"training": {"started_from": subjects}})
    assert "trained on these people" in run_calibrate("--model", path).stderr


def test_calibration_rejects_too_few_people(run_gait, tmp_path):
    dataset = ["--dataset", "folder", "--root", create_store(tmp_path / "store", 3)]
    result = run_gait("models", "calibrate", "--model", "hih-s", "--out", tmp_path / "copy", *dataset)
    assert "needs 10 people" in result.stderr


def test_calibration_rejects_store_of_another_segmenter(run_calibrate, tmp_path):
    result = run_calibrate("--model", "hih-s", "--out", tmp_path / "copy", "--for", "blazepose")
    assert result.status == 2
    assert "read by yolo" in result.stderr


def test_segmenter_type_defaults_to_that_of_store(run_calibrate, tmp_path):
    assert run_calibrate("--model", "hih-s", "--out", tmp_path / "copy", "--json").records[0]["for"] == "yolo"


def test_walks_of_one_file_form_one_recording(tmp_path):
    recordings = list_recordings(Store(create_store(tmp_path, 1, walks_per_recording=3)))
    actual = [(recording.name, recording.camera, len(recording.sequence_indices)) for recording in recordings]
    assert actual == [(f"door-{index}", "door", 3) for index in range(4)]


def test_open_set_fpir_rises_with_false_name_rate(run_bench):
    (strict,) = run_bench("--enrol", "door-0,door-1", "--json").records
    (lenient,) = run_bench("--enrol", "door-0,door-1", "--json", "--false-name-rate", "0.9999").records
    assert strict["people"] == 10
    assert list(strict["strangers"]["whole walks"])[:3] == ["1", "2", "5"]
    assert strict["strangers"]["whole walks"]["5"] < lenient["strangers"]["whole walks"]["5"]


def test_open_set_report_prints_fpir_table(run_bench):
    assert "impostors identified" in run_bench("--enrol", "door-0,door-1").stdout


def test_unmatched_enrolment_pattern_is_usage_error(run_bench):
    assert run_bench("--enrol", "hall-1").status == 2
