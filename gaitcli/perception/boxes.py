"""Bounding-box geometry.

A box is an array [..., 4] of left, top, right and bottom, in pixels. The frame's corner is at 0, so the
centre of its first pixel is at 0.5. Functions of two boxes broadcast over the leading axes.
"""

import numpy as np

NMS_IOU_THRESHOLD = 0.6
MIN_SAME_PATH_IOU = 0.5  # the `compute_path_iou` from which two simultaneous tracks are the same pass


def get_centre(box: np.ndarray) -> np.ndarray:
    """Return the x and y of the centre of `box`, as [..., 2]."""
    return (box[..., :2] + box[..., 2:]) / 2


def get_size(box: np.ndarray) -> np.ndarray:
    """Return the width and height of `box`, as [..., 2]."""
    return box[..., 2:] - box[..., :2]


def get_height(box: np.ndarray) -> float:
    """Return the height of a single `box`."""
    return float(box[3] - box[1])


def create_box(centre: np.ndarray, size: np.ndarray | float) -> np.ndarray:
    """Return the float32 box with the given `centre` [..., 2] and `size` (width and height, or one side)."""
    return np.concatenate([centre - size / 2, centre + size / 2], axis=-1).astype(np.float32)


def create_square_box(box: np.ndarray, scale: float) -> np.ndarray:
    """Return a square with the centre of `box` and a side of `scale` times its longer side."""
    return create_box(get_centre(box), float(get_size(box).max()) * scale)


def compute_intersection_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the area common to the boxes `first` and `second`, which may be arrays or tensors."""
    sides = first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2])
    return sides.clip(min=0).prod(-1)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of `first` and `second`, which may be arrays or tensors."""
    intersection = compute_intersection_area(first, second)
    return intersection / (get_size(first).prod(-1) + get_size(second).prod(-1) - intersection).clip(min=1e-6)


def compute_coverage(box: np.ndarray, occluder: np.ndarray) -> np.ndarray:
    """Return the fraction of the area of `box` that lies inside `occluder`."""
    return compute_intersection_area(box, occluder) / np.maximum(get_size(box).prod(axis=-1), 1e-6)


def suppress_non_maxima(candidates: np.ndarray, scores: np.ndarray, min_score: float) -> np.ndarray:
    """Apply non-maximum suppression to the boxes `candidates` [n, 4] whose `scores` reach `min_score`.

    Returns:
        float32 [people, 5]: each remaining box and its score, in descending order of score.
    """
    import cv2

    indices = np.flatnonzero(scores >= min_score)
    rectangles = np.hstack([candidates[indices, :2], get_size(candidates[indices])])
    maxima = cv2.dnn.NMSBoxes(rectangles.tolist(), scores[indices].tolist(), 0, NMS_IOU_THRESHOLD)
    indices = indices[np.asarray(maxima, int)]
    return np.column_stack([candidates[indices], scores[indices]]).astype(np.float32)


def interpolate_boxes(trajectory: list[list[float]], times: np.ndarray) -> np.ndarray:
    """Return boxes [len(times), 4], interpolated linearly along `trajectory` (as `Track.path`)."""
    sample_times, *edges = np.transpose(trajectory)
    return np.column_stack([np.interp(times, sample_times, edge) for edge in edges])


def compute_path_iou(first: list[list[float]], second: list[list[float]]) -> float:
    """Return the median IoU of two trajectories (as `Track.path`) over the time that both cover."""
    times = np.linspace(max(first[0][0], second[0][0]), min(first[-1][0], second[-1][0]), 9)
    return float(np.median(compute_iou(interpolate_boxes(first, times), interpolate_boxes(second, times))))
