"""Converts a decided track to an event, and writes it to the event store."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gaitcli.api.recognizer import Recognizer
from gaitcli.api.thumbnail_selection import Thumbnail
from gaitcli.events.records import Event, StoredEvent, format_timestamp
from gaitcli.events.retained_track import RetainedTrack
from gaitcli.events.store import EventStore
from gaitcli.perception.results import Track
from gaitcli.recognition.decision import EnrolledPerson, MatchDecision, Ranking


@dataclass(frozen=True, kw_only=True, eq=False)
class TrackReport:
    """What is known about one track when its event is written.

    Attributes:
        track: The track, with its number in the event.
        epoch: The Unix time at which the time of `track` was 0.
        ref: The event's reference.
        erasure_count: `EventStore.get_erasure_count` when the track began.
        ranking: The gallery's ranking for the track. None if it has no walk.
        decision: The decision for `ranking`.
        embeddings: float32 [walks, dimensions]. None if the track has no walk.
        thumbnail: The best view of the person.
        zones: The zones that the track entered.
    """

    track: Track
    epoch: float
    ref: str
    erasure_count: int | None = None
    ranking: Ranking | None = None
    decision: MatchDecision | None = None
    embeddings: np.ndarray | None = None
    thumbnail: Thumbnail | None = None
    zones: list[str] = field(default_factory=list)

    @property
    def top_person(self) -> EnrolledPerson | None:
        """The top candidate, if there is one."""
        return self.ranking.hits[0].person if self.ranking and self.ranking.hits else None

    @property
    def thumbnail_box(self) -> list[int]:
        """The box of `thumbnail` or, without one, the tallest box of the trajectory."""
        tallest_box = max(self.track.path, key=lambda point: point[4] - point[2])[1:]
        return self.thumbnail.box if self.thumbnail else [int(edge) for edge in tallest_box]


class EventWriter:
    """Writes the events of one source. Each method returns the event to publish, or None.

    Args:
        recognizer: Provides the models and selects candidates.
        store: The event store. If None, nothing is stored and events have no `ref`.
        source: The source's name in events.
        retains_walks: Whether walks and thumbnails are stored with the events.
        sinks: The sinks that get outbox rows. None selects `EventStore.sinks`.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        store: EventStore | None,
        source: str,
        retains_walks: bool = True,
        sinks: Sequence[str] | None = None,
    ) -> None:
        self._recognizer, self._store, self.source = recognizer, store, source
        self.retains_walks, self._sinks = retains_walks, sinks

    def get_erasure_count(self) -> int | None:
        """Return the value for `TrackReport.erasure_count` of a track that begins now."""
        return self._store.get_erasure_count() if self._store else None

    def find_replayed_event(
        self, report: TrackReport, recording_id: str, excluded_refs: Collection[str]
    ) -> StoredEvent | None:
        """Return this track's event from an earlier reading of `recording_id`, except `excluded_refs`."""
        if not self._store:
            return None
        return self._store.find_replayed_event(recording_id, report.track, report.epoch, excluded_refs)

    def add_event(
        self, report: TrackReport, context: Mapping[str, Any] | None = None, recording_id: str | None = None
    ) -> Event | None:
        """Store the event of `report`. See `EventStore.add_event` for `context` and `recording_id`."""
        event = self._create_event(report)
        if not self._store:
            return event
        stored = self._store.add_event(
            event,
            top_person=report.top_person,
            sinks=self._sinks,
            context=context,
            recording_id=recording_id,
            **self._collect_track_data(report),
        )
        camera = self._recognizer.camera
        if stored and stored.event == "unknown" and camera and report.ranking and self.retains_walks:
            camera.add_pass(report.ranking.probe, report.erasure_count)
        return stored

    def revise_event(self, report: TrackReport) -> Event | None:
        """Replace the outcome and the walks of the event `report.ref`, and deliver it again."""
        event = self._create_event(report)
        if not self._store:
            return event
        with self._store.transaction():
            revised = self._store.revise_event(
                event, top_person=report.top_person, erasure_count=report.erasure_count, sinks=self._sinks
            )
            self.update_walks(report)
        return revised

    def update_walks(self, report: TrackReport) -> None:
        """Replace the walks, thumbnail and zones of the event `report.ref`. Nothing is delivered."""
        if self._store:
            track_data = self._collect_track_data(report)
            self._store.update_event(
                report.ref, thumbnail_box=report.thumbnail_box, zones=report.zones, **track_data
            )

    def _create_event(self, report: TrackReport) -> Event:
        track, ranking, decision = report.track, report.ranking, report.decision
        last_time, *box = track.path[-1]
        event = Event(
            event="unusable",
            source=self.source,
            time=format_timestamp(report.epoch + last_time),
            track=track.number,
            seconds=round(track.walking_seconds, 2),
            box=[int(edge) for edge in box],
            ref=report.ref if self._store else None,
            thumbnail_box=report.thumbnail_box,
            zones=report.zones,
        )
        if ranking is None or decision is None:
            return replace(event, reason=str(track.reason))
        return replace(
            event,
            event="unknown" if decision.reason else "match",
            id=decision.name,
            score=round(ranking.hits[0].score, 4) if ranking.hits else None,
            threshold=decision.rounded_threshold,
            reason=decision.message,
            candidate=self._recognizer.select_candidate(ranking, decision),
        )

    def _collect_track_data(self, report: TrackReport) -> dict[str, Any]:
        """Return the arguments that `EventStore.add_event` and `update_event` share."""
        data = {"track": report.track, "epoch": report.epoch, "erasure_count": report.erasure_count}
        if not self.retains_walks:
            return data
        context, retained = self._recognizer.context, None
        if report.embeddings is not None:
            retained = RetainedTrack(
                track=report.track,
                segmenter_type=context.walk_extractor.segmenter_type,
                network_labels=context.network_labels,
                model_hash=context.model.hash,
                false_name_rate=self._recognizer.false_name_rate,
                embeddings=report.embeddings,
                perturbed_embeddings=report.ranking.probe.perturbed_embeddings if report.ranking else None,
            )
        return data | {"retained": retained, "thumbnail": report.thumbnail and report.thumbnail.jpeg}
