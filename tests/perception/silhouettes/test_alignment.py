import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.silhouettes.alignment import align_silhouette


def draw_body(left, top, height):
    """Return a rectangular mask with a circular hole, and keypoints that are all at the hole's centre."""
    mask = np.zeros((400, 500), np.uint8)
    mask[top : top + height, left : left + height // 2] = 255
    hole = left + height // 5, top + height // 3
    cv2.circle(mask, hole, height // 10, 0, -1)
    return mask, np.tile(np.array([*hole, 0.5], np.float32), (17, 1))


BODIES = st.builds(draw_body, st.integers(0, 350), st.integers(0, 100), st.integers(60, 300))


@given(BODIES)
def test_body_fills_the_height_around_its_median_column(body):
    silhouette, _ = align_silhouette(*body)
    assert silhouette.shape == (64, 64) and silhouette[0].any() and silhouette[-1].any()
    cumulative_mass = silhouette.sum(axis=0).cumsum()
    assert cumulative_mass[31] <= cumulative_mass[-1] / 2 < cumulative_mass[32]


@given(BODIES)
def test_keypoints_are_transformed_with_the_mask(body):
    silhouette, keypoints = align_silhouette(*body)
    rows, columns = np.nonzero(silhouette[10:34, 20:40] < 128)
    assert np.allclose(keypoints[0], (columns.mean() + 20, rows.mean() + 10, 0.5), atol=0.5)


def test_alignment_is_idempotent():
    silhouette = align_silhouette(draw_body(100, 50, 200)[0])[0]
    assert np.array_equal(align_silhouette(silhouette)[0], silhouette)
    assert np.array_equal(align_silhouette(silhouette[:, 10:54])[0], silhouette)


def test_mask_with_fewer_than_40_pixels_is_blank():
    mask = np.zeros((100, 100), np.uint8)
    assert align_silhouette(mask) is None
    mask[10:23, 50:53] = 255
    assert align_silhouette(mask) is None
    mask[23, 50] = 255
    assert align_silhouette(mask) is not None
