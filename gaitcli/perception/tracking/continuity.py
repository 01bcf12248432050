"""Recognition of abrupt changes that come from the scene and not from a change of person.

A lamp changes the colours and the background as a shot boundary does, and an obstacle changes the height as
an identity switch does. In both cases the visible part of the body stays where it was, in the same pose.
"""

import cv2
import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.detection import Mask
from gaitcli.perception.silhouettes.quality import has_hidden_legs
from gaitcli.perception.tracking.association import TrackedDetection

RECURRENCE_SECONDS = 0.5
MIN_LIGHT_CHANGE = 1.5  # gray levels of the background
STRONG_LIGHT_CHANGE = 15  # from here it may be uneven; two recordings of one scene differ unevenly by less
MAX_UNEVEN_FRACTION = 0.25  # of a weaker change
MAX_COLOUR_PER_LIGHT, COLOUR_TOLERANCE = 1.5, 10  # the body's change for the background's, in gray levels
MAX_SPEED, POSITION_TOLERANCE = 1.5, 0.05  # body heights per second; body heights
HEAD_TOLERANCE = 0.08  # body heights
MIN_MASK_IOU, IOU_DECAY = 0.72, 1.2  # between consecutive masks, and its decrease per second between them
# Backgrounds that correlate this well are seldom from two recordings, so the masks may differ more.
MIN_SCENE_CORRELATION, MIN_SAME_SCENE_IOU = 0.9, 0.6
MAX_TORSO_COLOUR_CHANGE = 40
COMPARISON_SIZE = 48  # pixels per side


def is_explained_by_scene(before: TrackedDetection, after: TrackedDetection, is_recurring: bool) -> bool:
    """Return whether a change of light or an obstacle explains the change between consecutive detections.

    `is_recurring` states that the scene explained another change just before. A shot boundary does not recur,
    so the poses are then not compared: flicker disturbs the masks.
    """
    old, new, seconds = before.detection.mask, after.detection.mask, after.time - before.time
    if old is None or new is None:
        return False
    height = max(boxes.get_height(old.box), boxes.get_height(new.box))
    sideways, vertical = np.abs(_locate_head(new) - _locate_head(old)) / height
    if sideways > POSITION_TOLERANCE + MAX_SPEED * seconds or vertical > HEAD_TOLERANCE:
        return False
    colour_change = np.abs(after.detection.colours - before.detection.colours)
    if has_hidden_legs(before.detection) or has_hidden_legs(after.detection):
        return bool(colour_change[:3].mean() < MAX_TORSO_COLOUR_CHANGE)
    light_change = _measure_light_change(before, after)
    if not light_change or colour_change.mean() > MAX_COLOUR_PER_LIGHT * light_change + COLOUR_TOLERANCE:
        return False
    min_iou = MIN_SAME_SCENE_IOU if _has_same_pattern(before, after) else MIN_MASK_IOU
    return is_recurring or _compute_mask_iou(old, new) > min_iou - IOU_DECAY * seconds


def _measure_light_change(before: TrackedDetection, after: TrackedDetection) -> float:
    """Return the background's change in gray levels, or 0 if a change of light is not its cause."""
    old, new = (np.asarray(tracked.record.background) + 1 for tracked in (before, after))
    predictions = old + np.median(new - old), old * np.median(new / old)  # by an offset, and by a gain
    change = np.median(np.abs(new - old))
    unevenness = min(np.median(np.abs(new - prediction)) for prediction in predictions)
    is_even = change > MIN_LIGHT_CHANGE and unevenness < MAX_UNEVEN_FRACTION * change
    return float(change) if is_even or change > STRONG_LIGHT_CHANGE else 0


def _has_same_pattern(before: TrackedDetection, after: TrackedDetection) -> bool:
    old, new = (np.asarray(tracked.record.background) for tracked in (before, after))
    covariance = np.mean((old - old.mean()) * (new - new.mean()))
    return bool(covariance > MIN_SCENE_CORRELATION * old.std() * new.std())


def _locate_head(mask: Mask) -> np.ndarray:
    """Return the x and y of the top of the head in the frame."""
    body = mask.to_array()
    columns = np.nonzero(body[: len(body) // 6 + 1])[1]
    return np.array([np.interp(columns.mean() + 0.5, [0, body.shape[1]], mask.box[::2]), mask.box[1]])


def _compute_mask_iou(first: Mask, second: Mask) -> float:
    """Return the IoU of the two masks in the frame, after a sideways shift that aligns their centroids."""
    top, bottom = min(first.box[1], second.box[1]), max(first.box[3], second.box[3])
    scale, bodies = COMPARISON_SIZE / (bottom - top), []
    for mask in first, second:
        body = mask.to_array()
        step = scale * boxes.get_height(mask.box) / len(body)
        left = COMPARISON_SIZE / 2 - step * np.nonzero(body)[1].mean()
        transform = np.array([[step, 0, left], [0, step, scale * (mask.box[1] - top)]])
        bodies.append(cv2.warpAffine(body, transform, (COMPARISON_SIZE, COMPARISON_SIZE)) > 127)
    return int(np.count_nonzero(bodies[0] & bodies[1])) / max(int(np.count_nonzero(bodies[0] | bodies[1])), 1)
