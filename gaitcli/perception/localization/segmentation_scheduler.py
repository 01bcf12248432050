"""Segmentation on demand: runs BlazePose on the buffered frames that each `CycleSelector` selects."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from gaitcli.perception.detection import FrameDetections, LocalizedFrame
from gaitcli.perception.localization.base import create_detection
from gaitcli.perception.localization.cycle_selection import CycleSelector, Observation
from gaitcli.perception.localization.motion_gating import MOTION_CHECK_SECONDS
from gaitcli.perception.localization.roi_tracker import PendingPose, SubmitFunction, matches_window
from gaitcli.perception.results import Track
from gaitcli.perception.tracking.association import MAX_GAP_SECONDS

OVERLOAD_INTERVAL_SECONDS = 0.3  # under load, between the cycles that are segmented


class SegmentationScheduler:
    """Completes the skipped detections of a `RoiTracker` that runs on demand, in place.

    Args:
        submit_window: Starts BlazePose asynchronously on an image and a window.
    """

    def __init__(self, submit_window: SubmitFunction) -> None:
        self._submit_window = submit_window
        self._selectors: dict[int, CycleSelector] = {}  # the open runs, by `Detection.roi_id`
        self._ended: list[CycleSelector] = []
        self._read_until: dict[int, float] = {}  # the time of each person's last estimate
        self._pending: list[tuple[Observation, PendingPose]] = []
        self._is_overloaded = False
        self._step_time = self._service_time = -math.inf

    def set_demand(self, undecided_tracks: Sequence[Track], is_overloaded: bool) -> None:
        """Keep segmenting the people of the snapshots `undecided_tracks`.

        While `is_overloaded`, people are served one at a time, for a whole cycle, in order of need.
        """
        self._is_overloaded = is_overloaded
        points = [point for track in undecided_tracks for point in track.path[-3:]]
        for selector in self._selectors.values():
            selector.is_undecided = any(selector.contains_box(time, box) for time, *box in points)

    def update(
        self,
        frames: list[LocalizedFrame],
        finalized_count: int,
        inspect_records: Callable[[list[FrameDetections]], None],
    ) -> None:
        """Start segmenting what is now required, and complete the first `finalized_count` of `frames`.

        Args:
            frames: The frames that the localizer has just finalized, followed by those that it buffers.
            finalized_count: The number of finalized frames. If it is all of them, every run ends.
            inspect_records: Sets the image faults of the records of `frames`.
        """
        if not frames:
            return

        def complete_detections() -> None:
            self.collect_results()
            inspect_records([record for _, record in frames])

        now = frames[-1][0].time if finalized_count < len(frames) else math.inf
        if not 0 <= now - self._step_time < MOTION_CHECK_SECONDS:
            self._step_time = now
            complete_detections()
            self._read_frames(frames, now, complete_detections)
            self._serve_runs(now, complete_detections)
        if finalized_count:
            until = frames[finalized_count - 1][0].time
            if any(observation.time <= until for observation, _ in self._pending):
                self.collect_results()
            for selector in [*self._selectors.values(), *self._ended]:
                selector.discard_observations(until)

    def collect_results(self) -> None:
        """Wait for the running inferences, and store their results in the detections."""
        pending, self._pending = self._pending, []
        for observation, wait_for_pose in pending:
            detection, pose = observation.detection, wait_for_pose()
            detection.skip_reason, detection.is_inspected = None, False
            if pose and matches_window(pose, observation.window):
                detection.box, detection.mask, detection.keypoints = pose.mask.box, pose.mask, pose.keypoints
                detection.colours = create_detection(observation.frame, pose.mask.box, 1, pose.mask).colours

    def _read_frames(self, frames: list[LocalizedFrame], now: float, complete: Callable[[], None]) -> None:
        """Pass each person's new observations to their selector, in time order, and end the lost runs."""
        unread: dict[int, list[Observation]] = defaultdict(list)
        for frame, record in frames:
            for detection in record.detections:
                roi_id, window = detection.roi_id, detection.window
                if roi_id is None or window is None or frame.time <= self._read_until.get(roi_id, -math.inf):
                    continue
                unread[roi_id].append(Observation(frame, record, detection, window))
                if detection.mask:
                    self._read_until[roi_id] = frame.time
                    selector = self._selectors.setdefault(roi_id, CycleSelector())
                    selector.add_observations(unread.pop(roi_id))
                    if selector.has_ended:
                        self._ended.append(self._selectors.pop(roi_id))
                    elif not self._is_overloaded:
                        self._check_cycle(selector, complete)
                        self._segment_required(selector)
        for roi_id in [key for key in self._selectors if now - self._read_until[key] > MAX_GAP_SECONDS]:
            self._ended.append(selector := self._selectors.pop(roi_id))
            if extrapolated := unread.get(roi_id):
                selector.add_observations(extrapolated)
            selector.has_ended = True
        oldest_time = frames[0][0].time if now < math.inf else math.inf
        self._read_until = {
            key: time
            for key, time in self._read_until.items()
            if time >= oldest_time or key in self._selectors
        }

    def _serve_runs(self, now: float, complete: Callable[[], None]) -> None:
        if not self._is_overloaded or now == math.inf:
            for selector in self._ended:
                self._segment_required(selector)
        elif not 0 <= now - self._service_time < OVERLOAD_INTERVAL_SECONDS:
            for selector in self._selectors.values():
                self._check_cycle(selector, complete)
            waiting = [item for item in [*self._selectors.values(), *self._ended] if item.list_required()]
            if waiting:
                self._segment_required(min(waiting, key=lambda selector: selector.priority))
                self._service_time = now
        self._ended = [selector for selector in self._ended if selector.list_required()]

    def _check_cycle(self, selector: CycleSelector, complete: Callable[[], None]) -> None:
        if selector.is_check_due:
            complete()
            selector.check_cycle()

    def _segment_required(self, selector: CycleSelector) -> None:
        for observation in selector.select_observations():
            detection = observation.detection
            if detection.mask:
                detection.skip_reason = None
            else:
                self._pending.append(
                    (observation, self._submit_window(observation.frame, observation.window))
                )
