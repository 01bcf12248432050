"""Alignment of each detection, and the quality checks that exclude a frame from a walk."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from statistics import fmean

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaitcli.perception import boxes
from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes.alignment import AlignedSilhouette, align_silhouette
from gaitcli.video.frame import Size
from gaitcli.walk import JOINT_COUNT, SILHOUETTE_SIZE

MIN_BODY_HEIGHT = 44  # pixels of the frame; a smaller body's mask is mostly the network's prior
MAX_EDGE_CONTACT = 0.08  # of the height: a toe, a hand or the hair may touch the frame's edge
MAX_JOINT_OVERSHOOT = 0.1  # of the height, above or below the mask; beyond it a head or a shin is missing
MIN_SHOULDER_ROW = 8.5  # of a silhouette; shoulders are near row 13, and higher only if the head is missing
MAX_HEIGHT_ERROR, MAX_AREA_ERROR = 0.12, 0.3  # relative to the median of the neighbouring frames
MIN_FILL, MAX_FILL = 0.03, 0.7  # of the silhouette; outside this range it is not a body, even a stretched one
MIN_JOINT_CONFIDENCE = 0.3
SHOULDER_JOINTS, HIP_JOINTS, ANKLE_JOINTS = [5, 6], [11, 12], [15, 16]
# Fractions of the mask's height from its top. A whole body has the lower ankle at 0.92 and the hips at 0.51.
MAX_ANKLE_POSITION, MAX_HIP_POSITION = 0.99, 0.68
MIN_FAULT_FRACTION = 0.35  # of the neighbouring frames; a suspected fault in fewer is a measurement error
MEDIAN_RADIUS = 6  # frames on each side


@dataclass(frozen=True, kw_only=True, slots=True)
class SilhouetteSample:
    """One frame of a track. It has either a `silhouette` or a `drop_reason`."""

    time: float
    box: np.ndarray  # in the source's pixels
    drop_reason: DropReason | None = None
    silhouette: np.ndarray | None = None  # uint8 [64, 64]
    keypoints: np.ndarray | None = None  # float32 [17, 3], in the silhouette's pixels
    suspected_fault: DropReason | None = None  # see `confirm_suspected_faults`
    has_position: bool = True  # false for a tight crop, whose box shows neither size nor motion


def create_sample(record: FrameDetections, detection: Detection, is_occluded: bool) -> SilhouetteSample:
    """Align `detection` from the frame `record`, or drop it if it `is_occluded` or fails a quality check."""
    if not detection.skip_reason:
        return create_aligned_sample(record, detection, is_occluded)
    reason = DropReason.OCCLUDED if is_occluded else detection.skip_reason
    return SilhouetteSample(time=record.time, box=_scale_to_source(record, detection), drop_reason=reason)


def find_visibility_fault(record: FrameDetections, detection: Detection) -> DropReason | None:
    """Return TRUNCATED or TOO_SMALL if that applies to the mask of `detection` in the frame `record`."""
    if (mask := detection.mask) is None:
        return None
    return _find_visibility_fault(mask.to_array(), mask.box, detection.keypoints, record.size)


@lru_cache(maxsize=2048)  # consecutive snapshots of a live source analyse the same frames
def create_aligned_sample(
    record: FrameDetections, detection: Detection, is_occluded: bool
) -> SilhouetteSample:
    """Implement `create_sample` for a `detection` that is not skipped, and so no longer changes."""
    sample = _align_detection(record, detection, is_occluded)
    if detection.image_fault is DropReason.DAMAGED:
        return SilhouetteSample(time=sample.time, box=sample.box, drop_reason=DropReason.DAMAGED)
    if sample.drop_reason in (DropReason.OCCLUDED, DropReason.TRUNCATED):
        return sample
    fault = detection.image_fault or (DropReason.LEGS_HIDDEN if has_hidden_legs(detection) else None)
    return replace(sample, suspected_fault=fault) if fault else sample


def has_hidden_legs(detection: Detection) -> bool:
    """Return whether the image or the keypoints show that the mask of `detection` lacks the lower body."""
    mask, keypoints = detection.mask, detection.keypoints
    if detection.image_fault is DropReason.LEGS_HIDDEN:
        return True
    if mask is None or keypoints is None:
        return False
    positions = (keypoints[:, 1] - mask.box[1]) / boxes.get_height(mask.box)
    positions[keypoints[:, 2] <= MIN_JOINT_CONFIDENCE] = 0
    ankles, hips = positions.take([ANKLE_JOINTS, HIP_JOINTS]).tolist()
    return max(ankles) > MAX_ANKLE_POSITION or fmean(hips) > MAX_HIP_POSITION


def is_upright(keypoints: np.ndarray | None) -> bool:
    """Return whether `keypoints` [17, 3] have the shoulders above the hips, and those above the ankles."""
    if keypoints is None:
        return False
    joints = keypoints[[SHOULDER_JOINTS, HIP_JOINTS, ANKLE_JOINTS]].mean(axis=1)
    steps = np.diff(joints[:, :2], axis=0)
    return bool(joints[:2, 2].min() > MIN_JOINT_CONFIDENCE and (steps[:, 1] > np.abs(steps[:, 0])).all())


def confirm_suspected_faults(samples: list[SilhouetteSample]) -> list[SilhouetteSample]:
    """Return the consecutive `samples`, with those dropped around which a fault is suspected often enough.

    A single frame's evidence is unreliable in both directions, whereas an obstacle or noise persists.
    """
    confirmed, window = list(samples), np.ones(2 * MEDIAN_RADIUS + 1)
    for fault in sorted({sample.suspected_fault for sample in samples if sample.suspected_fault}):
        is_suspected = [sample.suspected_fault is fault for sample in samples]
        counts = np.convolve(is_suspected, window)[MEDIAN_RADIUS:-MEDIAN_RADIUS]
        for index in np.flatnonzero(counts >= MIN_FAULT_FRACTION * len(window)):
            if (sample := samples[index]).drop_reason in (None, DropReason.BAD_MASK, DropReason.TOO_SMALL):
                confirmed[index] = SilhouetteSample(time=sample.time, box=sample.box, drop_reason=fault)
    return confirmed


def _align_detection(record: FrameDetections, detection: Detection, is_occluded: bool) -> SilhouetteSample:
    mask, keypoints = detection.mask, detection.keypoints
    box = _scale_to_source(record, detection)

    def drop_sample(reason: DropReason) -> SilhouetteSample:
        return SilhouetteSample(time=record.time, box=box, drop_reason=reason)

    if is_occluded:
        return drop_sample(DropReason.OCCLUDED)
    if mask is None:
        return drop_sample(DropReason.BAD_MASK)
    body, height = mask.to_array(), boxes.get_height(mask.box)
    if fault := _find_visibility_fault(body, mask.box, keypoints, record.size):
        return drop_sample(fault)
    if abs(height / boxes.get_height(detection.box) - 1) > 2 * MAX_HEIGHT_ERROR:
        return drop_sample(DropReason.BAD_MASK)
    aligned = _align_body(body, mask.box, keypoints)
    if aligned is None or not _matches_keypoints(*aligned):
        return drop_sample(DropReason.BAD_MASK)
    return SilhouetteSample(time=record.time, box=box, silhouette=aligned[0], keypoints=aligned[1])


def _scale_to_source(record: FrameDetections, detection: Detection) -> np.ndarray:
    source_scale = np.divide(record.source_size * 2, record.size * 2)
    return (detection.mask or detection).box.clip(0, record.size * 2) * source_scale


def _find_visibility_fault(
    body: np.ndarray, box: np.ndarray, keypoints: np.ndarray | None, frame_size: Size
) -> DropReason | None:
    height = boxes.get_height(box)
    if is_truncated(body, box, frame_size) or _has_joint_outside_frame(keypoints, height, frame_size):
        return DropReason.TRUNCATED
    return DropReason.TOO_SMALL if height < MIN_BODY_HEIGHT else None


def is_truncated(body: np.ndarray, box: np.ndarray, frame_size: Size) -> bool:
    """Return whether the edge of a frame of `frame_size` cuts `body`, the mask inside its tight `box`."""
    (left, top, right, bottom), (width, height) = box.tolist(), frame_size
    # Masks end slightly before an edge. The vertical tolerance is smaller, as a flat sole resembles a cut.
    x_tolerance, y_tolerance = max(0.025 * (bottom - top), 0.75), max(0.005 * (bottom - top), 0.75)
    is_near = (
        left < x_tolerance,
        top < y_tolerance,
        width - right < x_tolerance,
        height - bottom < y_tolerance,
    )
    depth = max(len(body) // 100, 1)
    sides = body[:, :depth].T, body[:depth], body[:, -depth:].T, body[-depth:]
    contact = [np.count_nonzero(side.any(axis=0)) for side in compress(sides, is_near)]
    return bool(sum(contact) > MAX_EDGE_CONTACT * len(body))


def find_outlier_samples(samples: list[SilhouetteSample]) -> np.ndarray:
    """Return bool [samples]: whether each of the aligned `samples` has an implausible height or area.

    Both vary little between frames, so a mask that differs from its neighbours has lost or gained a part.
    """
    fills = np.array([cv2.mean(np.asarray(sample.silhouette))[0] / 255 for sample in samples])
    heights = [boxes.get_height(sample.box) if sample.has_position else 1 for sample in samples]
    features = np.column_stack([heights, fills])
    padded = np.pad(features, [(MEDIAN_RADIUS, MEDIAN_RADIUS), (0, 0)], mode="reflect")
    medians = np.median(sliding_window_view(padded, 2 * MEDIAN_RADIUS + 1, axis=0), axis=-1)
    deviates = (np.abs(features / medians - 1) > (MAX_HEIGHT_ERROR, MAX_AREA_ERROR)).any(axis=1)
    return deviates | (fills < MIN_FILL) | (fills > MAX_FILL)


def _align_body(body: np.ndarray, box: np.ndarray, keypoints: np.ndarray | None) -> AlignedSilhouette | None:
    # Alignment truncates the scaled width, which distorts a tight crop. A multiple of the height is exact.
    width = (body.shape[1] // len(body) + 1) * len(body)
    left = (width - body.shape[1]) // 2
    padded = cv2.copyMakeBorder(body, 0, 0, left, width - left - body.shape[1], cv2.BORDER_CONSTANT)
    joints = np.zeros((JOINT_COUNT, 3), np.float32) if keypoints is None else keypoints.copy()
    joints[:, :2] = (joints[:, :2] - box[:2]) * len(body) / boxes.get_height(box) + (left - 0.5, -0.5)
    joints[:, 2] = joints[:, 2].clip(0, 1)
    return align_silhouette(padded, joints)


def _has_joint_outside_frame(keypoints: np.ndarray | None, body_height: float, frame_size: Size) -> bool:
    if keypoints is None:
        return False
    (xs, ys, _), (width, height), tolerance = keypoints.T.tolist(), frame_size, 0.02 * body_height
    return min(xs + ys) < -tolerance or max(xs) > width + tolerance or max(ys) > height + tolerance


def _matches_keypoints(silhouette: np.ndarray, keypoints: np.ndarray | None) -> bool:
    joints = [] if keypoints is None else keypoints.tolist()
    confident = [(x, y) for x, y, confidence in joints if confidence > MIN_JOINT_CONFIDENCE]
    if not confident:
        return True
    if any(abs(y / SILHOUETTE_SIZE - 0.5) > 0.5 + MAX_JOINT_OVERSHOOT for _, y in confident):
        return False
    _, shoulder_rows, confidences = zip(*(joints[index] for index in SHOULDER_JOINTS), strict=True)
    if min(confidences) > MIN_JOINT_CONFIDENCE and fmean(shoulder_rows) < MIN_SHOULDER_ROW:
        return False
    columns, rows = np.rint(confident).clip(0, SILHOUETTE_SIZE - 1).astype(int).T
    is_on_body = cv2.dilate(silhouette, np.ones((7, 7), np.uint8))[rows, columns] > 127
    return bool(np.count_nonzero(is_on_body) / len(confident) >= 0.7)
