"""Builds tracks and their walks from per-frame detections. It runs no network and holds no image.

Detections pass through association, occlusion detection and tracklet splitting. The last two need look-ahead,
so a frame joins a track about two seconds after it is pushed. A live source cannot wait that long: a snapshot
runs the buffered frames through forks of the stages, which share their detections with the originals.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Self

import numpy as np

from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.results import Track
from gaitcli.perception.silhouettes.quality import create_sample
from gaitcli.perception.silhouettes.walk_builder import WalkBuilder
from gaitcli.perception.tracking.association import MAX_GAP_SECONDS, TrackedDetection, TrackletAssociator
from gaitcli.perception.tracking.occlusion import BUFFER_SECONDS, OcclusionDetector
from gaitcli.perception.tracking.tracklet_splitting import SplitDecision, TrackletSplitter

MIN_TRACK_SECONDS = 0.3  # a shorter track is a false positive of the detector, and is not reported


@dataclass
class _OpenTrack:
    track_id: int
    walk_builder: WalkBuilder
    is_reported: bool = False  # a snapshot has reported `track_id`, so it can no longer change
    detections: list[TrackedDetection] = field(default_factory=list)  # only with `keep_detections`


@dataclass
class _OpenTracklet:
    track: _OpenTrack  # the part since the last split
    splitter: TrackletSplitter
    last_time: float


class TrackBuilder:
    """Converts one source's detections, in time order, to tracks with IDs.

    Args:
        history_seconds: Each track retains about this much of its latest walks and trajectory, which bounds
            the memory for an endless source.
        keep_detections: Whether to fill `detections_by_track_id` for each finished track.
    """

    def __init__(self, history_seconds: float = np.inf, keep_detections: bool = False) -> None:
        self._history_seconds, self._keep_detections = history_seconds, keep_detections
        self._associator, self._occlusion_detector = TrackletAssociator(), OcclusionDetector()
        self._tracklets: dict[int | None, _OpenTracklet] = {}
        self._id_counter = count(1)  # shared with forks, so that no ID is issued twice
        # The IDs that the last snapshot issued to tracks that exist only in buffered frames. The first track
        # to receive one of these detections inherits the ID, even if its first frames have changed since.
        self._reserved_ids: dict[Detection, int] = {}
        self.detections_by_track_id: dict[int, list[TrackedDetection]] = {}

    def push(self, record: FrameDetections) -> list[Track]:
        """Add `record`, and return the tracks that have finished. Empty frames may be omitted."""
        finished = self._advance_to(record.time)
        if record.detections:
            self._occlusion_detector.add_frame(self._associator.assign_tracklets(record))
        return finished

    def finish(self) -> list[Track]:
        """Finish and return all remaining tracks."""
        return self._advance_to(np.inf)

    def build_tracks(self, records: Iterable[FrameDetections]) -> list[Track]:
        """Push all `records`, finish, and return the tracks in the order in which they finished."""
        return [track for record in records for track in self.push(record)] + self.finish()

    def snapshot(self, buffered: Iterable[FrameDetections], seconds: float) -> list[Track]:
        """Return the unfinished tracks as they would be if the source ended now.

        A snapshot has no effect on the finished tracks other than their IDs. Each track has the `track_id`
        that it will have in later snapshots and when it finishes. An ID disappears if later frames merge
        its track into an earlier one.

        Args:
            buffered: The frames that follow the last pushed one, and that earlier stages may still revise.
            seconds: How much of each track's already finalized frames to analyse, besides the buffered ones.
        """
        fork = self._fork(seconds)
        pairs = [(tracklet.track, fork._tracklets[key].track) for key, tracklet in self._tracklets.items()]
        tracks = fork.build_tracks(buffered)
        for track, forked_track in pairs:
            track.track_id, track.is_reported = forked_track.track_id, True
            del fork.detections_by_track_id[track.track_id]
        self._reserved_ids = {
            tracked.detection: track_id
            for track_id, detections in fork.detections_by_track_id.items()
            for tracked in detections
        }
        return tracks

    def _fork(self, seconds: float) -> Self:
        fork = copy(self)
        fork._keep_detections, fork.detections_by_track_id, fork._tracklets = True, {}, {}
        fork._associator, fork._occlusion_detector = self._associator.fork(), self._occlusion_detector.fork()
        for key, tracklet in self._tracklets.items():
            track = replace(
                tracklet.track, walk_builder=tracklet.track.walk_builder.fork(seconds), detections=[]
            )
            fork._tracklets[key] = _OpenTracklet(track, tracklet.splitter.fork(), tracklet.last_time)
        return fork

    def _advance_to(self, now: float) -> list[Track]:
        finished = []
        for tracked in self._occlusion_detector.release_detections(now):
            finished += self._close_tracklets(last_seen_before=tracked.time - MAX_GAP_SECONDS)
            tracklet = self._tracklets.get(tracked.tracklet_id)
            if tracklet is None:
                tracklet = _OpenTracklet(self._create_track(), TrackletSplitter(), tracked.time)
                self._tracklets[tracked.tracklet_id] = tracklet
            tracklet.last_time = tracked.time
            finished += self._extend_tracklet(tracklet, tracklet.splitter.push(tracked))
        finished += self._close_tracklets(last_seen_before=now - BUFFER_SECONDS - MAX_GAP_SECONDS)
        return [track for track in finished if track.last_frame_time - track.start >= MIN_TRACK_SECONDS]

    def _close_tracklets(self, last_seen_before: float) -> list[Track]:
        finished = []
        for key in [
            key for key, tracklet in self._tracklets.items() if tracklet.last_time < last_seen_before
        ]:
            tracklet = self._tracklets.pop(key)
            finished += self._extend_tracklet(tracklet, tracklet.splitter.finish())
            finished.append(self._finish_track(tracklet.track))
        return finished

    def _extend_tracklet(self, tracklet: _OpenTracklet, decisions: list[SplitDecision]) -> list[Track]:
        finished = []
        for tracked, is_split in decisions:
            if is_split:
                finished.append(self._finish_track(tracklet.track))
                tracklet.track = self._create_track()
            self._add_detection(tracklet.track, tracked)
        return finished

    def _create_track(self) -> _OpenTrack:
        return _OpenTrack(next(self._id_counter), WalkBuilder(self._history_seconds))

    def _add_detection(self, track: _OpenTrack, tracked: TrackedDetection) -> None:
        if not track.is_reported and (track_id := self._reserved_ids.get(tracked.detection)):
            track.track_id, track.is_reported = track_id, True
            # Rebind instead of mutating, because a fork shares this dictionary with the original.
            self._reserved_ids = {
                key: value for key, value in self._reserved_ids.items() if value != track_id
            }
        track.walk_builder.add_sample(create_sample(tracked.record, tracked.detection, tracked.is_occluded))
        if self._keep_detections:
            track.detections.append(tracked)

    def _finish_track(self, track: _OpenTrack) -> Track:
        if self._keep_detections:
            self.detections_by_track_id[track.track_id] = track.detections
        return replace(track.walk_builder.finish(), track_id=track.track_id)
