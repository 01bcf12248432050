"""Splitting of a tracklet into tracks wherever its identity may have switched."""

import math
import statistics
from collections import deque
from copy import copy
from itertools import islice
from typing import Self

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.tracking import continuity
from gaitcli.perception.tracking.association import TrackedDetection

MAX_DISPLACEMENT, MAX_HEIGHT_CHANGE = 0.5, 0.4  # fractions of the height, between consecutive detections
MAX_COLOUR_CHANGE = 40  # intensity levels across a split; walking into sunlight can also exceed it
CONTEXT_FRAMES = 10  # on each side of a candidate split; enough to average out the motion of the limbs
MAX_BUFFERED_FRAMES = 100  # while waiting for context without overlap
SHOT_CONTEXT_FRAMES = 6
# A shot boundary changes these abruptly and persistently: log height, the box's top in heights, the colours
# in intensity levels, and the background in intensity levels beyond its usual change. KTH and PETS09 seldom
# reach these values.
SHOT_BOUNDARY_SCALES = (0.17, 0.16, 24, 2.5)

SplitDecision = tuple[TrackedDetection, bool]  # a detection, and whether it starts a new track


class TrackletSplitter:
    """Decides for each detection of one tracklet, after a short look-ahead, whether it starts a new track."""

    def __init__(self) -> None:
        self._buffer: deque[TrackedDetection] = deque()
        self._context: deque[TrackedDetection] = deque(
            maxlen=CONTEXT_FRAMES
        )  # of this track, without overlap
        self._overlap_colours: deque[np.ndarray] = deque(maxlen=MAX_BUFFERED_FRAMES)  # since `_context[-1]`
        self._previous: TrackedDetection | None = None
        self._scene_change_time = -np.inf

    def push(self, tracked: TrackedDetection) -> list[SplitDecision]:
        """Buffer `tracked`, and return the decisions for the detections that now have enough look-ahead."""
        self._buffer.append(tracked)
        decisions = []
        while len(self._buffer) > MAX_BUFFERED_FRAMES or len(self._get_look_ahead()) == CONTEXT_FRAMES:
            decisions.append(self._decide_next_split())
        return decisions

    def finish(self) -> list[SplitDecision]:
        """Return the decisions for all buffered detections."""
        return [self._decide_next_split() for _ in range(len(self._buffer))]

    def fork(self) -> Self:
        """Return a splitter that shares the buffered detections but advances independently."""
        fork = copy(self)
        fork._buffer, fork._context = self._buffer.copy(), self._context.copy()
        fork._overlap_colours = self._overlap_colours.copy()
        return fork

    def _get_look_ahead(self) -> list[TrackedDetection]:
        return list(
            islice((tracked for tracked in self._buffer if not tracked.overlap_colours), CONTEXT_FRAMES)
        )

    def _decide_next_split(self) -> SplitDecision:
        after, tracked = self._get_look_ahead(), self._buffer.popleft()
        is_split = self._previous is not None and _is_discontinuous(self._previous, tracked)
        if not is_split and not tracked.overlap_colours and self._context:
            before, overlaps = list(self._context), list(self._overlap_colours)
            is_split = _has_appearance_change(before, after, overlaps)
            is_split = is_split or (not overlaps and _is_shot_boundary(before, after))
        if is_split:
            self._context.clear()  # after a change of the scene too, since the colours no longer compare
            is_split = not self._is_scene_change(tracked)
        if tracked.overlap_colours:
            self._overlap_colours.extend(tracked.overlap_colours)
        else:
            self._overlap_colours.clear()
            self._context.append(tracked)
        self._previous = tracked
        return tracked, is_split

    def _is_scene_change(self, tracked: TrackedDetection) -> bool:
        if self._previous is None or self._overlap_colours or tracked.overlap_colours:
            return False
        is_recurring = tracked.time - self._scene_change_time < continuity.RECURRENCE_SECONDS
        if is_explained := continuity.is_explained_by_scene(self._previous, tracked, is_recurring):
            self._scene_change_time = tracked.time
        return is_explained


def _is_discontinuous(before: TrackedDetection, after: TrackedDetection) -> bool:
    shorter, taller = sorted([boxes.get_height(before.box), boxes.get_height(after.box)])
    displacement = math.dist(boxes.get_centre(after.box).tolist(), boxes.get_centre(before.box).tolist())
    return displacement > MAX_DISPLACEMENT * taller or shorter < (1 - MAX_HEIGHT_CHANGE) * taller


def _has_appearance_change(
    before: list[TrackedDetection], after: list[TrackedDetection], overlap_colours: list[np.ndarray]
) -> bool:
    immediate_change = np.abs(after[0].detection.colours - before[-1].detection.colours).mean()
    if not overlap_colours and immediate_change < MAX_COLOUR_CHANGE / 2:
        return False
    old, new = (np.mean([tracked.detection.colours for tracked in side], axis=0) for side in (before, after))
    change = np.abs(new - old).mean()
    # After an overlap, the track continues only if its colours are much closer to its own than the other's.
    is_ambiguous = any(2 * change + 5 > np.abs(new - other).mean() for other in overlap_colours)
    return bool(change > MAX_COLOUR_CHANGE or is_ambiguous)


def _is_shot_boundary(before: list[TrackedDetection], after: list[TrackedDetection]) -> bool:
    """Return whether an edit or a motion-triggered recorder joined two shots between `before` and `after`."""
    side = min(len(before), len(after), SHOT_CONTEXT_FRAMES)
    if side < 3:
        return False
    pair, height = [before[-1], after[0]], boxes.get_height(before[-1].box)
    background_change = statistics.median(np.abs(np.subtract(*_stack_backgrounds(pair))).tolist())
    if _score_shot_change(np.abs(np.subtract(*_extract_features(pair, height))), background_change) < 0.7:
        return False
    window = before[-side:] + after[:side]
    features = _extract_features(window, height)
    changes = np.diff(features, axis=0)
    drift = np.median(changes, axis=0)
    persistent_change = np.median(features[side:], axis=0) - np.median(features[:side], axis=0) - side * drift
    body_change = np.minimum(np.abs(changes[side - 1] - drift), np.abs(persistent_change))
    if any(_touches_frame_edge(tracked) for tracked in window):  # a box grows abruptly as a person enters
        body_change[:] = 0
    backgrounds = _stack_backgrounds(window)
    usual_change = np.delete(np.median(np.abs(np.diff(backgrounds, axis=0)), axis=1), side - 1).max()
    return _score_shot_change(body_change, max(background_change - 2 * usual_change, 0)) > 1


def _score_shot_change(body_change: np.ndarray, background_change: float) -> float:
    log_height, top, *colours = body_change.tolist()
    changes = log_height, top, statistics.fmean(colours), background_change
    return math.hypot(*(change / scale for change, scale in zip(changes, SHOT_BOUNDARY_SCALES, strict=True)))


def _extract_features(window: list[TrackedDetection], height: float) -> np.ndarray:
    """Return [len(window), 8]: log height, the box's top in units of `height`, and the six colours."""
    detections = (tracked.detection for tracked in window)
    return np.array(
        [[np.log(boxes.get_height(d.box)), d.box[1] / height, *d.colours.tolist()] for d in detections]
    )


def _touches_frame_edge(tracked: TrackedDetection) -> bool:
    return bool(min(*tracked.box[:2], *(tracked.record.size - tracked.box[2:])) < 3)


def _stack_backgrounds(window: list[TrackedDetection]) -> np.ndarray:
    return np.array([tracked.record.background for tracked in window])
