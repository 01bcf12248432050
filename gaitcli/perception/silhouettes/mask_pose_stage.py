"""Segmentation and pose estimation for every detection, batched across frames."""

from collections.abc import Callable, Sequence
from itertools import batched, takewhile

from gaitcli.perception.backends.base import ESTIMATOR_BATCH_SIZE, BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion
from gaitcli.perception.detection import Detection, FrameDetections, LocalizedFrame
from gaitcli.video.frame import Frame

MAX_BUFFERED_FRAMES = 32  # while waiting for a full batch

# A network's `estimate_bodies`, and the fields of `Detection` that it sets: `mask`, `keypoints` or both.
NetworkPass = tuple[Callable[[Sequence[ImageRegion]], Sequence[BodyEstimate]], Sequence[str]]
# One network's batch: the detections, their estimates, and the fields to set.
_RunningBatch = tuple[list[Detection], Sequence[BodyEstimate], Sequence[str]]


class MaskPoseStage:
    """Runs `passes` on each detection, and returns the frames' records in order, without their images.

    The batches that one `push` starts are read by the next, so that a GPU runs them while the host tracks.
    """

    def __init__(self, passes: Sequence[NetworkPass]) -> None:
        self._passes = passes
        self._buffer: list[LocalizedFrame] = []
        self._running: list[_RunningBatch] = []

    def push(self, frames: list[LocalizedFrame]) -> list[FrameDetections]:
        """Buffer `frames`, and return the records that are complete.

        A partial batch takes a GPU as long as a full one, so it starts only if the buffer is full or
        `frames` show nobody.
        """
        if not frames:
            return []
        self._buffer += frames
        if not self._passes or not any(record.detections for _, record in frames):
            return self.finish()
        pending = self._list_pending(self._buffer)
        if not self._list_pending(self._buffer[:-MAX_BUFFERED_FRAMES]):
            del pending[len(pending) - len(pending) % ESTIMATOR_BATCH_SIZE :]
        self._advance_batches(pending)
        complete = list(takewhile(_is_complete, (record for _, record in self._buffer)))
        del self._buffer[: len(complete)]
        return complete

    def peek_buffered_records(self, later_frames: list[LocalizedFrame]) -> list[FrameDetections]:
        """Complete and return the records of the buffered frames and `later_frames`, keeping the buffer."""
        frames = self._buffer + later_frames
        self._advance_batches(self._list_pending(frames))
        self._advance_batches([])
        return [record for _, record in frames]

    def finish(self) -> list[FrameDetections]:
        """Complete and return all buffered records."""
        records, self._buffer = self.peek_buffered_records([]), []
        return records

    def _list_pending(self, frames: list[LocalizedFrame]) -> list[tuple[Frame, Detection]]:
        started = {detection for detections, _, _ in self._running for detection in detections}
        pairs = ((frame, detection) for frame, record in frames for detection in record.detections)
        return [
            pair for pair in pairs if self._passes and not pair[1].is_estimated and pair[1] not in started
        ]

    def _advance_batches(self, pending: list[tuple[Frame, Detection]]) -> None:
        """Start the networks on `pending`, and then read the batches that were running."""
        started: list[_RunningBatch] = []
        for batch in batched(pending, ESTIMATOR_BATCH_SIZE, strict=False):
            regions, detections = [(frame, d.box) for frame, d in batch], [d for _, d in batch]
            started += [(detections, estimate(regions), fields) for estimate, fields in self._passes]
        finished, self._running = self._running, started
        for detections, estimates, fields in finished:
            for detection, estimate in zip(detections, estimates, strict=True):
                detection.is_estimated = True
                for name in fields:
                    setattr(detection, name, getattr(estimate, name))


def _is_complete(record: FrameDetections) -> bool:
    return all(detection.is_estimated for detection in record.detections)
