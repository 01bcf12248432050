import shutil

import numpy as np
import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.errors import UsageError
from gaitcli.perception.silhouettes.alignment import align_silhouette
from tests import miniatures
from tests.miniatures import (
    DATASETS,
    FRAME_COUNT,
    PEOPLE_PER_SPLIT,
    create_miniature_dataset,
    format_pose_text,
    render_walker,
    write_file,
)

GAIT3D_WALK = "0000/camid0_videoid2/seq0"


def find_note(store, fragment):
    return next((note for note in store.notes if fragment in note), None)


def align_keypoints(masks, keypoints):
    return np.stack([align_silhouette(*frame)[1] for frame in zip(masks, keypoints, strict=True)])


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("dataset", DATASETS)
def test_distributed_and_pickled_layouts_round_trip(dataset, pickled, tmp_path):
    store = prepare_dataset(dataset, create_miniature_dataset(dataset, tmp_path, pickled))
    expected_walks = {
        tuple(names): render_walker(number, seed)
        for seed, (number, *names) in enumerate(miniatures.list_sequences(dataset))
    }
    assert sorted(expected_walks) == [sequence[:3] for sequence in store.sequences]
    assert store.count_by_split()["train"]["people"] == PEOPLE_PER_SPLIT
    has_poses = dataset == "gait3d" or (dataset in ("grew", "oumvlp") and not pickled)
    for index, sequence in enumerate(store.sequences):
        walk, (masks, keypoints) = store.load_walk(index), expected_walks[sequence[:3]]
        assert np.array_equal(walk.silhouettes[..., 10:54], miniatures.align_masks(masks)[..., 10:54])
        assert (walk.keypoints is not None) == has_poses
        if has_poses:
            error = np.abs(walk.keypoints - align_keypoints(masks, keypoints)).max()
            assert error < (3 if find_note(store, "by body height") else 1e-3)
    assert bool(find_note(store, "model-labelled")) != has_poses
    assert find_note(store, "a partial copy: 6 of")


def test_poses_stay_paired_when_frames_are_dropped(tmp_path):
    root = create_miniature_dataset("gait3d", tmp_path)
    masks, keypoints = render_walker(0, 0)
    write_file(root / f"2D_Silhouettes/{GAIT3D_WALK}/human_crop_f995.png", masks[0] * 0)
    (root / f"2D_Silhouettes/{GAIT3D_WALK}/human_crop_f996.png").write_bytes(b"damaged")
    (root / f"2D_Silhouettes/{GAIT3D_WALK}/human_crop_f997.png").unlink()
    (root / f"2D_Poses/{GAIT3D_WALK}/human_crop_f1000.txt").write_text("1,2,3")
    shutil.rmtree(root / "2D_Poses/0001")
    store = prepare_dataset("gait3d", root)

    actual, expected = store.load_walk(0).keypoints, align_keypoints(masks, keypoints)[3:]
    expected[2] = (expected[1] + expected[3]) / 2 * (1, 1, 0)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    for fragment in ("blank frames", "unreadable mask", "without a silhouette", "neither 53", "interpolated"):
        assert find_note(store, fragment).endswith(": 1")
    assert find_note(store, "without poses: 4 of 24")


@pytest.mark.parametrize("dimensions", [(240, 320), (320, 240)])
def test_gait3d_pose_files_accept_either_dimension_order_and_bom(dimensions, tmp_path):
    root = create_miniature_dataset("gait3d", tmp_path)
    masks, keypoints = render_walker(0, 0)
    text = format_pose_text(keypoints[0] * (2, 2, 1.3) + (0.5, 0.5, 0), dimensions).replace("\n", "\r\n")
    (root / f"2D_Poses/{GAIT3D_WALK}/human_crop_f995.txt").write_bytes(text.encode("utf-8-sig"))
    actual = prepare_dataset("gait3d", root).load_walk(0).keypoints
    np.testing.assert_allclose(actual, align_keypoints(masks, keypoints), atol=1e-3)


def test_pickled_poses_with_wrong_length_are_dropped(tmp_path):
    root = create_miniature_dataset("gait3d", tmp_path, pickled=True)
    write_file(root / GAIT3D_WALK / "pose-seq0.pkl", render_walker(0, frames=FRAME_COUNT + 1)[1])
    store = prepare_dataset("gait3d", root)
    assert store.load_walk(0).keypoints is None and find_note(store, "frame count differs: 1")


@pytest.mark.parametrize("form", ["0 and 1", "bool", "128x88", "list"])
def test_pickled_silhouette_variants_are_normalized(form, tmp_path):
    silhouettes = np.where(miniatures.align_masks(render_walker(0)[0]) > 127, 255, 0).astype(np.uint8)
    forms = {
        "0 and 1": silhouettes / 255,
        "bool": silhouettes > 0,
        "128x88": silhouettes[..., 10:54].repeat(2, 1).repeat(2, 2),
        "list": list(silhouettes),
    }
    write_file(tmp_path / "001/nm-01/000/000.pkl", forms[form])
    assert np.array_equal(prepare_dataset("casia-b", tmp_path).load_walk(0).silhouettes, silhouettes)


@pytest.mark.parametrize("separators", [",.", ";,", "\t."])
def test_gaitgraph_poses_are_opt_in_and_marked_unaligned(separators, tmp_path):
    root = create_miniature_dataset("casia-b", tmp_path / "set", pickled=True)
    masks, keypoints = render_walker(1, 0)
    texts = [
        ("," + format_pose_text(pose, ())).translate(str.maketrans(",.", separators)) for pose in keypoints
    ]
    rows = [f"./001-nm-01-000/{index:06}.jpg{text}" for index, text in enumerate(texts)]
    write_file(
        tmp_path / "poses.csv", "image_name,nose_x\n" + "".join(rows[::-1]) + "./001-nm-01-000/000099.jpg,1\n"
    )
    store = prepare_dataset("casia-b", root, poses=tmp_path / "poses.csv")
    (index,) = [index for index, sequence in enumerate(store.sequences) if sequence.has_keypoints]
    assert store.sequences[index][:3] == ("001", "nm-01", "000") and not store.poses_aligned
    assert np.abs(store.load_walk(index).keypoints - align_keypoints(masks, keypoints)).max() < 3
    assert find_note(store, "malformed lines in poses.csv, skipped: 1 (14)")
    assert prepare_dataset("casia-b", root).poses_aligned


@pytest.mark.parametrize("dataset", DATASETS)
def test_empty_root_error_shows_layout_and_provider(dataset, tmp_path):
    with pytest.raises(
        UsageError, match=r"contains no .* Expected.*\.png.*\.pkl\. Apply for the data at http"
    ):
        prepare_dataset(dataset, tmp_path)


def test_nested_copy_is_found(tmp_path):
    create_miniature_dataset("casia-b", tmp_path / "GaitDatasetB-silh", pickled=True)
    assert len(prepare_dataset("casia-b", tmp_path).sequences) == 48


def test_multiple_nested_copies_are_rejected(tmp_path):
    create_miniature_dataset("casia-b", tmp_path / "GaitDatasetB-silh", pickled=True)
    shutil.copytree(tmp_path / "GaitDatasetB-silh", tmp_path / "other")
    with pytest.raises(UsageError, match="several copies"):
        prepare_dataset("casia-b", tmp_path)
