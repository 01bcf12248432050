"""Splits a walk into fixed-length windows, because inference runtimes are much faster on static shapes."""

from collections.abc import Iterator, Sequence

import numpy as np

from gaitcli.walk import CROP_MARGIN, JOINT_COUNT, Walk

WINDOW_FRAMES = 30  # The training clip length, about one gait cycle.
MAX_SKIPPED_FRAMES = 3  # A remainder of up to this many frames does not get another window.


def compute_window_starts(frame_count: int) -> np.ndarray:
    """Return the start indices of evenly spaced, possibly overlapping windows over `frame_count` frames."""
    window_count = -(-(frame_count - MAX_SKIPPED_FRAMES) // WINDOW_FRAMES)
    last_start = max(frame_count - WINDOW_FRAMES, 0)
    if window_count <= 1:
        return np.array([last_start // 2])
    return np.linspace(0, last_start, window_count).round().astype(int)


def split_into_windows(walk: Walk) -> Iterator[Walk]:
    """Yield the windows of `walk`. A walk shorter than one window wraps around, as in training."""
    for start in compute_window_starts(len(walk)):
        yield walk.select_frames((start + np.arange(WINDOW_FRAMES)) % len(walk))


def crop_walk(walk: Walk) -> tuple[np.ndarray, np.ndarray]:
    """Crop `walk` to the networks' input width.

    Returns:
        Silhouettes, uint8 [frames, 64, 44], and keypoints in the cropped pixels, float32 [frames, 17, 3].
        The keypoints are zero if the walk has none.
    """
    keypoints = np.zeros((len(walk), JOINT_COUNT, 3), np.float32)
    if walk.keypoints is not None:
        keypoints[:] = walk.keypoints - (CROP_MARGIN, 0, 0)
    return walk.silhouettes[:, :, CROP_MARGIN:-CROP_MARGIN], keypoints


def stack_windows(windows: Sequence[Walk]) -> tuple[np.ndarray, np.ndarray]:
    """Apply `crop_walk` to equally long `windows` and stack both results along a new batch axis."""
    silhouettes, keypoints = zip(*map(crop_walk, windows), strict=True)
    return np.stack(silhouettes), np.stack(keypoints)
