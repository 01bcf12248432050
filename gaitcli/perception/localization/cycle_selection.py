"""Decides which gait cycles of a person are segmented, from five estimated detections per second.

A *run* is a span in which the estimated detections show the whole person, large enough and not overlapped.
A run that is too short for a walk is never segmented. Of a longer one, these cycles are: the first, the last,
the one before a stop, one after each `VERIFICATION_GAP_SECONDS`, and one on each side of a change of
appearance. The identity-switch check therefore sees the walking before and after every occlusion.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes import periodicity
from gaitcli.perception.silhouettes.quality import create_sample, find_visibility_fault, has_hidden_legs
from gaitcli.perception.silhouettes.walk_builder import WalkBuilder
from gaitcli.perception.tracking.occlusion import compare_boxes
from gaitcli.video.frame import Frame
from gaitcli.walk import FPS, MIN_LATERAL_STRIDE, Walk

CYCLE_SECONDS = 1.3  # a little more than an embedding window, since frames at its ends may be dropped
MIN_CYCLE_FRAMES = 28  # of walking; the next estimate adds five, which still fit one embedding window
MIN_RUN_SECONDS = 0.75  # between the first and the last clear estimate; the shortest walk contains five
MAX_GAP_SECONDS = 0.3  # a shorter gap between two segmented spans is segmented too
VERIFICATION_GAP_SECONDS = 4.8  # a live snapshot must still contain the previous cycle
RECHECK_SECONDS = 0.55  # after segmented frames gave no cycle
MAX_CHECKED_SECONDS = 4.0  # enough to recognize slow motion
MAX_STATIONARY_SECONDS = 2.5  # segmented in vain while the box does not move; a treadmill needs two cycles
# Changes over two estimates after which the walker is verified: the colours and the background in intensity
# levels, and the log height. They are below those at which `TrackletSplitter` starts a new track.
MAX_APPEARANCE_CHANGE = np.array([20, 1.75, 0.15])


@dataclass(frozen=True, slots=True)
class Observation:
    """A detection with its frame and BlazePose's input window."""

    frame: Frame
    record: FrameDetections
    detection: Detection
    window: np.ndarray

    @property
    def time(self) -> float:
        return self.frame.time


class CycleSelector:
    """Selects the observations of one run to segment.

    Attributes:
        is_undecided: Whether a live stream needs more walking to decide this person.
        has_ended: Whether the run is complete.
    """

    def __init__(self) -> None:
        self.is_undecided = self.has_ended = False
        self._observations: deque[Observation] = deque()  # those whose frames are still buffered
        self._estimates: deque[tuple[FrameDetections, Detection]] = deque(maxlen=8)  # the last clear ones
        self._start_time, self._end_time = math.inf, -math.inf  # of the first and the last clear estimate
        self._has_unclear_estimate = False  # since `_end_time`
        # The selected detections since the current cycle was requested, or None if none is requested.
        self._cycle: list[tuple[FrameDetections, Detection]] | None = []
        self._selected_until = self._checked_until = -math.inf
        self._cycle_start_time = -math.inf  # earlier frames may show another person
        self._selected_count = 0
        self._is_walking = True  # false from when the person stops, or gives no cycle while stationary
        self._is_stationary = True  # whether the box kept its position and size over the last second
        self._stop_time = -math.inf  # when a stop was noticed, which is up to a second after the last step

    @property
    def priority(self) -> tuple[bool, int]:
        """The sort key under load. A person without a cycle comes first, and a decided one last."""
        return bool(self._selected_count) and not self.is_undecided, self._selected_count

    def contains_box(self, time: float, box: list[float]) -> bool:
        """Return whether this is the person at `box`, in the source's pixels, at `time`."""
        for observation in self._observations:
            if abs(observation.time - time) < 0.002:  # track times are in milliseconds
                scale = observation.frame.source_size[1] / observation.frame.size[1]
                return bool(boxes.compute_iou(observation.detection.box * scale, np.array(box)) > 0.7)
        return False

    def add_observations(self, observations: list[Observation]) -> None:
        """Append interpolated `observations` and the estimated one that follows them, if there is one."""
        last = observations[-1]
        fault = _find_fault(last) if last.detection.mask else None
        reason = fault or self._get_skip_reason(last.detection)
        for observation in observations:
            observation.detection.skip_reason = reason
        if fault and self._has_unclear_estimate:  # a single one may be a gap that a walk bridges
            self.has_ended = True
            return
        self._observations += observations
        self._has_unclear_estimate |= bool(fault)
        if fault is DropReason.NOT_WALKING and self._is_walking:
            self._stop_time = self._end_time
        if last.detection.mask and not fault:
            self._add_clear_estimate(last)
        elif not self._estimates:
            self.has_ended = True

    def discard_observations(self, until: float) -> None:
        """Release the frames up to the time `until`, which can no longer be segmented."""
        while self._observations and self._observations[0].time <= until:
            self._observations.popleft()

    @property
    def is_check_due(self) -> bool:
        """Whether enough new frames have been selected for `check_cycle`."""
        if not self._cycle or self._selected_until - self._checked_until < RECHECK_SECONDS:
            return False
        return round((self._selected_until - self._cycle[0][0].time) * FPS) + 1 >= MIN_CYCLE_FRAMES

    def check_cycle(self) -> None:
        """Stop selecting if the selected detections, which must be segmented by now, contain a gait cycle."""
        cycle, builder = self._cycle or [], WalkBuilder()
        cycle[:] = [pair for pair in cycle if self._selected_until - pair[0].time < MAX_CHECKED_SECONDS]
        for record, detection in cycle:
            builder.add_sample(create_sample(record, detection, False))
        walks, seconds = builder.finish().walks, self._selected_until - cycle[0][0].time
        if any(map(_is_whole_cycle, walks)):
            self._cycle, self._is_walking = None, True
        elif seconds > MAX_STATIONARY_SECONDS and self._is_stationary:
            self._cycle, self._is_walking = None, False
        elif not walks or seconds > CYCLE_SECONDS:
            self._checked_until = self._selected_until

    def list_required(self) -> list[Observation]:
        """Return the observations to segment now: the latest cycle, as far as it is not segmented yet."""
        is_required = self._cycle is not None or self.is_undecided or (self.has_ended and self._is_walking)
        has_stopped = self._stop_time > self._selected_until
        if not (is_required or has_stopped) or self._end_time - self._start_time < MIN_RUN_SECONDS:
            return []
        observations = [item for item in self._observations if item.time > self._selected_until]
        if self._has_unclear_estimate:
            observations = list(takewhile(self._precedes_unclear_estimate, observations))
        start = observations[-1].time - CYCLE_SECONDS if observations else -math.inf
        if has_stopped or start < self._selected_until + MAX_GAP_SECONDS:
            return observations
        return [item for item in observations if item.time > start]

    def select_observations(self) -> list[Observation]:
        """Return `list_required`, and record that they are being segmented."""
        if observations := self.list_required():
            self._selected_until = observations[-1].time
            self._selected_count += len(observations)
            if self._cycle is not None:
                self._cycle += [
                    (item.record, item.detection)
                    for item in observations
                    if item.time >= self._cycle_start_time
                ]
        return observations

    def _precedes_unclear_estimate(self, observation: Observation) -> bool:
        return observation.time <= self._end_time or observation.detection.mask is None

    def _add_clear_estimate(self, observation: Observation) -> None:
        self._estimates.append((observation.record, observation.detection))
        self._start_time, self._end_time = min(self._start_time, observation.time), observation.time
        self._has_unclear_estimate = False
        was_stationary, self._is_stationary = self._is_stationary, self._has_stationary_box()
        if self._is_walking and self._has_appearance_change():
            self._cycle, self._cycle_start_time = [], observation.time
        elif self._cycle is None:
            is_due = observation.time - self._selected_until > VERIFICATION_GAP_SECONDS + CYCLE_SECONDS
            if self._is_stationary and not was_stationary:
                self._stop_time, self._is_walking = observation.time, False
            elif is_due or not (self._is_walking or self._is_stationary):
                self._cycle, self._is_walking = [], True

    def _has_appearance_change(self) -> bool:
        old_record, old = self._estimates[max(len(self._estimates) - 3, 0)]
        new_record, new = self._estimates[-1]
        changes = (
            np.abs(new.colours - old.colours).mean(),
            np.median(np.abs(np.asarray(new_record.background) - np.asarray(old_record.background))),
            abs(math.log(boxes.get_height(new.box) / boxes.get_height(old.box))),
        )
        return bool((changes > MAX_APPEARANCE_CHANGE).any())

    def _has_stationary_box(self) -> bool:
        trajectory = [[record.time, *detection.box] for record, detection in self._estimates]
        times = self._end_time - np.arange(MIN_CYCLE_FRAMES)[::-1] / FPS
        return bool(periodicity.find_stationary_frames(boxes.interpolate_boxes(trajectory, times))[0])

    def _get_skip_reason(self, detection: Detection) -> DropReason:
        """Return the reason to report if `detection`, which is in clear view, is not segmented."""
        if self._selected_count:
            return DropReason.NOT_NEEDED if self._is_walking else DropReason.NOT_WALKING
        if has_hidden_legs(detection):
            return DropReason.LEGS_HIDDEN
        return detection.image_fault or DropReason.TOO_SHORT


def _find_fault(observation: Observation) -> DropReason | None:
    """Return why the frames around the estimated `observation` would be dropped if they were segmented."""
    detection, record = observation.detection, observation.record
    if others := [other.box for other in record.detections if other is not detection]:
        is_covered, overlapping = compare_boxes(detection.box, np.array(others))
        if is_covered or len(overlapping):
            return DropReason.OCCLUDED
    is_static = detection.skip_reason is DropReason.NOT_WALKING
    return find_visibility_fault(record, detection) or (DropReason.NOT_WALKING if is_static else None)


def _is_whole_cycle(walk: Walk) -> bool:
    """Return whether `walk` has a normal pace. A part of one step in slow motion passes as a walk too."""
    if len(walk) < MIN_CYCLE_FRAMES:
        return False
    period, peak_lag, _ = periodicity.estimate_periodicity(walk.silhouettes)
    if walk.stride_width >= MIN_LATERAL_STRIDE:  # from the side, the pose repeats with every step
        return period is not None and period < min(0.6 * len(walk), periodicity.MAX_STEP_FRAMES)
    return peak_lag <= min(len(walk), periodicity.MAX_STRIDE_FRAMES) / 2
