"""Confirms stored events, and scores the pending ones again. Stored embeddings replace the gait network."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gaitcli.api.camera_reference import CameraReference
from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.enrolment import Enrolment, EnrolmentOptions, confirm_tracks
from gaitcli.api.recognizer import Recognizer
from gaitcli.errors import GaitError, UsageError
from gaitcli.events.editing import EventEditor
from gaitcli.events.records import StoredEvent
from gaitcli.events.retained_track import RetainedTrack
from gaitcli.events.store import EventStore
from gaitcli.gallery import people
from gaitcli.gallery.editing import GalleryEditor
from gaitcli.perception.results import PerceptionResult
from gaitcli.recognition.decision import MatchDecision, Ranking

logger = logging.getLogger(__name__)

MAX_COMPARED_EVENTS = 5000  # The latest pending events, whose embeddings are compared with the new walks.
MAX_RESCORED_EVENTS = 40  # The most similar of those. Each costs a gallery search.


class EventReviewer:
    """Enrols the events in `store` with the gallery and the models of `recognizer`."""

    def __init__(self, recognizer: Recognizer, store: EventStore, gallery_editor: GalleryEditor) -> None:
        self._recognizer, self._store, self._gallery_editor = recognizer, store, gallery_editor
        self._editor = EventEditor(store)

    def confirm_events(self, refs: Sequence[str], name: str, options: EnrolmentOptions) -> Enrolment:
        """Enrol the walks of `refs` under `name`, all or none. See `Gait.confirm`."""
        events = {ref: self._store.get_event(ref) for ref in refs}
        tracks = {ref: self._load_required_track(ref, event) for ref, event in events.items()}
        network_labels = tracks[refs[0]].network_labels
        if any(retained.network_labels != network_labels for retained in tracks.values()):
            raise GaitError("these events were recorded with different segmenters or pose models")
        self._check_not_simultaneous(refs, name)
        inputs = [self._create_input(ref, events[ref].source, tracks[ref]) for ref in refs]

        moved_seconds = self._gallery_editor.move_event_walks(refs, name)  # Corrects earlier confirmations.
        result = confirm_tracks(self._recognizer, inputs, name, options, network_labels)
        with self._recognizer.gallery.read_transaction() as db:
            token = people.get_token(db, people.get_person_id(db, name))
        self._editor.mark_confirmed(refs, token)
        embeddings = {
            ref: embedded.create_probe(*embedded.usable).embedding
            for ref, embedded in zip(refs, inputs, strict=True)
        }
        return replace(
            result,
            added=result.added + len(moved_seconds),
            added_seconds=round(result.added_seconds + sum(moved_seconds), 2),
            already_enrolled=max(result.already_enrolled - len(moved_seconds), 0),
            relabelled=self._rescore_similar_events(embeddings, token),
        )

    def undo_reviews(self, refs: Sequence[str]) -> None:
        """Revert the latest review of each of `refs`. See `Gait.undo`."""
        statuses = {ref: self._store.get_event(ref).status for ref in refs}
        if unreviewed := [ref for ref in refs if statuses[ref] is None]:
            raise GaitError(f"event '{unreviewed[0]}' has not been reviewed, so there is nothing to undo")
        dismissed = [ref for ref in refs if statuses[ref] == "dismissed"]
        confirmed = [ref for ref in refs if statuses[ref] == "confirmed"]
        self._editor.restore_dismissed(dismissed)
        if confirmed:
            self._gallery_editor.withdraw_event_walks(confirmed)
        self._editor.reset_reviews([ref for ref in refs if ref not in dismissed])
        embeddings = {
            ref: retained.pooled_embedding
            for ref in confirmed
            if (retained := self._store.load_track(ref))
            and retained.model_hash == self._recognizer.context.model.hash
        }
        if embeddings:  # The withdrawn walks may have changed the candidates of similar events.
            self._rescore_similar_events(embeddings, None)

    def _load_required_track(self, ref: str, event: StoredEvent) -> RetainedTrack:
        if retained := self._store.load_track(ref):
            return retained
        if event.event == "unusable":
            raise GaitError(f"event '{ref}' has no usable walk to enrol ({event.reason})")
        if event.status == "dismissed":
            raise GaitError(f"event '{ref}' was dismissed, so its walks are deleted")
        raise GaitError(
            f"the walks of event '{ref}' are not retained: the cache was disabled, cleared or full, or "
            "somebody has been forgotten since"
        )

    def _check_not_simultaneous(self, refs: Sequence[str], name: str) -> None:
        """Raise `UsageError` if `name` would get the walks of two events that were in view together."""
        with self._recognizer.gallery.read_transaction() as db:
            enrolled_walks = people.list_walks(db, name) if people.find_person_id(db, name) else []
        claimed_refs = {*refs, *(walk.ref for walk in enrolled_walks)}
        for ref in refs:
            if others := claimed_refs.intersection(self._editor.list_simultaneous_events(ref)):
                raise UsageError(
                    f"events '{ref}' and '{others.pop()}' were in view together, so they cannot both be "
                    f"'{name}'; nothing was stored"
                )

    def _create_input(self, ref: str, source: str, retained: RetainedTrack) -> EmbeddedInput:
        """Return `retained` as an input. It is embedded again only if the gait model has changed."""
        track = replace(retained.track, number=1)
        embedded = EmbeddedInput(
            video=people.format_event_label(ref, source),
            segmenter_type=retained.segmenter_type,
            perception=PerceptionResult(
                content_hash=people.EVENT_CONTENT_PREFIX + ref,
                cache_key=None,
                seconds=track.end,
                tracks=[track],
            ),
        )
        if retained.model_hash != self._recognizer.context.model.hash:
            return self._recognizer.extractor.add_embeddings(embedded, perturb=True)
        perturbed = {} if retained.perturbed_embeddings is None else {1: retained.perturbed_embeddings}
        return replace(embedded, embeddings={1: retained.embeddings}, perturbed_embeddings=perturbed)

    def _rescore_similar_events(self, embeddings: dict[str, np.ndarray], token: str | None) -> list[str]:
        """Search the gallery again with the pending events that are most similar to `embeddings`.

        Args:
            embeddings: The pooled embeddings of the reviewed events, by reference.
            token: The person to whom an event is relabelled if it now matches them. Nothing is enrolled.

        Returns:
            The references of the relabelled events.
        """
        pending = self._editor.list_pending_embeddings(
            self._recognizer.context.model.hash, MAX_COMPARED_EVENTS
        )
        if not pending:
            return []
        pending_refs, reviewed_refs = list(pending), list(embeddings)
        pending_embeddings = np.frombuffer(b"".join(pending.values()), "<f4").reshape(len(pending), -1)
        cosines = pending_embeddings @ np.stack(list(embeddings.values())).T
        results = []
        for index in np.argsort(-cosines.max(axis=1))[:MAX_RESCORED_EVENTS]:
            ref, nearest_ref = pending_refs[index], reviewed_refs[cosines[index].argmax()]
            if retained := self._store.load_track(ref):
                results.append((ref, nearest_ref, *self._search_gallery(ref, retained)))
        results.sort(key=lambda result: -result[2].hits[0].z if result[2].hits else 0)

        relabelled = []
        with self._store.transaction():
            for ref, nearest_ref, ranking, decision in results:
                top = ranking.hits[0] if ranking.hits else None
                is_plausible = bool(decision.name or self._recognizer.select_candidate(ranking, decision))
                candidate = top.person.token if top and is_plausible else None
                score = round(top.score, 4) if top else None
                fields: dict[str, object] = {"score": score, "threshold": decision.rounded_threshold}
                if candidate and candidate in self._editor.list_simultaneous_events(ref).values():
                    candidate, fields["reason"] = None, "the best candidate was in view at the same time"
                elif decision.message:
                    fields["reason"] = decision.message
                is_match = bool(decision.name and candidate and candidate == token)
                if self._editor.record_score(ref, fields, candidate, nearest_ref if is_match else None):
                    relabelled += [ref] * is_match
        logger.info("scored %d pending events again and relabelled %d", len(results), len(relabelled))
        return relabelled

    def _search_gallery(self, ref: str, retained: RetainedTrack) -> tuple[Ranking, MatchDecision]:
        """Search with the event `ref`, at the rate and with the camera aggregate of its source."""
        source = self._store.get_event(ref).source
        embedded, model = self._create_input(ref, source, retained), self._recognizer.context.model
        perturbed = retained.perturbed_embeddings
        recognizer = self._recognizer.copy_with_rate(
            retained.false_name_rate or self._recognizer.false_name_rate
        )
        recognizer.camera = CameraReference(self._store, source, model)
        ranking = recognizer.rank_candidates(
            embedded.create_probe(*embedded.usable),
            lambda: model.embed_perturbed_walks(retained.track.walks) if perturbed is None else perturbed,
        )
        return ranking, recognizer.decide_matches([ranking])[0]
