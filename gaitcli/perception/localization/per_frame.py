"""The localizer of the full profile, which runs the detector on every frame with motion."""

from collections.abc import Sequence

import numpy as np

from gaitcli.perception.backends.base import DETECTOR_BATCH_SIZE
from gaitcli.perception.detection import FrameDetections, LocalizedFrame
from gaitcli.perception.localization.base import DetectFunction, check_person_count, create_detection
from gaitcli.perception.localization.motion_gating import STATIC_SECONDS, has_motion
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame, to_rgb
from gaitcli.workers import map_in_threads


class PerFrameLocalizer:
    """A `PersonLocalizer` that passes the frames with motion to `detect_people` in batches.

    A batch is read when the next one starts, so that a GPU runs it while the host does other work.
    """

    def __init__(self, detect_people: DetectFunction) -> None:
        self._detect_people = detect_people
        self._buffer: list[LocalizedFrame] = []
        self._pending: list[LocalizedFrame] = []  # the buffered frames that await the detector
        self._running: tuple[list[LocalizedFrame], Sequence[np.ndarray]] = [], []  # a batch and its boxes
        self._reference_frame: Frame | None = None
        self._detect_until = -np.inf
        self.zones = Zones()

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[LocalizedFrame]:
        self._buffer.append(localized := (frame, FrameDetections.from_frame(frame)))
        self._reference_frame = self._reference_frame or frame
        if provided_boxes is not None:
            self._add_detections(localized, frame.to_rgb(), provided_boxes)
        elif has_motion(self._reference_frame, frame):
            self._reference_frame, self._detect_until = frame, frame.time + STATIC_SECONDS
        if provided_boxes is not None or frame.time > self._detect_until:
            return self._flush_buffer()
        self._pending.append(localized)
        if len(self._pending) < DETECTOR_BATCH_SIZE and len(self._buffer) < 2 * DETECTOR_BATCH_SIZE:
            return []
        finalized_count = len(self._buffer) - len(self._pending)
        self._advance_batches()
        finalized, self._buffer = self._buffer[:finalized_count], self._buffer[finalized_count:]
        return finalized

    def peek_buffered_frames(self) -> list[LocalizedFrame]:
        self._advance_batches()  # starts the pending frames
        self._advance_batches()  # reads them
        return self._buffer

    def finish(self) -> list[LocalizedFrame]:
        self._reference_frame = None
        return self._flush_buffer()

    def _flush_buffer(self) -> list[LocalizedFrame]:
        finalized, self._buffer = self.peek_buffered_frames(), []
        return finalized

    def _advance_batches(self) -> None:
        """Start the detector on the pending frames, and then read the batch that was running."""
        results = self._detect_people([frame for frame, _ in self._pending]) if self._pending else []
        (finished, all_rows), self._running, self._pending = self._running, (self._pending, results), []
        images = map_in_threads(to_rgb, [frame for frame, _ in finished])
        for localized, image, rows in zip(finished, images, all_rows, strict=True):
            self._add_detections(localized, image, rows)

    def _add_detections(self, localized: LocalizedFrame, image: np.ndarray, rows: np.ndarray) -> None:
        frame, record = localized
        rows_in_zones = [row for row in rows if self.zones.contains_feet(row[:4], frame.size)]
        check_person_count(len(rows_in_zones))
        for row in rows_in_zones:
            record.add_detection(create_detection(image, row[:4], row[4]), frame)
