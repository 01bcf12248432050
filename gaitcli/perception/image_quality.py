"""Measurements on thumbnails that show why a mask cannot be trusted: noise, a smear or an obstacle.

The networks return a plausible body even where none is visible, so the mask alone does not show these faults.
Thumbnails are uint8 [rows, columns], as `Frame.thumbnail`. The thresholds lie between KTH's clean clips and
the faults of `benchmarks/footage_faults.toml` on KTH's people 01 to 06.
"""

import cv2
import numpy as np

from gaitcli.perception.detection import Mask

GRID_SIZE = (8, 6)  # cells; a person or a car covers a minority of them
MAX_NOISE_RATIO = 0.022  # of the brightness; clean video is under 0.008, and masks dissolve from about 0.03
MIN_BRIGHTNESS = 80  # gray levels of the brightest cells; daylight gives 110 or more
MAX_STEADY_GAIN = 1.2  # between samples 0.2 s apart; automatic exposure is slower
NOISE_PER_DETAIL = 2.7  # the largest ratio of temporal noise to the smoothest cells' spatial detail
MIN_CAMERA_SHIFT, MIN_SHIFT_RESPONSE = 0.75, 0.25  # thumbnail pixels; the peak of the phase correlation

MIN_SMEAR_ROWS = 4
MIN_SMEAR_DETAIL = 0.25  # gray levels between horizontal neighbours; a plain bar or wall has none

MIN_BODY_ROWS = 16  # of a thumbnail; in a smaller body the feet are not resolved
MIN_BODY_ROWS_FOR_EDGES = 30  # thinner legs are blurred into the edges behind them
TORSO_SPAN, LEG_SPAN, FOOT_SPAN = (0.15, 0.5), (0.6, 1.0), (0.85, 1.0)  # fractions of the body's height
MIN_TORSO_CHANGE = 12  # gray levels from the reference; below it the reference may show the same person
MAX_HIDDEN_CHANGE, MAX_HIDDEN_CHANGE_RATIO = 5, 0.1  # of the feet: in gray levels, and relative to the torso
MIN_OBSTACLE_GRADIENT = 2.5  # gray levels per pixel, averaged over the legs; clean video is under 0.5
MIN_OBSTACLE_FRACTION = 0.65  # of the reference's gradient; a fence in front keeps 0.9, and one behind less


def measure_brightness(thumbnail: np.ndarray) -> float:
    """Return the gray level of the brightest tenth of `thumbnail`."""
    return float(np.sort(_average_cells(thumbnail))[-5]) + 1


def has_light_change(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether most of the scene became much brighter or darker between two nearby thumbnails."""
    return not 1 / MAX_STEADY_GAIN < _estimate_gain(before, after) < MAX_STEADY_GAIN


def is_noisy(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether sensor noise, rain or snow dominates the change between two nearby thumbnails.

    A moving camera changes a textured scene as much, but it shifts the scene and adds no fine detail.
    """
    limit = MAX_NOISE_RATIO * measure_brightness(after)
    old, new = before.astype(np.float32), after.astype(np.float32)
    change = np.median(_average_cells(cv2.absdiff(old * np.float32(_estimate_gain(before, after)), new)))
    if change < limit:
        return False
    detail = np.percentile(_average_cells(cv2.absdiff(new, cv2.blur(new, (3, 3)))), 25)
    if NOISE_PER_DETAIL * detail < limit:
        return False
    # The sign weighs all pixels equally, so that a walker's strong edges do not pass for the scene's shift.
    old, new = (np.sign(image - cv2.blur(image, (7, 7))) for image in (old, new))
    shift, response = cv2.phaseCorrelate(old, new, cv2.createHanningWindow(new.shape[::-1], cv2.CV_32F))
    return bool(np.linalg.norm(shift) < MIN_CAMERA_SHIFT or response < MIN_SHIFT_RESPONSE)


def is_smeared(thumbnail: np.ndarray, feet_row: float) -> bool:
    """Return whether one row is repeated from above `feet_row` to the bottom, as after a truncated frame."""
    rows = thumbnail[max(min(int(feet_row), len(thumbnail)) - MIN_SMEAR_ROWS, 0) :]
    if len(rows) < 2 or rows.shape[1] < 2:
        return False
    if np.max(cv2.absdiff(rows[1:], rows[:-1])) > 2:
        return False
    horizontal_detail = cv2.absdiff(rows[:, 1:], rows[:, :-1]).mean()
    return bool(horizontal_detail > max(MIN_SMEAR_DETAIL, 6 * cv2.absdiff(rows[1:], rows[:-1]).mean()))


def has_obstacle_over_legs(thumbnail: np.ndarray, reference: np.ndarray, mask: Mask, scale: float) -> bool:
    """Return whether the static scene is still visible where `mask` places the legs.

    Behind a solid obstacle the feet change nothing. Behind a fence its edges remain inside the legs.

    Args:
        thumbnail: The frame of `mask`.
        reference: An earlier frame with nobody at that position.
        mask: The body.
        scale: Thumbnail pixels per frame pixel.
    """
    left, top, right, bottom = np.maximum(mask.box * scale, 0).round().astype(int).tolist()
    current = thumbnail[top:bottom, left:right].astype(np.float32)
    if len(current) < MIN_BODY_ROWS or current.shape[1] < 3:
        return False
    scene = reference[top:bottom, left:right] * np.float32(_estimate_gain(reference, thumbnail))
    body = (cv2.resize(mask.to_array(), current.shape[::-1]) > 127).view(np.uint8)

    def average_over_body(values: np.ndarray, span: tuple[float, float]) -> float:
        rows = slice(int(span[0] * len(body)), int(span[1] * len(body)))
        return cv2.mean(values[rows], body[rows])[0]

    change = cv2.absdiff(current, scene)
    if (torso_change := average_over_body(change, TORSO_SPAN)) < MIN_TORSO_CHANGE:
        return False
    if average_over_body(change, FOOT_SPAN) < min(MAX_HIDDEN_CHANGE, MAX_HIDDEN_CHANGE_RATIO * torso_change):
        return True
    if len(body) < MIN_BODY_ROWS_FOR_EDGES:
        return False
    new, old = (np.array([cv2.Sobel(x, -1, 1, 0), cv2.Sobel(x, -1, 0, 1)]) / 8 for x in (current, scene))
    common_gradient = (np.minimum(np.abs(new), np.abs(old)) * np.sign(new * old)).sum(axis=0)
    scene_gradient = average_over_body(np.abs(old).sum(axis=0), LEG_SPAN)
    min_gradient = max(MIN_OBSTACLE_GRADIENT, MIN_OBSTACLE_FRACTION * scene_gradient)
    return average_over_body(common_gradient, LEG_SPAN) > min_gradient


def _average_cells(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, GRID_SIZE, interpolation=cv2.INTER_AREA).ravel()


def _estimate_gain(before: np.ndarray, after: np.ndarray) -> float:
    """Return the factor by which flicker or automatic exposure changed the brightness."""
    ratios = np.sort((after[::8, ::8] + np.float32(1)) / (before[::8, ::8] + np.float32(1)), axis=None)
    return float(ratios[len(ratios) // 2])
