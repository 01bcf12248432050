"""Detection of occlusion between people.

When one person passes behind another, the networks report a single detection, often with parts of both.
Each tracklet is therefore extrapolated briefly, forwards from where it disappears and backwards from where
it appears, and the extrapolated boxes count as occluders.
"""

from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.tracking.association import MAX_GAP_SECONDS, TrackedDetection

# Fractions of a box that another may cover. A person behind counts too, because their mask can merge.
MAX_FRONT_COVERAGE, MAX_REAR_COVERAGE = 0.15, 0.45
# Boxes with a higher IoU and a smaller difference in log height can switch identities.
OVERLAP_IOU, OVERLAP_LOG_HEIGHT = 0.2, 0.25
EXTRAPOLATION_SECONDS = 0.7
HISTORY_FRAMES = 8  # used to estimate a person's velocity and colours
BUFFER_SECONDS = EXTRAPOLATION_SECONDS + 0.8  # after this, backward extrapolation cannot reach a frame

HistoryEntry = tuple[TrackedDetection, frozenset[int | None]]  # with the IDs of all tracklets in its frame


@dataclass(frozen=True)
class ExtrapolatedTracklet:
    """A constant-velocity model of a person before or after a contiguous segment of their tracklet."""

    tracklet_id: int | None
    time: float
    box: np.ndarray
    velocity: np.ndarray  # pixels per second
    colours: np.ndarray
    concurrent_ids: frozenset[
        int | None
    ]  # only tracklets visible at the same time are certainly other people

    @classmethod
    def from_history(cls, history: Sequence[HistoryEntry]) -> ExtrapolatedTracklet:
        """Extrapolate beyond the last entry of `history`, which may be in forward or reverse time order."""
        first, last = history[0][0], history[-1][0]
        velocity = (boxes.get_centre(last.box) - boxes.get_centre(first.box)) / (last.time - first.time)
        colours = np.median([tracked.detection.colours for tracked, _ in history], axis=0)
        concurrent_ids = frozenset().union(*(ids for _, ids in history)) - {last.tracklet_id, None}
        return cls(last.tracklet_id, last.time, last.box, velocity, colours, concurrent_ids)

    def applies_to(self, frame: list[TrackedDetection]) -> bool:
        """Return whether `frame` is within the extrapolation range and lacks this tracklet."""
        is_in_range = abs(frame[0].time - self.time) <= EXTRAPOLATION_SECONDS
        return is_in_range and all(tracked.tracklet_id != self.tracklet_id for tracked in frame)


class OcclusionDetector:
    """Buffers detections for `BUFFER_SECONDS`, and then sets their `is_occluded` and `overlap_colours`."""

    def __init__(self) -> None:
        self._buffer: deque[tuple[list[TrackedDetection], list[ExtrapolatedTracklet]]] = deque()
        # The last `HISTORY_FRAMES` of each tracklet's current contiguous segment.
        self._segments: dict[int, list[HistoryEntry]] = {}
        self._lost_tracklets: list[ExtrapolatedTracklet] = []
        # Each tracklet's last time, and its recent colours from frames without overlap.
        self._appearances: dict[int | None, tuple[float, list[np.ndarray]]] = {}

    def add_frame(self, frame: list[TrackedDetection]) -> None:
        """Buffer `frame`, the detections of one frame. There must be at least one."""
        visible_ids = frozenset(tracked.tracklet_id for tracked in frame)
        for tracklet_id in [key for key in self._segments if key not in visible_ids]:
            self._end_segment(tracklet_id)
        self._lost_tracklets = [lost for lost in self._lost_tracklets if lost.applies_to(frame)]
        self._buffer.append((frame, list(self._lost_tracklets)))
        for tracked in frame:
            if tracked.tracklet_id is not None:
                history = [*self._segments.get(tracked.tracklet_id, []), (tracked, visible_ids)]
                self._segments[tracked.tracklet_id] = history[-HISTORY_FRAMES:]
                if len(history) == HISTORY_FRAMES:  # true once per segment; afterwards it is one longer
                    self._extrapolate_backwards(history)

    def release_detections(self, now: float) -> list[TrackedDetection]:
        """Return the confirmed detections that are over `BUFFER_SECONDS` older than `now`, in time order."""
        for tracklet_id, history in list(self._segments.items()):
            if now - history[-1][0].time > MAX_GAP_SECONDS:
                self._end_segment(tracklet_id)
        released = []
        while self._buffer and now - self._buffer[0][0][0].time > BUFFER_SECONDS:
            released += self._finalize_frame(*self._buffer.popleft())
        return released

    def fork(self) -> Self:
        """Return a detector that shares the buffered detections but advances independently."""
        fork = copy(self)
        fork._buffer = deque((frame, list(extrapolated)) for frame, extrapolated in self._buffer)
        fork._segments, fork._appearances = dict(self._segments), dict(self._appearances)
        fork._lost_tracklets = list(self._lost_tracklets)
        return fork

    def _end_segment(self, tracklet_id: int) -> None:
        history = self._segments.pop(tracklet_id)
        if len(history) >= 3:
            if len(history) < HISTORY_FRAMES:  # `add_frame` has handled a longer segment
                self._extrapolate_backwards(history)
            self._lost_tracklets.append(ExtrapolatedTracklet.from_history(history))

    def _extrapolate_backwards(self, history: list[HistoryEntry]) -> None:
        tracklet = ExtrapolatedTracklet.from_history(history[::-1])
        for frame, extrapolated in reversed(self._buffer):
            if frame[0].time < tracklet.time:
                if not tracklet.applies_to(frame):
                    return
                extrapolated.append(tracklet)

    def _finalize_frame(
        self, frame: list[TrackedDetection], extrapolated: list[ExtrapolatedTracklet]
    ) -> list[TrackedDetection]:
        now, finalized = frame[0].time, []
        self._appearances = {
            key: entry for key, entry in self._appearances.items() if now - entry[0] <= MAX_GAP_SECONDS
        }
        colours = {tracked: self._appearances.get(tracked.tracklet_id, (now, []))[1] for tracked in frame}
        people = [(other.box, colours[other] or [other.detection.colours]) for other in frame]
        people += [(o.box + np.tile(o.velocity * (now - o.time), 2), [o.colours]) for o in extrapolated]
        all_boxes = np.array([box for box, _ in people])
        intersections = boxes.compute_intersection_area(all_boxes[: len(frame), None], all_boxes)
        for tracked, areas in zip(frame, intersections.tolist(), strict=True):
            if tracked.tracklet_id is None:
                continue
            is_other = [other is not tracked for other in frame]
            is_other += [tracked.tracklet_id in other.concurrent_ids for other in extrapolated]
            others = [person for person, area in compress(zip(people, areas, strict=True), is_other) if area]
            finalized.append(_classify_occlusion(tracked, others) if others else tracked)
            new_colours = [] if finalized[-1].overlap_colours else [tracked.detection.colours]
            self._appearances[tracked.tracklet_id] = now, (colours[tracked] + new_colours)[-HISTORY_FRAMES:]
        return finalized


def compare_boxes(box: np.ndarray, other_boxes: np.ndarray) -> tuple[bool, np.ndarray]:
    """Return whether `other_boxes` cover `box`, and the indices of those that could swap with it."""
    height = boxes.get_height(box)
    is_behind = other_boxes[:, 3] < box[3] - 0.05 * height  # higher feet are farther from the camera
    max_coverage = np.where(is_behind, MAX_REAR_COVERAGE, MAX_FRONT_COVERAGE)
    is_covered = bool((boxes.compute_coverage(box, other_boxes) > max_coverage).any())
    has_similar_height = (
        np.abs(np.log(boxes.get_size(other_boxes)[:, 1] / height + 1e-6)) < OVERLAP_LOG_HEIGHT
    )
    return is_covered, np.flatnonzero(
        has_similar_height & (boxes.compute_iou(box, other_boxes) > OVERLAP_IOU)
    )


def _classify_occlusion(
    tracked: TrackedDetection, others: list[tuple[np.ndarray, list[np.ndarray]]]
) -> TrackedDetection:
    """Return `tracked` with its occlusion fields set. `others` has each other person's box and colours."""
    is_covered, overlapping = compare_boxes(tracked.box, np.array([box for box, _ in others]))
    overlap_colours = [np.mean(others[index][1], axis=0) for index in overlapping]
    # During an overlap the detection could be of either person, so it counts as occluded.
    return replace(tracked, is_occluded=bool(overlap_colours) or is_covered, overlap_colours=overlap_colours)
