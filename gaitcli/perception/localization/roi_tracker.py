"""The localizer of the light profile: the detector runs on key frames, and BlazePose tracks between them.

Each person has a region of interest (ROI), the window that BlazePose reads. A newly detected person is also
tracked backwards through the buffered frames, so waiting for a key frame loses none of their walk.

On demand, BlazePose runs only five times a second, and the boxes in between are interpolated. Every detection
then has a `skip_reason`, until `SegmentationScheduler` selects it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.backends.blazepose import PoseResult, measure_window_error
from gaitcli.perception.backends.crops import ImageRegion
from gaitcli.perception.detection import Detection, FrameDetections, LocalizedFrame
from gaitcli.perception.localization import motion_gating
from gaitcli.perception.localization.base import DetectFunction, check_person_count, create_detection
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes.quality import MIN_BODY_HEIGHT
from gaitcli.perception.tracking.association import MAX_GAP_SECONDS, load_trackers
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame

LOOK_BACK_SECONDS = 2.4
LOST_TIMEOUT_SECONDS = 0.15
PREFETCH_SECONDS = 0.07  # inference on a next frame this close starts before the current result arrives
SMALL_PERSON_INTERVAL_SECONDS = 0.1  # between inferences on a person who is too small for a walk
OCCLUDED_TIMEOUT_SECONDS = 1.8  # how long a partly occluded person is propagated while awaiting a key frame
# After a miss, untracked motion is measured over steps of this many frames, and must fill this many steps.
RECOVERY_STEP_FRAMES, MIN_RECOVERY_STEPS = 5, 3
CROWD_SIZE = 3

MAX_WINDOW_ERROR = (0.3, 0.35)  # shift and scale change between frames, relative to the window
DUPLICATE_KEYPOINT_DISTANCE = 0.06  # mean distance between two poses of one person, relative to the height
DUPLICATE_IOU = 0.45
MIN_COVERAGE = 0.3  # the fraction of a box inside another from which it is partly behind that one
ZONE_MARGIN = 0.1  # body heights by which a tracked person may leave the zones, since the feet rise and fall

EstimateFunction = Callable[[Sequence[ImageRegion]], list[PoseResult | None]]
PendingPose = Callable[[], PoseResult | None]  # blocks until the inference finishes
SubmitFunction = Callable[[Frame, np.ndarray], PendingPose]


@dataclass
class RoiState:
    """One tracked person."""

    window: np.ndarray
    last_time: float
    last_motion_frame: Frame
    detection: Detection
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))  # pixels per second
    has_velocity: bool = False
    prefetched: tuple[np.ndarray, PendingPose] | None = None  # the next frame's window and inference
    # The detections since `last_time` that were extrapolated instead of estimated, with their frames.
    extrapolated: tuple[tuple[FrameDetections, Detection], ...] = ()

    def predict_window(self, frame: Frame) -> np.ndarray:
        """Return the window extrapolated at constant velocity to the time of `frame`."""
        return self.window + np.tile(self.velocity * (frame.time - self.last_time), 2)


@dataclass
class OccludedDetection:
    """A person behind another, whom the detector finds but BlazePose does not."""

    detection: Detection
    detection_time: float
    offset: np.ndarray  # of the box from the occluder's centre


class RoiTracker:
    """A `PersonLocalizer` that also produces masks and keypoints.

    It runs one frame behind its input, so that the inferences for a single person occupy two cores.

    Args:
        detect_people: Runs the detector.
        estimate_in_boxes: Runs BlazePose on a detector's boxes.
        submit_window: Starts BlazePose asynchronously on an image and a window.
        on_demand: Whether to estimate only the frames on which motion is checked.
    """

    def __init__(
        self,
        detect_people: DetectFunction,
        estimate_in_boxes: EstimateFunction,
        submit_window: SubmitFunction,
        on_demand: bool = False,
    ) -> None:
        self._detect_people, self._estimate_in_boxes = detect_people, estimate_in_boxes
        self._submit_window, self._on_demand = submit_window, on_demand
        self._roi_ids = count()
        self._next_input: tuple[Frame, np.ndarray | None] | None = None
        self._provided_boxes: np.ndarray | None = None
        self.zones = Zones()
        self._reset_state()

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[LocalizedFrame]:
        current_input, self._next_input = self._next_input, (frame, provided_boxes)
        return self._process_frame(*current_input, next_frame=frame) if current_input else []

    def peek_buffered_frames(self) -> list[LocalizedFrame]:
        return list(self._buffer)

    def finish(self) -> list[LocalizedFrame]:
        finalized = self._process_frame(*self._next_input, next_frame=None) if self._next_input else []
        self._next_input = None
        if self._provided_boxes is None and self._scheduler.has_pending_detection():
            self._process_key_frame()
        finalized += self._buffer
        self._reset_state()
        return finalized

    def _reset_state(self) -> None:
        self._buffer: deque[LocalizedFrame] = deque()
        self._people: list[RoiState] = []
        self._occluded: list[OccludedDetection] = []
        self._scheduler = motion_gating.KeyFrameScheduler()
        self._miss_times: list[float] = []  # of the last two key frames, while they keep finding nobody
        self._skipped_records: set[FrameDetections] = set()  # the buffered frames that are not estimated
        self._last_estimate_time = self._last_person_time = -np.inf

    def _process_frame(
        self, frame: Frame, provided_boxes: np.ndarray | None, next_frame: Frame | None
    ) -> list[LocalizedFrame]:
        record = FrameDetections.from_frame(frame)
        self._buffer.append(current := (frame, record))
        # The interval is that of `KeyFrameScheduler.check_frame`, so that every key frame is estimated.
        if (
            self._on_demand
            and next_frame
            and frame.time - self._last_estimate_time < motion_gating.MOTION_CHECK_SECONDS
        ):
            self._skipped_records.add(record)
        else:
            self._last_estimate_time = frame.time
        self._people = self._track_people(self._people, current, next_frame)
        self._provided_boxes = provided_boxes
        if provided_boxes is not None:  # they select whom to track, and need no key-frame schedule
            self._retain_people_in(provided_boxes[:, :4], record)
            is_missing = len(self._people) < len(self._select_in_zones(provided_boxes, frame))
            if is_missing and record not in self._skipped_records:
                self._detect_new_people()
        elif self._scheduler.check_frame(current, bool(self._occluded), self.zones):
            # In a crowd every key frame finds somebody, and backward tracking makes up for the longer pause.
            is_crowded = self._on_demand and len(self._people) >= CROWD_SIZE
            self._scheduler.start_cooldown(found_person=self._process_key_frame() and not is_crowded)
        else:
            self._propagate_occluded(frame, record)
        # A static scene buffers few frames, so the decoder reuses memory that is still in the CPU cache.
        is_static = frame.time - self._scheduler.last_motion_time >= LOOK_BACK_SECONDS
        if self._on_demand:  # a person's last gait cycle is segmented after they are lost
            self._last_person_time = frame.time if self._people else self._last_person_time
            is_static &= frame.time - self._last_person_time > 2 * MAX_GAP_SECONDS
        buffer_seconds = 2 * motion_gating.MOTION_CHECK_SECONDS if is_static else LOOK_BACK_SECONDS
        finalized = []
        while frame.time - self._buffer[0][0].time > buffer_seconds:
            finalized.append(self._buffer.popleft())
            self._skipped_records.discard(finalized[-1][1])
        return finalized

    def _retain_people_in(self, regions: np.ndarray, record: FrameDetections) -> None:
        self._people = [
            person
            for person in self._people
            if (boxes.compute_coverage(person.detection.box, regions) > MIN_COVERAGE).any()
        ]
        roi_ids = {person.detection.roi_id for person in self._people}
        record.detections[:] = [detection for detection in record.detections if detection.roi_id in roi_ids]

    def _select_in_zones(self, rows: np.ndarray, frame: Frame) -> np.ndarray:
        return rows[[self.zones.contains_feet(row[:4], frame.size) for row in rows]]

    def _process_key_frame(self) -> bool:
        """Detect people in the latest frame, and return whether there were new ones."""
        found_person = self._detect_new_people()
        miss_times = [time for time in self._miss_times if time >= self._buffer[0][0].time]
        is_second_miss = len(self._miss_times) == 1  # later ones are usually foliage, which never ends
        if miss_times and (found_person or is_second_miss):
            self._recover_missed_people(miss_times[0])
        earlier_times = self._miss_times[-1:] if miss_times else []
        self._miss_times = [] if found_person else [*earlier_times, self._buffer[-1][0].time]
        return found_person

    def _recover_missed_people(self, miss_time: float) -> None:
        """Run the detector amid the motion since `miss_time` that backward tracking has left unexplained.

        A missed person can be hidden or gone by the next key frame, and would then get no track at all.
        """
        frames, indices = list(self._buffer), []
        for index in range(RECOVERY_STEP_FRAMES, len(frames), RECOVERY_STEP_FRAMES):
            (before, earlier_record), (after, record) = frames[index - RECOVERY_STEP_FRAMES], frames[index]
            known_boxes = [detection.box for detection in earlier_record.detections + record.detections]
            if before.time >= miss_time and motion_gating.has_unexplained_motion(
                before, after, known_boxes, self.zones
            ):
                indices.append(index)
        if len(indices) < MIN_RECOVERY_STEPS:
            return
        index = indices[len(indices) // 2]
        while frames[index][1] in self._skipped_records and index + 1 < len(frames):
            index += 1
        frame, record = frames[index]
        rows = self._select_in_zones(self._detect_people([frame])[0], frame)
        check_person_count(len(rows))
        poses = self._estimate_in_boxes(
            [(frame, row[:4]) for row in rows if not _is_duplicate(row[:4], record)]
        )
        people = [person for pose in poses if pose and (person := self._add_person(pose, frames[index]))]
        self._track_through(people, frames[index - 1 :: -1])
        self._people += self._track_through(people, frames[index + 1 :])

    def _add_person(self, pose: PoseResult, current: LocalizedFrame) -> RoiState | None:
        detection = self._add_pose(pose, current, next(self._roi_ids))
        return RoiState(pose.window, current[0].time, current[0], detection) if detection else None

    def _track_through(self, people: list[RoiState], frames: list[LocalizedFrame]) -> list[RoiState]:
        """Track copies of `people` through `frames`, in either direction, and return those not lost."""
        states = [replace(person) for person in people]
        for current, next_frame in zip_longest(frames, [frame for frame, _ in frames[1:]]):
            states = self._track_people(states, current, next_frame)
        return states

    def _detect_new_people(self) -> bool:
        """Start tracking the untracked people in the latest frame, and return whether there were any."""
        frame, record = current = self._buffer[-1]
        rows = self._detect_people([frame])[0] if self._provided_boxes is None else self._provided_boxes
        rows = self._select_in_zones(rows, frame)
        check_person_count(len(rows))
        new_people, box_only = [], []
        new_rows = [row for row in rows if not _is_duplicate(row[:4], record)]
        poses = self._estimate_in_boxes([(frame, row[:4]) for row in new_rows])
        for row, pose in zip(new_rows, poses, strict=True):
            if _is_duplicate(row[:4], record):  # of a person added earlier in this loop
                continue
            if pose and (person := self._add_person(pose, current)):
                new_people.append(person)
            else:
                box_only.append(create_detection(frame, row[:4], row[4]))
        self._people += new_people
        check_person_count(len(self._people))
        if len(self._people) > 1:  # ByteTrack is needed once these frames leave the buffer
            load_trackers.preload()
        self._add_box_only_detections(box_only, frame, record)
        self._track_through(new_people, list(self._buffer)[-2::-1])
        return bool(new_people)

    def _add_box_only_detections(
        self, detections: list[Detection], frame: Frame, record: FrameDetections
    ) -> None:
        """They can occlude others. One behind a person is propagated, and reported as an occluded track."""
        self._occluded = []
        for detection in detections:
            if _is_duplicate(detection.box, record):
                continue
            if (centre := _find_occluder_centre(detection.box, record)) is not None:
                self._occluded.append(
                    OccludedDetection(detection, frame.time, detection.box - np.tile(centre, 2))
                )
            record.add_detection(detection, frame)

    def _propagate_occluded(self, frame: Frame, record: FrameDetections) -> None:
        previous, self._occluded = self._occluded, []
        for occluded in previous:
            centre = _find_occluder_centre(occluded.detection.box, record)
            if centre is not None and frame.time - occluded.detection_time < OCCLUDED_TIMEOUT_SECONDS:
                occluded.detection = replace(occluded.detection, box=occluded.offset + np.tile(centre, 2))
                self._occluded.append(occluded)
        for occluded in self._occluded:
            record.add_detection(occluded.detection, frame)

    def _track_people(
        self, people: list[RoiState], current: LocalizedFrame, next_frame: Frame | None
    ) -> list[RoiState]:
        """Track `people` into the frame `current`, forwards or backwards, and return those not lost."""
        frame, remaining, requests = current[0], [], []
        is_skipped = current[1] in self._skipped_records
        timeout = LOST_TIMEOUT_SECONDS + self._on_demand * motion_gating.MOTION_CHECK_SECONDS / 2
        for person in people:
            prefetched, person.prefetched = person.prefetched, None
            if not self.zones.contains_feet(person.detection.box, frame.size, ZONE_MARGIN):
                continue
            if not is_skipped and self._reuse_static_detection(person, current):
                remaining.append(person)
                continue
            window = person.predict_window(frame)
            if not ((boxes.get_centre(window) > 0) & (boxes.get_centre(window) < frame.size)).all():
                continue
            max_seconds = motion_gating.MOTION_CHECK_SECONDS if person.has_velocity else PREFETCH_SECONDS
            if is_skipped and abs(frame.time - person.last_time) < max_seconds:
                _extrapolate_detection(person, current, window)
                remaining.append(person)
            else:
                requests.append((person, *(prefetched or (window, self._submit_window(frame, window)))))
        if next_frame and not self._on_demand and abs(next_frame.time - frame.time) < PREFETCH_SECONDS:
            for person in (person for person, _, _ in requests if not _is_small(person)):
                window = person.predict_window(next_frame)
                person.prefetched = window, self._submit_window(next_frame, window)

        for person, window, wait_for_pose in requests:
            pose, elapsed = wait_for_pose(), frame.time - person.last_time
            if pose is None or not matches_window(pose, window):
                if abs(elapsed) < timeout:
                    remaining.append(person)
            elif detection := self._add_pose(pose, current, person.detection.roi_id):
                _interpolate_detections(person, detection, elapsed)
                measured_velocity = (
                    boxes.get_centre(pose.window) - boxes.get_centre(person.window)
                ) / elapsed
                weight = min(abs(elapsed) / 0.12, 0.7)  # smooths the velocity over about three frames
                weight = 1 if self._on_demand and not person.has_velocity else weight
                person.velocity = person.velocity + weight * (measured_velocity - person.velocity)
                person.has_velocity = True
                person.window, person.last_time, person.detection = pose.window, frame.time, detection
                remaining.append(person)
            else:
                _remove_duplicate_detections(person)
        return remaining

    def _reuse_static_detection(self, person: RoiState, current: LocalizedFrame) -> bool:
        """If `person` is static or small, copy their last detection to `current` and return True."""
        frame, record = current
        if motion_gating.has_motion(person.last_motion_frame, frame, person.window):
            person.last_motion_frame = frame
        if abs(frame.time - person.last_motion_frame.time) > motion_gating.STATIC_SECONDS:
            person.last_time, person.velocity = frame.time, np.zeros(2)
        elif not _is_small(person) or abs(frame.time - person.last_time) >= SMALL_PERSON_INTERVAL_SECONDS:
            return False
        skip_reason = DropReason.NOT_WALKING if self._on_demand else None
        person.detection = replace(person.detection, is_inspected=False, skip_reason=skip_reason)
        person.extrapolated = ()
        record.add_detection(person.detection, frame)
        return True

    def _add_pose(self, pose: PoseResult, current: LocalizedFrame, roi_id: int | None) -> Detection | None:
        """Add and return the detection for `pose`, or None if another ROI is already on that person."""
        frame, record = current
        for other in record.detections:
            if other.keypoints is not None:
                distance = np.linalg.norm(other.keypoints[:, :2] - pose.keypoints[:, :2], axis=1).mean()
                has_same_pose = distance < DUPLICATE_KEYPOINT_DISTANCE * boxes.get_height(other.box)
                if has_same_pose or boxes.compute_iou(other.box, pose.mask.box) > 0.75:
                    return None
        detection = create_detection(frame, pose.mask.box, pose.presence, pose.mask)
        detection.keypoints, detection.roi_id, detection.window = pose.keypoints, roi_id, pose.window
        detection.skip_reason = DropReason.TOO_SHORT if self._on_demand else None
        record.detections[:] = [  # it replaces a box-only detection of the same person
            other
            for other in record.detections
            if other.roi_id is not None or boxes.compute_iou(other.box, detection.box) <= DUPLICATE_IOU
        ]
        record.add_detection(detection, frame)
        return detection


def matches_window(pose: PoseResult, window: np.ndarray) -> bool:
    """Return whether `pose` shows the person who was expected in its input `window`."""
    return bool((np.array(measure_window_error(window, pose.window)) <= MAX_WINDOW_ERROR).all())


def _extrapolate_detection(person: RoiState, current: LocalizedFrame, window: np.ndarray) -> None:
    (frame, record), last = current, person.detection
    detection = Detection(
        box=(last.box + window - person.window).astype(np.float32),
        score=last.score,
        colours=last.colours,
        is_inspected=True,
        skip_reason=DropReason.TOO_SHORT,
        roi_id=last.roi_id,
        window=window,
    )
    record.add_detection(detection, frame)
    person.extrapolated += ((record, detection),)


def _interpolate_detections(person: RoiState, estimated: Detection, elapsed: float) -> None:
    """Correct the extrapolated detections of `person`, who was `estimated` after `elapsed` seconds."""
    for record, detection in person.extrapolated:
        weight = (record.time - person.last_time) / elapsed
        detection.box = person.detection.box + weight * (estimated.box - person.detection.box)
        detection.window = person.window + weight * (estimated.window - person.window)
    person.extrapolated = ()


def _remove_duplicate_detections(person: RoiState) -> None:
    """Remove the extrapolated detections of `person` where another ROI is on them."""
    for record, detection in person.extrapolated:
        others = [other for other in record.detections if other is not detection]
        if any(boxes.compute_iou(detection.box, other.box) > DUPLICATE_IOU for other in others):
            record.detections[:] = others


def _is_duplicate(box: np.ndarray, record: FrameDetections) -> bool:
    return any(boxes.compute_iou(box, other.box) > DUPLICATE_IOU for other in record.detections)


def _is_small(person: RoiState) -> bool:
    return boxes.get_height(person.detection.box) < 0.8 * MIN_BODY_HEIGHT


def _find_occluder_centre(box: np.ndarray, record: FrameDetections) -> np.ndarray | None:
    """Return the centre of a tracked person who partly covers `box`. A fully covered box is a body part."""
    for other in record.detections:
        if other.roi_id is not None and MIN_COVERAGE < boxes.compute_coverage(box, other.box) < 0.9:
            return boxes.get_centre(other.box)
    return None
