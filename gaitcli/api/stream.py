"""Identifies people in a live sequence of frames, by querying the gallery while their tracks are open."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Protocol, Self

import numpy as np

from gaitcli.api.event_writer import EventWriter, TrackReport
from gaitcli.api.live_track import LiveTrackState
from gaitcli.api.recognizer import Recognizer
from gaitcli.api.thumbnail_selection import ThumbnailSelector
from gaitcli.cores import limit_blas_threads
from gaitcli.errors import UsageError
from gaitcli.events.records import Event
from gaitcli.perception.boxes import get_size
from gaitcli.perception.results import Track
from gaitcli.perception.zones import Polygons, Zones
from gaitcli.recognition.decision import (
    MIN_MARGIN,
    QUERY_INTERVAL_SECONDS,
    QUERY_WINDOW_SECONDS,
    EnrolledPerson,
    Hit,
    MatchDecision,
    Ranking,
    RejectionReason,
)
from gaitcli.recognition.identity_switch import SwitchDetector, slice_track, split_track
from gaitcli.recognition.score import Probe
from gaitcli.recognition.shape_perturbation import create_perturbed_walks
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.video.clock import MAX_LIVE_GAP_SECONDS, TimestampNormalizer, compute_frame_index
from gaitcli.video.frame import Frame, rotate_frame
from gaitcli.video.images import ArrayFrame, copy_validated_image
from gaitcli.walk import FPS

logger = logging.getLogger(__name__)

RETAINED_SECONDS = 20  # How much of a track's walking is kept for its final query and for `Gait.confirm`.
# A track that a query round sees first began at most this long before: the localizer's look-back and a round.
DETECTION_DELAY_SECONDS = 3
MAX_REWIND_SECONDS = 60  # How far `Stream.pending_since` extends over finished tracks.
TIE_TOLERANCE = 0.005  # Cosine scores that differ by less are equal, given 8-bit inference.
CACHED_WINDOW_COUNT = 64  # for each track; a query round uses at most about 30


class TrackSource(Protocol):
    """The part of `FramePipeline` that a stream uses."""

    zones: Zones

    @property
    def notes(self) -> list[str]:
        """The faults of the scene so far. The list only grows."""

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[Track]:
        """Process `frame`, and return the tracks that have finished."""

    def set_demand(self, undecided_tracks: Sequence[Track], is_overloaded: bool) -> None:
        """Keep segmenting the people of `undecided_tracks`. If `is_overloaded`, serve one at a time."""

    def snapshot(self, seconds: float) -> list[Track]:
        """Return the last `seconds` of each unfinished track."""

    def finish(self) -> list[Track]:
        """Finish and return all remaining tracks."""


class Stream:
    """Converts one camera's frames into events. Create it with `Gait.stream`.

    Each track produces one event: "match" as soon as it is identified, otherwise "unknown" or "unusable" when
    it ends. A track whose walker changes is split. If a simultaneous track scores higher for a name
    that was published, the earlier event is repeated with its `ref` and its new outcome.

    Any number of streams can share the networks of one `Gait`, in one thread.

    Args:
        recognizer: Searches the gallery and decides matches.
        writer: Stores each event before it is returned.
        zones: The regions in which people are tracked.
        rotate: The degrees by which each frame is turned clockwise.
        thumbnails: Whether an image is stored with each event.
        on_demand: Whether only the gait cycles that a decision needs are segmented.

    Attributes:
        source: The name of the stream in its events.
        recording_id: Identifies recorded footage that may be read again after a restart. A track that already
            has an event with this ID and the same wall-clock times produces no other.
        is_overloaded: Set it while frames arrive faster than they are processed. People are then segmented
            one at a time, those without a decision first, and the gallery is queried half as often.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        writer: EventWriter,
        zones: Zones,
        rotate: int,
        thumbnails: bool,
        on_demand: bool,
    ) -> None:
        self.source = writer.source
        self.recording_id: str | None = None
        self.is_overloaded, self._on_demand = False, on_demand
        self._recognizer, self._writer, self._zones, self._rotate = recognizer, writer, zones, rotate
        self._includes_images = thumbnails and writer.retains_walks
        self._timestamps = TimestampNormalizer(MAX_LIVE_GAP_SECONDS, discontinuity_seconds=1)
        self._last_frame_index = -1
        self._epoch = 0.0
        self._track_count = 0
        self.reset()

    def reset(self, pipeline: TrackSource | None = None) -> None:
        """Discard the open tracks without producing events. `pipeline` replaces perception, for a replay."""
        stages = self._recognizer.context.walk_extractor.stages
        self._pipeline: TrackSource = pipeline or stages.create_pipeline(
            RETAINED_SECONDS, self._zones, self._on_demand
        )
        self._logged_note_count = 0
        self._clear_state()

    @property
    def zones(self) -> Polygons:
        """The polygons of `Gait.stream`, by name. Assigning to it takes effect at the next frame."""
        return self._zones.polygons

    @zones.setter
    def zones(self, polygons: Polygons | None) -> None:
        self._zones = self._pipeline.zones = Zones(polygons)

    @property
    def visible_labels(self) -> list[str]:
        """The name, or else the track number, of each person who was visible at the last query."""
        return [
            state.person.name if state.person else f"track {state.track.number}"
            for state in self._open_states.values()
            if self._last_round_time - state.track.end < QUERY_INTERVAL_SECONDS
        ]

    @property
    def pending_since(self) -> float | None:
        """The Unix time from which frames must be read again so that every unfinished track is complete.

        It is None if no frame has been processed since `close`. Where it can, it precedes the finished tracks
        that were visible then, so that reading resumes with nobody in view.
        """
        if not self._rounds:
            return None
        oldest_time = min(
            [self._rounds[0][0].time, *(state.track.start for state in self._open_states.values())]
        )
        limit = oldest_time - MAX_REWIND_SECONDS
        for track in sorted((state.track for state in self._ended_states), key=lambda track: -track.end):
            if limit <= track.start < oldest_time <= track.end + 1 / FPS:
                oldest_time = track.start
        return self._epoch + oldest_time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, frame: np.ndarray, seconds: float, boxes: np.ndarray | None = None) -> list[Event]:
        """Process one frame. Frames in excess of 25 per second are skipped.

        Args:
            frame: RGB uint8 [height, width, 3].
            seconds: The capture time on any monotonic clock.
            boxes: [people, 4], the caller's detections as left, top, right and bottom, in the pixels of the
                rotated frame. If provided, the detector does not run.

        Returns:
            The events that this frame produced.

        Raises:
            UsageError: An argument has the wrong type or shape.
        """
        if not isinstance(seconds, float | int | np.number | Fraction) or not math.isfinite(seconds):
            raise UsageError(f"seconds must be a finite number, got {seconds!r}")
        image, detections = copy_validated_image(frame), None if boxes is None else _validate_boxes(boxes)
        timestamp = self._timestamps.normalize_timestamp(float(seconds), 1 / FPS)
        if timestamp is None or compute_frame_index(timestamp) <= self._last_frame_index:
            return []
        self._last_frame_index = compute_frame_index(timestamp)
        array_frame = ArrayFrame.from_array(image, timestamp)
        if detections is not None:
            rotated = rotate_frame(array_frame, self._rotate)
            detections[:, :4] *= np.tile(np.divide(rotated.size, rotated.source_size), 2)
        return self.process_frame(array_frame, time.time() - timestamp, detections)

    @limit_blas_threads()
    def process_frame(self, frame: Frame, epoch: float, detections: np.ndarray | None = None) -> list[Event]:
        """Process one decoded frame, and return the events that it produced.

        Args:
            frame: The frame, before rotation.
            epoch: The Unix time at which `frame.time` was 0.
            detections: [people, 5], boxes in the rotated frame's working pixels and scores, which replace
                the detector.
        """
        frame, self._epoch = rotate_frame(frame, self._rotate), epoch
        finished_tracks, open_tracks = self._pipeline.push(frame, detections), []
        self._log_scene_notes()
        if is_round_due(frame.time, self._last_round_time, self.is_overloaded):
            self._start_round(frame)
            open_tracks = self._pipeline.snapshot(QUERY_WINDOW_SECONDS)
        events = self._process_tracks(finished_tracks, open_tracks)
        undecided_tracks = [state.track for state in self._open_states.values() if state.needs_more_walking]
        self._pipeline.set_demand(undecided_tracks, self.is_overloaded)
        return events

    @limit_blas_threads()
    def close(self) -> list[Event]:
        """Finish every track and return the remaining events. More frames may follow, as after a pause."""
        events = self._process_tracks(self._pipeline.finish(), [])
        self._log_scene_notes()
        self._clear_state()
        return events

    def _log_scene_notes(self) -> None:
        for note in self._pipeline.notes[self._logged_note_count :]:
            logger.warning("%s: %s", self.source, note)
            self._logged_note_count += 1

    def _clear_state(self) -> None:
        self._open_states: dict[int, LiveTrackState] = {}  # By `Track.track_id`.
        self._ended_states: list[LiveTrackState] = []
        # The frame and the erasure count of each recent query round, for tracks that are detected later.
        self._rounds: deque[tuple[Frame, int | None]] = deque()
        self._last_round_time = -math.inf

    def _start_round(self, frame: Frame) -> None:
        """Record `frame`, and discard the frames and the states that no open track can need."""
        self._last_round_time = now = frame.time
        self._rounds.append((frame, self._writer.get_erasure_count()))
        while len(self._rounds) > 2 and abs(now - self._rounds[1][0].time) >= DETECTION_DELAY_SECONDS:
            self._rounds.popleft()
        self._open_states = {  # An ID disappears if the tracker merges its track into another one.
            key: state for key, state in self._open_states.items() if now - state.track.end < RETAINED_SECONDS
        }
        self._ended_states = [
            state for state in self._ended_states if now - state.track.end < RETAINED_SECONDS
        ]

    def _process_tracks(self, finished_tracks: list[Track], open_tracks: list[Track]) -> list[Event]:
        """Run one query round: rank every track that is due, then decide all of them together."""
        states = [state for track in finished_tracks for state in self._update_states(track, has_ended=True)]
        states += [state for track in open_tracks for state in self._update_states(track, has_ended=False)]
        events, rankings = [], {}
        for state in states:
            if state.is_query_due and not state.has_pending_switch:
                rankings[state] = self._query_track(state, state.track, state.record_query())
            elif state.has_ended:
                events.append(self._write_event(state))
                for rival in self._ended_states:  # They lost the name to a score that was not yet final.
                    if rival.is_outscored and rival.track.overlaps(state.track):
                        rankings[rival] = self._query_track(rival, rival.last_usable_track)
        for state, ranking in rankings.items():
            events += self._revoke_outscored_names(state, ranking)
        if rankings:
            decisions = self._recognizer.decide_matches(
                list(rankings.values()),
                tracks=[state.track for state in rankings],
                published=[(state.track, state.person.name) for state in self._list_states() if state.person],
            )
            for (state, ranking), decision in zip(rankings.items(), decisions, strict=True):
                logger.debug("track %d: %s", state.track.number, decision.reason or "match")
                if decision.name or state.has_ended:
                    events.append(self._write_event(state, ranking, decision))
        return [event for event in events if event]

    def _list_states(self) -> list[LiveTrackState]:
        return [*self._ended_states, *self._open_states.values()]

    def _update_states(self, track: Track, has_ended: bool) -> list[LiveTrackState]:
        """Apply the tracker's `track`. Return its state, after those of any walkers just replaced."""
        state = self._open_states.pop(track.track_id, None) or self._create_state(track)
        state.set_track(slice_track(track, state.switch_time, math.inf))
        state.has_ended = has_ended
        state.thumbnails.add_frames((frame for frame, _ in self._rounds), state.track)
        states = self._split_state(state)
        for part in states:
            part.zones.update(self._zones.list_entered(part.track.path, self._rounds[-1][0].source_size))
            part.has_ended = has_ended or part is not states[-1]
            if part.has_ended:
                self._ended_states.append(part)
            else:
                self._open_states[track.track_id] = part
        return states

    def _create_state(self, track: Track) -> LiveTrackState:
        earlier_counts = [count for frame, count in self._rounds if frame.time <= track.start]
        return LiveTrackState(
            track=replace(track, number=self._issue_track_number()),
            window_cache=WindowCache(self._recognizer.context.model.embed_walks, CACHED_WINDOW_COUNT),
            thumbnails=ThumbnailSelector(self._includes_images),
            erasure_count=earlier_counts[-1] if earlier_counts else self._rounds[0][1],
        )

    def _issue_track_number(self) -> int:
        self._track_count += 1
        return self._track_count

    def _split_state(self, state: LiveTrackState) -> list[LiveTrackState]:
        """Return a state for each walker of `state.track`. The one most like `state.person` keeps `state`."""
        context = self._recognizer.context
        calibration = context.model.get_calibration(context.walk_extractor.segmenter_type)
        switches = calibration and state.find_switches(
            SwitchDetector(state.window_cache.embed_windows, calibration)
        )
        if not switches:
            return [state]
        parts, kept_index = split_track(state.track, switches), 0
        if person := state.person:
            usable = {index: part for index, part in enumerate(parts) if part.walks}
            rankings = (self._query_track(state, part) for part in usable.values())
            if not usable or all(self._find_name(ranking) == person.name for ranking in rankings):
                return [state]  # The view changed, and both views are enrolled.
            kept_index = max(usable, key=lambda index: self._score_track(state, usable[index], person))
        logger.debug("track %d: split into %d parts", state.track.number, len(parts))
        states = [
            state if index == kept_index else state.create_sibling(part, self._issue_track_number())
            for index, part in enumerate(parts)
        ]
        state.restrict_to(parts[kept_index])
        is_pending, state.has_pending_switch = state.has_pending_switch, False
        states[-1].switch_time, states[-1].has_pending_switch = switches[-1], is_pending
        return states

    def _create_probe(self, state: LiveTrackState, track: Track, queried_seconds: float = 0.0) -> Probe:
        embeddings = state.window_cache.embed_walks(track.walks)
        segmenter_type = self._recognizer.context.walk_extractor.segmenter_type
        return Probe.from_walks(track.walks, embeddings, segmenter_type, None, queried_seconds)

    def _query_track(self, state: LiveTrackState, track: Track, queried_seconds: float = 0.0) -> Ranking:
        """Rank the gallery for `track`, which is `state.track` or a part of it."""
        probe = self._create_probe(state, track, queried_seconds)
        return self._recognizer.rank_candidates(probe, lambda: _embed_perturbed(state, track))

    def _score_track(self, state: LiveTrackState, track: Track, person: EnrolledPerson) -> float:
        probe = self._create_probe(state, track)
        calibration = self._recognizer.context.model.get_calibration(probe.segmenter_type)
        return Hit.from_probe(probe, person, calibration).score

    def _find_name(self, ranking: Ranking) -> str | None:
        """Return the name that the track of `ranking` gets if no other track is in view."""
        return self._recognizer.decide_matches([ranking])[0].name

    def _revoke_outscored_names(self, rival: LiveTrackState, ranking: Ranking) -> Iterator[Event | None]:
        """Take the name that `ranking` matches from the tracks that overlap `rival`, if it outscores them.

        As in a file, the highest score of a complete track has the name. Until both tracks have ended, the
        rival must lead by `MIN_MARGIN`, so that the name does not alternate between them.
        """
        if not ranking.hits:
            return
        top = ranking.hits[0]
        holders = [
            state
            for state in self._list_states()
            if state.person and state.person.token == top.person.token and state.track.overlaps(rival.track)
        ]
        if not holders or not self._find_name(ranking):
            return
        for state in holders:
            margin = TIE_TOLERANCE if state.has_ended and rival.has_ended else MIN_MARGIN
            if top.score < self._score_track(state, state.last_usable_track, top.person) + margin:
                return
        for state in holders:
            holder_ranking = self._query_track(state, state.last_usable_track)
            published = [(rival.track, top.name)]
            (decision,) = self._recognizer.decide_matches([holder_ranking], [state.track], published)
            yield self._write_event(state, holder_ranking, decision)

    def _write_event(
        self, state: LiveTrackState, ranking: Ranking | None = None, decision: MatchDecision | None = None
    ) -> Event | None:
        """Store a track's current state. Without a `decision`, its outcome is unchanged or "unusable"."""
        report = self._create_report(state, ranking, decision)
        is_revision = decision is not None and bool(decision.name or state.person)
        if decision:
            state.assign_person(report.top_person if decision.name else None)
            state.is_outscored = decision.reason is RejectionReason.CONCURRENT_TRACK
        if not state.has_event:
            state.has_event = True
            owned_refs = {other.ref for other in self._list_states()}
            stored = self.recording_id and self._writer.find_replayed_event(
                report, self.recording_id, owned_refs
            )
            if not stored:
                return self._writer.add_event(report, recording_id=self.recording_id)
            state.ref = stored.ref or state.ref
            if not state.person:  # The replayed track may be only the end of the stored one.
                return None
            report, is_revision = replace(report, ref=state.ref), not stored.id
        if is_revision:
            return self._writer.revise_event(report)
        self._writer.update_walks(report)
        return None

    def _create_report(
        self, state: LiveTrackState, ranking: Ranking | None, decision: MatchDecision | None
    ) -> TrackReport:
        track = state.track
        is_retained = track.walks and self._writer.retains_walks
        if is_retained and ranking and decision and not decision.name:
            # The store scores a pending event again after each confirmation, without a network.
            probe = replace(ranking.probe, perturbed_embeddings=_embed_perturbed(state, track))
            ranking = replace(ranking, probe=probe)
        return TrackReport(
            track=track,
            epoch=self._epoch,
            ref=state.ref,
            erasure_count=state.erasure_count,
            ranking=ranking,
            decision=decision,
            embeddings=state.window_cache.embed_walks(track.walks) if is_retained else None,
            thumbnail=state.thumbnails.select_best(),
            zones=[name for name in self._zones.polygons if name in state.zones],
        )


def is_round_due(frame_time: float, last_round_time: float, is_overloaded: bool = False) -> bool:
    """Return whether the frame at `frame_time` starts a query round, after one at `last_round_time`."""
    interval = QUERY_INTERVAL_SECONDS * (2 if is_overloaded else 1)
    return not 0 <= frame_time - last_round_time < interval - 0.01


def _embed_perturbed(state: LiveTrackState, track: Track) -> np.ndarray:
    return state.window_cache.embed_walks(create_perturbed_walks(track.walks))


def _validate_boxes(boxes: object) -> np.ndarray:
    """Return `boxes` as float32 [people, 5], with a detection score of 1 appended to each."""
    message = "boxes must be [people, 4]: finite left < right and top < bottom, as left, top, right, bottom"
    try:
        array = np.array(boxes, np.float32)
    except TypeError, ValueError:
        raise UsageError(message) from None
    array = array if array.size else np.empty((0, 4), np.float32)
    if array.shape[1:] != (4,) or not np.isfinite(array).all() or (get_size(array) <= 0).any():
        raise UsageError(message)
    return np.column_stack([array, np.ones(len(array), np.float32)])
