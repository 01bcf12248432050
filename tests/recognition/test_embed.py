import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.cache import hash_file
from gaitcli.errors import GaitError
from gaitcli.models.silhouette_pose import mirror_joints
from gaitcli.recognition import windows
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.sequence_embedding import SequenceEmbedder, create_network_input, load_pose_estimator
from gaitcli.synthetic.silhouettes import generate_synthetic_walks
from gaitcli.training.pose import compute_joint_error
from gaitcli.walk import Walk
from gaitcli.zoo import modelfile


def mirror_walk(walk):
    keypoints = mirror_joints(torch.from_numpy(walk.keypoints)).numpy() * [-1, 1, 1] + [63, 0, 0]
    return Walk(walk.silhouettes[:, :, ::-1], keypoints.astype(np.float32))


@pytest.mark.parametrize("name", modelfile.SHIPPED_MODELS)
def test_compiled_model_matches_torch_for_any_length_and_direction(name):
    model = GaitModel(name)
    network, template = modelfile.load_network(model.path), modelfile.load_template(model.path)
    for frame_count in 25, 53:
        (walk,) = generate_synthetic_walks([100], frame_count)  # Not among the quantization samples.
        walks = [walk, mirror_walk(walk)]
        batch = [*windows.split_into_windows(walks[0]), *windows.split_into_windows(walks[1])]
        expected = template(torch.from_numpy(SequenceEmbedder(network, "cpu")(batch))).mean(0).numpy()
        assert (model.embed_walks(walks) @ expected / np.linalg.norm(expected)).min() > 0.995


def test_embedding_is_independent_of_batch():
    model = GaitModel()
    walks = [generate_synthetic_walks([person], length)[0] for person, length in enumerate((70, 24, 40))]
    walks[2] = Walk(walks[2].silhouettes)  # Without keypoints.
    expected = np.concatenate([model.embed_walks([walk]) for walk in walks])
    np.testing.assert_array_equal(model.embed_walks(walks), expected)


@given(st.integers(windows.WINDOW_FRAMES, 5000))
def test_minimal_window_count_covers_all_but_skippable_frames(frame_count):
    indices = windows.compute_window_starts(frame_count)[:, None] + np.arange(windows.WINDOW_FRAMES)
    assert indices.min() >= 0 and indices.max() < frame_count
    required_count = frame_count - windows.MAX_SKIPPED_FRAMES
    assert len(np.unique(indices)) >= required_count > indices.size - windows.WINDOW_FRAMES


@pytest.mark.parametrize("name", modelfile.SHIPPED_MODELS)
def test_shipped_model_identifies_unseen_walkers_across_clothes_and_views_without_keypoints(name):
    model = GaitModel(name)
    enrolled, probes = (
        model.embed_walks([Walk(walk.silhouettes) for walk in generate_synthetic_walks(range(10), 30, seed)])
        for seed in (0, 1)
    )
    assert ((probes @ enrolled.T).argmax(1) == np.arange(10)).mean() >= 0.6  # Chance is 0.1.


@pytest.mark.parametrize("frame_count", [1, 4, 130])
def test_embedding_has_unit_length_for_any_frame_count(frame_count):
    embeddings = GaitModel().embed_walks(generate_synthetic_walks([0], frame_count))
    assert np.linalg.norm(embeddings) == pytest.approx(1)


def test_estimated_keypoints_are_within_two_pixels_on_unseen_walkers():
    walks = generate_synthetic_walks(range(16), 25)
    silhouettes, expected, lengths = create_network_input(walks, "cpu", estimate_keypoints=False)
    estimated = load_pose_estimator("cpu")(silhouettes, lengths)
    assert compute_joint_error(estimated.view(16, 25, 17, 3), expected.view(16, 25, 17, 3)).mean() < 2


def test_manifest_has_hash_of_every_shipped_file():
    directory = modelfile.get_shipped_path("hih-s").parent
    entries = json.loads((directory / "manifest.json").read_text())["shipped"].values()
    expected = {path.name: hash_file(path) for path in directory.glob("*.safetensors")}
    assert {entry["file"]: entry["sha256"] for entry in entries} == expected


def test_shipped_files_total_under_24_megabytes():
    directory = modelfile.get_shipped_path("hih-s").parent
    assert sum(path.stat().st_size for path in directory.glob("*.safetensors")) < 24e6


@pytest.mark.parametrize("name", modelfile.SHIPPED_MODELS)
def test_shipped_model_is_calibrated_for_every_segmenter_type(name):
    assert all(map(GaitModel(name).get_calibration, ("blazepose", "yolo", "masks")))


def test_empty_foreign_or_truncated_model_file_is_rejected(tmp_path):
    path = tmp_path / "model.safetensors"
    for content in b"", b"not a model" * 9, modelfile.locate_model("hih-s").read_bytes()[:100_000]:
        path.write_bytes(content)
        with pytest.raises(GaitError, match="damaged or not a gait model"):
            GaitModel(path)


def test_newer_model_format_is_rejected(tmp_path):
    path = shutil.copyfile(modelfile.locate_model("hih-s"), tmp_path / "model.safetensors")
    modelfile.update_metadata(path, {"format": modelfile.FORMAT_VERSION + 1})
    with pytest.raises(GaitError, match="later release"):
        GaitModel(path)


def test_model_with_non_finite_weight_is_rejected(tmp_path):
    network = modelfile.load_network(modelfile.locate_model("hih-s"))
    network.stage2[0].refine.time.weight.data[0, 0, 0] = torch.nan
    modelfile.save_network(tmp_path / "model.safetensors", network, {})
    with pytest.raises(GaitError, match="not finite"):
        GaitModel(tmp_path / "model.safetensors").embed_walks(generate_synthetic_walks([0], 30))
