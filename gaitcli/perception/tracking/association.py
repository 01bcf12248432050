"""Association of detections across frames into tracklets.

A tracklet may still contain an identity switch. `tracklet_splitting` divides it into tracks.
"""

from collections import deque
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from typing import Any, Self

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.runtime.preloading import LazyLoader
from gaitcli.walk import FPS

MAX_GAP_SECONDS = 0.5  # a person who is undetected for longer starts a new tracklet
WARM_UP_FRAMES = 8  # replayed to ByteTrack when a second person appears
FORK_WARM_UP_FRAMES = 20  # replayed in a fork: enough to confirm a tracklet that has been lost for 0.5 s

load_trackers = LazyLoader(lambda: import_module("trackers"))  # The import takes half a second.


@dataclass(frozen=True, eq=False, slots=True)
class TrackedDetection:
    """A detection with its frame and its tracklet. `OcclusionDetector` sets the last two fields."""

    record: FrameDetections
    detection: Detection
    tracklet_id: int | None  # None for an unconfirmed detection
    is_occluded: bool = False
    # The colours of each overlapping person with whom the identity could have switched.
    overlap_colours: list[np.ndarray] = field(default_factory=list)

    @property
    def time(self) -> float:
        return self.record.time

    @property
    def box(self) -> np.ndarray:
        return self.detection.box


class TrackletAssociator:
    """Assigns detections to tracklets. ByteTrack is imported and started only when two people are in view."""

    def __init__(self) -> None:
        self._id_counter = count()
        self._reset_scene()

    def assign_tracklets(self, record: FrameDetections) -> list[TrackedDetection]:
        """Return the detections of `record`, which must have at least one, with their tracklet IDs."""
        previous = self._history[-1][0].record if self._history else None
        if previous and (record.time - previous.time > MAX_GAP_SECONDS or record.size != previous.size):
            self._reset_scene()
        elif self._needs_restart:
            self._start_byte_track(self._history, FORK_WARM_UP_FRAMES)
        # A second box in only one frame is a false positive, which ByteTrack would ignore too.
        elif not self._byte_track and previous and min(len(previous.detections), len(record.detections)) > 1:
            self._start_byte_track(list(self._history)[-WARM_UP_FRAMES:], 1)
        tracklet_ids = (
            self._associate_multiple(record) if self._byte_track else self._associate_single(record)
        )
        pairs = zip(record.detections, tracklet_ids, strict=True)
        self._history.append([TrackedDetection(record, *pair) for pair in pairs])
        return self._history[-1]

    def fork(self) -> Self:
        """Return an associator that continues these tracklets without changing this one.

        ByteTrack's state is not copied. The fork starts its own instance from the recent frames, so its
        assignments among several people can differ slightly from those that this associator will make.
        """
        fork = copy(self)
        fork._history = self._history.copy()
        fork._byte_track, fork._needs_restart = None, self._byte_track is not None
        return fork

    def _reset_scene(self) -> None:
        self._history: deque[list[TrackedDetection]] = deque(maxlen=FORK_WARM_UP_FRAMES)
        self._single_detection: Detection | None = None
        self._single_tracklet_id = next(self._id_counter)
        self._byte_track: Any = None
        self._needs_restart = False

    def _associate_single(self, record: FrameDetections) -> list[int | None]:
        previous, detections = self._single_detection, record.detections
        ranks = [float(boxes.compute_iou(d.box, previous.box)) if previous else d.score for d in detections]
        self._single_detection = best = detections[np.argmax(ranks)]
        return [self._single_tracklet_id if detection is best else None for detection in detections]

    def _associate_multiple(self, record: FrameDetections) -> list[int | None]:
        byte_track_ids = self._update_byte_track(record)
        for byte_track_id in byte_track_ids:
            if byte_track_id >= 0 and byte_track_id not in self._tracklet_ids:
                self._tracklet_ids[byte_track_id] = next(self._id_counter)
        return [self._tracklet_ids.get(byte_track_id) for byte_track_id in byte_track_ids]

    def _start_byte_track(self, history: Iterable[list[TrackedDetection]], linked_frame_count: int) -> None:
        """Replay `history` to a new ByteTrack, continuing the tracklets of its last `linked_frame_count`."""
        self._byte_track = load_trackers().ByteTrackTracker(
            lost_track_buffer=round(30 * MAX_GAP_SECONDS),  # the library counts this at 30 frames per second
            frame_rate=FPS,
            track_activation_threshold=0.4,
            high_conf_det_threshold=0.4,
            minimum_iou_threshold=0.15,
        )
        self._needs_restart = False
        self._tracklet_ids: dict[int, int] = {}  # by ByteTrack's ID
        replayed = [zip(self._update_byte_track(frame[0].record), frame, strict=True) for frame in history]
        for pairs in reversed(replayed[-linked_frame_count:]):  # the latest assignment takes precedence
            for byte_track_id, tracked in pairs:
                is_linked = tracked.tracklet_id in self._tracklet_ids.values()
                if byte_track_id >= 0 and tracked.tracklet_id is not None and not is_linked:
                    self._tracklet_ids.setdefault(byte_track_id, tracked.tracklet_id)

    def _update_byte_track(self, record: FrameDetections) -> list[int]:
        """Return ByteTrack's ID for each detection of `record`, or -1 for an unconfirmed one."""
        from supervision import Detections

        detections = Detections(
            xyxy=_normalize_aspect_ratio(np.array([detection.box for detection in record.detections])),
            confidence=np.array([detection.score for detection in record.detections]),
            class_id=np.arange(len(record.detections)),  # the original index, since ByteTrack reorders them
        )
        output = self._byte_track.update(detections, timestamp=record.time)
        byte_track_ids = np.full(len(record.detections), -1)
        byte_track_ids[output.class_id] = output.tracker_id
        return byte_track_ids.tolist()


def _normalize_aspect_ratio(box: np.ndarray) -> np.ndarray:
    """A walker's box triples in width during each step, which ByteTrack would treat as a new person."""
    return boxes.create_box(boxes.get_centre(box), boxes.get_size(box)[..., 1:] * [0.5, 1])
