"""HRNet-W32 keypoints, with the cropping and decoding of mmpose's standard 256x192 checkpoint."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.backends.base import BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion, crop_batch
from gaitcli.runtime import Runner, convert_array_like, decode_on_host
from gaitcli.walk import JOINT_COUNT

INPUT_SIZE = (192, 256)  # width, height
WINDOW_SCALE = 1.25  # window size / box size
HEATMAP_SIZE, HEATMAP_STRIDE = (48, 64), 4
CPU_BATCH_SIZE = 4  # A larger batch exceeds the CPU cache.


class HRNet:
    """A `BodyEstimator` for keypoints whose `runner` is an `HRNetNetwork` compiled for `device`."""

    def __init__(self, runner: Runner, device: str) -> None:
        self._runner, self._device = runner, device

    def estimate_bodies(self, regions: Sequence[ImageRegion]) -> Sequence[BodyEstimate]:
        """Return the keypoints in each of `regions`. See `BodyEstimator`."""
        images, person_boxes = [image for image, _ in regions], np.array([box for _, box in regions])
        scales = (boxes.get_size(person_boxes) / INPUT_SIZE).max(1)[:, None] * WINDOW_SCALE
        windows = boxes.create_box(boxes.get_centre(person_boxes), scales * INPUT_SIZE)
        # mmpose takes the first sample at the window's corner, not half a pixel inside it.
        shifted_regions = list(zip(images, windows - scales / 2, strict=True))
        crops = crop_batch(shifted_regions, INPUT_SIZE, self._device, smooth=False)
        if self._device == "cpu":
            starts = range(0, len(crops), CPU_BATCH_SIZE)
            heatmaps = np.concatenate([self._runner(crops[i : i + CPU_BATCH_SIZE])[0] for i in starts])
        else:
            (heatmaps,) = self._runner(crops)
        return decode_on_host(_find_peaks(heatmaps), partial(_decode_keypoints, scales, windows))


def _find_peaks(heatmaps: Any) -> tuple[Any, Any]:
    """Locate the maximum of each of `heatmaps`, an array or tensor [people, joints, height, width].

    Returns:
        The flat index of each maximum, [people * joints], and the values there and to its left, right, top
        and bottom, [people * joints, 5].
    """
    width, height = HEATMAP_SIZE
    flattened = heatmaps.reshape(-1, height * width)
    peak_indices = flattened.argmax(1)
    offsets = convert_array_like(peak_indices, np.array([0, -1, 1, -width, width]))
    rows = convert_array_like(peak_indices, np.arange(len(flattened)))[:, None]
    return peak_indices, flattened[rows, (peak_indices[:, None] + offsets).clip(0, height * width - 1)]


def _decode_keypoints(
    scales: np.ndarray, windows: np.ndarray, peak_indices: np.ndarray, values: np.ndarray
) -> list[BodyEstimate]:
    """Shift each peak a quarter of a cell towards its higher neighbour, and map it to frame coordinates."""
    (width, height), (peak, left, right, above, below) = HEATMAP_SIZE, values.T
    y, x = np.divmod(peak_indices, width)
    dx = np.sign(right - left) * ((x > 1) & (x < width - 1) & (y > 0))
    dy = np.sign(below - above) * ((y > 1) & (y < height - 1) & (x > 0))
    keypoints = np.column_stack([x + dx / 4, y + dy / 4, peak]).astype(np.float32).reshape(-1, JOINT_COUNT, 3)
    keypoints[..., :2] = keypoints[..., :2] * HEATMAP_STRIDE * scales[:, None] + windows[:, None, :2]
    return [BodyEstimate(keypoints=person_keypoints) for person_keypoints in keypoints]
