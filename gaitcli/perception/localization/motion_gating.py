"""Frame differencing on thumbnails, which keeps the networks from running on unchanged images."""

from collections.abc import Iterable

import cv2
import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.detection import LocalizedFrame
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame

MIN_PIXEL_CHANGE = 10  # intensity levels of a thumbnail; sensor noise and compression stay below it
STATIC_SECONDS = 0.4  # without change, before a region is static; a dim, distant walker changes slowly
MIN_BLOB_ROWS = 8  # of a thumbnail; a flatter moving region is a shadow, a clock or a person too far away

MOTION_CHECK_SECONDS = 0.19  # between checks for motion outside the known people
ENTRY_SECONDS = 0.7  # from the first motion to the key frame, so that a person is fully in view
COOLDOWN_AFTER_DETECTION_SECONDS = 0.9
COOLDOWN_AFTER_MISS_SECONDS = 1.5  # also the longest time for which a missed person stays undetected
MIN_KEY_FRAME_INTERVAL = 12  # frames, so that the detector does not dominate at low frame rates


def has_motion(before: Frame, after: Frame, box: np.ndarray | None = None) -> bool:
    """Return whether the frames `before` and `after` differ inside `box`, or anywhere if it is None."""
    changed = _compute_change_mask(before.thumbnail, after.thumbnail)
    return bool(np.count_nonzero(changed if box is None else changed[_get_thumbnail_region(after, box)]) > 2)


def has_unexplained_motion(
    before: Frame, after: Frame, known_boxes: Iterable[np.ndarray], zones: Zones
) -> bool:
    """Return whether an upright region outside `known_boxes` differs between `before` and `after`.

    The region, or the ground within half its height below it, must touch `zones`.
    """
    changed = _compute_change_mask(before.thumbnail, after.thumbnail)
    for box in known_boxes:
        padded_box = boxes.create_box(
            boxes.get_centre(box), boxes.get_size(box) + 0.2 * boxes.get_height(box)
        )
        changed[_get_thumbnail_region(after, padded_box)] = 0
    blobs = _find_blobs(changed, (5, 3))
    upright_blobs = blobs[blobs[:, cv2.CC_STAT_HEIGHT] >= MIN_BLOB_ROWS].tolist()
    if not zones:
        return bool(upright_blobs)
    zone_mask = zones.draw_mask(changed.shape)
    return any(
        zone_mask[top : top + height * 3 // 2, left : left + width].any()
        for left, top, width, height, _ in upright_blobs
    )


def find_largest_motion(before: np.ndarray, after: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Return the area and box of the largest region in which two thumbnails differ, in their pixels."""
    blobs = _find_blobs(_compute_change_mask(before, after), (9, 9))
    blobs = blobs[blobs[:, cv2.CC_STAT_AREA] < after.size / 3]  # a larger one is a change of light
    if not len(blobs):
        return None
    left, top, width, height, area = blobs[blobs[:, cv2.CC_STAT_AREA].argmax()].tolist()
    return area, np.array([left, top, left + width, top + height], np.float32)


class KeyFrameScheduler:
    """Selects the frames on which `RoiTracker` runs the detector, which costs dozens of BlazePose inferences.

    A key frame is due after sustained motion outside the known people.
    """

    def __init__(self) -> None:
        self.last_motion_time = -np.inf
        self._last_checked: LocalizedFrame | None = None
        self._now = 0.0
        self._motion_start_time: float | None = None
        self._cooldown_end_time = 0.0
        self._frames_since_key_frame = MIN_KEY_FRAME_INTERVAL
        self._has_found_person = False

    def check_frame(self, current: LocalizedFrame, has_occluded_person: bool, zones: Zones) -> bool:
        """Advance to the frame `current`, and return whether it is a key frame.

        `has_occluded_person` counts as motion, because only the detector can update such a person's box.
        Motion away from `zones` does not.
        """
        frame, record = current
        self._now = frame.time
        self._frames_since_key_frame += 1
        previous_frame, previous_record = self._last_checked = self._last_checked or current
        if self._now - previous_frame.time < MOTION_CHECK_SECONDS:
            return False
        self._last_checked = current
        known_boxes = [detection.box for detection in previous_record.detections + record.detections]
        if not has_occluded_person and not has_unexplained_motion(previous_frame, frame, known_boxes, zones):
            if self._now - self.last_motion_time > 2 * MOTION_CHECK_SECONDS:
                self._motion_start_time = None
            return False
        self.last_motion_time = self._now
        if self._motion_start_time is None:
            self._motion_start_time = previous_frame.time
        if self._now < self._cooldown_end_time or self._frames_since_key_frame < MIN_KEY_FRAME_INTERVAL:
            return False
        return self._now - self._motion_start_time >= ENTRY_SECONDS

    def start_cooldown(self, found_person: bool) -> None:
        """Record a key frame. The pause before the next is shorter if `found_person` is true."""
        self._has_found_person |= found_person
        self._frames_since_key_frame = 0
        cooldown = COOLDOWN_AFTER_DETECTION_SECONDS if found_person else COOLDOWN_AFTER_MISS_SECONDS
        self._cooldown_end_time = self._now + cooldown
        self._motion_start_time = None

    def has_pending_detection(self) -> bool:
        """Return whether unexplained motion at the end of a source may be a whole walk or its only person."""
        start_time = self._motion_start_time
        return start_time is not None and (not self._has_found_person or self._now - start_time >= 1)


def _compute_change_mask(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (cv2.absdiff(before, after) > MIN_PIXEL_CHANGE).view(np.uint8)


def _find_blobs(changed: np.ndarray, kernel_shape: tuple[int, int]) -> np.ndarray:
    """Return [blobs, 5]: left, top, width, height and area, after closing `changed` with `kernel_shape`."""
    if np.count_nonzero(changed) < MIN_BLOB_ROWS:
        return np.empty((0, 5), np.int32)
    closed = cv2.morphologyEx(changed, cv2.MORPH_CLOSE, np.ones(kernel_shape, np.uint8))
    return cv2.connectedComponentsWithStats(closed)[2][1:]


def _get_thumbnail_region(frame: Frame, box: np.ndarray) -> tuple[slice, slice]:
    scale = len(frame.thumbnail) / frame.size[1]
    left, top, right, bottom = np.maximum(box * scale, 0).astype(int)
    return slice(top, bottom + 1), slice(left, right + 1)
