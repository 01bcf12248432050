import cv2
import numpy as np
import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.errors import UsageError
from gaitcli.perception.silhouettes.masks import is_mask
from tests.miniatures import align_masks, create_miniature_dataset, render_walker, write_file


def render_optical_flow(mask, background):
    """Return a typical optical flow visualization: colors inside `mask`, on the gray level `background`."""
    motion = cv2.resize(np.random.default_rng(0).integers(30, 226, (6, 6, 3), np.uint8), mask.shape[::-1])
    return np.where(mask[..., None] > 127, motion, background).astype(np.uint8)


@pytest.mark.parametrize("background", [0, 128, 255])
def test_grew_masks_are_selected_over_optical_flow(tmp_path, background):
    masks = create_miniature_dataset("grew", tmp_path / "grew" / "mask_pose")
    for path in masks.rglob("0*.png"):
        write_file(
            tmp_path / "grew" / "flow" / path.relative_to(masks),
            render_optical_flow(cv2.imread(str(path), 0), background),
        )
    actual, expected = prepare_dataset("grew", tmp_path / "grew"), prepare_dataset("grew", masks)
    assert np.array_equal(actual.silhouettes, expected.silhouettes) and actual.sequences[0].has_keypoints
    with pytest.raises(UsageError, match=r"no silhouettes of people.*optical flow"):
        prepare_dataset("grew", tmp_path / "grew" / "flow")


@pytest.mark.parametrize(
    "distort",
    [
        lambda frames: 255 - frames,
        lambda frames: frames.swapaxes(1, 2),
        lambda frames: frames * 0 + frames.mean(axis=0).astype(np.uint8),
        lambda frames: np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8),
    ],
    ids=["inverted", "transposed", "mean image", "noise"],
)
def test_non_silhouette_pickles_are_rejected(tmp_path, distort):
    write_file(tmp_path / "001/nm-01/000/000.pkl", distort(align_masks(render_walker(3, frames=24)[0])))
    with pytest.raises(UsageError, match="no silhouettes of people"):
        prepare_dataset("casia-b", tmp_path)


def test_lossy_and_soft_masks_pass_validation():
    mask = render_walker(0)[0][0]
    lossy = cv2.imdecode(cv2.imencode(".jpg", mask, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], cv2.IMREAD_COLOR)
    soft = cv2.GaussianBlur(cv2.resize(mask, None, fx=3, fy=3), (0, 0), 1.5)
    assert all(
        map(is_mask, [mask, lossy, soft, 255 - soft, soft * np.uint16(257), align_masks([mask])[0], mask * 0])
    )


@pytest.mark.parametrize("labels_only", [False, True])
def test_gait3d_part_labels_are_used_only_without_silhouettes(tmp_path, labels_only):
    root = create_miniature_dataset("gait3d", tmp_path, pickled=True)
    silhouettes, directory = align_masks(render_walker(0, 0)[0]), root / "0000/camid0_videoid2/seq0"
    write_file(
        directory / "pars-seq0.pkl", (silhouettes > 127) * (np.arange(64, dtype=np.uint8)[:, None] // 6 + 1)
    )
    if labels_only:
        (directory / "seq0.pkl").unlink()
    expected = (silhouettes > 127) * 255 if labels_only else silhouettes
    assert np.array_equal(prepare_dataset("gait3d", root).load_walk(0).silhouettes, expected)
