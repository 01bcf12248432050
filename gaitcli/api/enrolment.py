"""Enrols people from one or more inputs in a single gallery transaction."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from gaitcli.api import enrolment_checks
from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.enrolment_checks import IdentityConflict, PendingEnrolment
from gaitcli.api.recognizer import Recognizer
from gaitcli.api.sources import Source, get_error_reason, get_source_label, redact_source
from gaitcli.api.track_selection import (
    TrackAmbiguity,
    WhichTrack,
    find_renumbered_track,
    find_track_ambiguity,
    get_usable_track,
)
from gaitcli.api.walk_outliers import score_walks
from gaitcli.cache import UNATTRIBUTED_TAG
from gaitcli.errors import InputError, UsageError
from gaitcli.gallery import people, walks
from gaitcli.gallery.eviction import evict_redundant_walks
from gaitcli.perception.results import has_concurrent_tracks
from gaitcli.walk import USER_MASK_TYPE

logger = logging.getLogger(__name__)

ADVICE_WALK_COUNT = 50  # Advice is based on this many of a person's latest walks.

TrackSelection = Mapping[str, Mapping[int, str]]  # Names by track number, by input label.


class AddedWalk(NamedTuple):
    """The input (`video`) and the duration of a walk that an enrolment stored."""

    video: str
    seconds: float


@dataclass(frozen=True)
class EnrolmentOptions:
    """The validated `consent`, `expires` and `force` arguments of `Gait.enroll`."""

    consent: str | None
    expires: date | None
    force: bool

    def __post_init__(self) -> None:
        if not isinstance(self.consent, str | None):
            raise UsageError(f"consent must be a string or None, got {self.consent!r}")
        if not isinstance(self.expires, date | None):
            raise UsageError(f"expires must be datetime.date or None, got {self.expires!r}")
        people.normalize_consent(self.consent or "")


@dataclass(frozen=True, kw_only=True)
class Enrolment:
    """The result of enrolling one person.

    Attributes:
        person: The person as now stored, including earlier walks.
        added: The number of walks added.
        added_seconds: Their total duration.
        already_enrolled: The number of walks that were skipped as duplicates.
        failed: For each input that produced no walk, the reason.
        warnings: Problems with the inputs or the enrolment.
        advice: Suggestions for further recordings.
        walk_numbers: The numbers of the added walks, as `Gait.move` and `Gait.forget` take them.
        outlier_walks: Those of `walk_numbers` that are unlike the person's earlier walks.
        relabelled: After a confirmation, the references of the pending events that now match.
        conflicts: Whether a warning says that the walks may show a different person.
    """

    person: people.Person
    added: int
    added_seconds: float
    already_enrolled: int
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    walk_numbers: list[int] = field(default_factory=list)
    outlier_walks: list[int] = field(default_factory=list)
    relabelled: list[str] = field(default_factory=list)
    conflicts: bool = field(default=False, repr=False)


def select_tracks(
    recognizer: Recognizer,
    sources: Sequence[Source],
    name: str | None,
    selection: TrackSelection,
    all_tracks: bool,
    silhouettes: bool,
    fps: float | None,
) -> tuple[list[PendingEnrolment], dict[str, str]]:
    """Process `sources` and assign their tracks to names. See `Gait.enroll_selected` for the other arguments.

    Returns:
        The tracks to enrol, and the reason for each input that produced none.

    Raises:
        UsageError: The arguments are inconsistent.
        WhichTrack: An input that is not in `selection` may show several people, or a selected number denoted
            another track in a search.
        InputError: No input contains a usable walk.
    """
    if not sources:
        raise UsageError("videos is empty: provide at least one input to enrol")
    if selection and all_tracks:
        raise UsageError("tracks and all_tracks are mutually exclusive", parameters=("tracks", "all_tracks"))
    if name is None and any(get_source_label(source) not in selection for source in sources):
        raise UsageError("provide a name, or a named track for each input", parameters=("name", "tracks"))
    requested_names = {name}.union(*(names.values() for names in selection.values()))
    with recognizer.gallery.read_transaction() as db:
        for requested_name in requested_names:
            if requested_name is not None and not people.find_person_id(db, requested_name):
                people.check_new_name(db, requested_name)

    pending_enrolments: list[PendingEnrolment] = []
    ambiguities, failed = [], {}
    error_parameters: set[str] = set()
    for source in sources:
        label = get_source_label(source)
        try:
            extractor = recognizer.extractor
            search_tracks = (
                extractor.load_search_tracks(source, silhouettes, fps) if label in selection else []
            )
            embedded = extractor.extract_features(source, silhouettes, fps, perturb=True)
            if embedded.error:
                message = "; ".join([embedded.error, *embedded.perception.notes])
                raise InputError(message, parameters=embedded.error_parameters)
            if reason := find_renumbered_track(embedded, search_tracks, selection.get(label, ())):
                raise WhichTrack([TrackAmbiguity(reading=embedded, why=reason)])
            names = selection.get(label) or {track.number: str(name) for track in embedded.usable}
            tracks_by_name = defaultdict(list)
            for number in sorted(names):
                track = get_usable_track(embedded, number)
                tracks_by_name[people.normalize_name(names[number])].append(track)
        except InputError as error:
            failed[redact_source(label)] = get_error_reason(error, label)
            error_parameters.update(error.parameters)
            continue
        if len(names) < len(embedded.usable):
            recognizer.tag_input(embedded, UNATTRIBUTED_TAG)
        for track_name, tracks in tracks_by_name.items():
            pending_enrolments.append(PendingEnrolment(name=track_name, embedded=embedded, tracks=tracks))
        if label not in selection and (not all_tracks or has_concurrent_tracks(embedded.usable)):
            calibration = recognizer.context.model.get_calibration(embedded.segmenter_type)
            if reason := find_track_ambiguity(embedded, calibration):
                ambiguities.append(TrackAmbiguity(reading=embedded, why=reason))
    if ambiguities:
        raise WhichTrack(ambiguities)
    if not pending_enrolments:
        message = "\n".join(f"{video}: {reason}" for video, reason in failed.items())
        raise InputError(message, parameters=sorted(error_parameters))
    return pending_enrolments, failed


def confirm_tracks(
    recognizer: Recognizer,
    inputs: Sequence[EmbeddedInput],
    name: str,
    options: EnrolmentOptions,
    network_labels: dict[str, str] | None,
) -> Enrolment:
    """Enrol `inputs`, each the embedded track of one event, under `name`. See `commit_enrolments`."""
    pending_enrolments = [PendingEnrolment(name=name, embedded=item, tracks=item.usable) for item in inputs]
    return commit_enrolments(recognizer, pending_enrolments, options, {}, network_labels)[0]


def commit_enrolments(
    recognizer: Recognizer,
    pending_enrolments: Sequence[PendingEnrolment],
    options: EnrolmentOptions,
    failed: dict[str, str],
    network_labels: dict[str, str] | None = None,
) -> list[Enrolment]:
    """Check `pending_enrolments` against the gallery, and store all of them or none.

    Args:
        recognizer: Provides the gallery and the models.
        pending_enrolments: The tracks to store.
        options: The consent note, the expiry date and whether to ignore identity conflicts.
        failed: Copied to `Enrolment.failed`.
        network_labels: The perception networks that produced the walks, if not those of `recognizer`.

    Returns:
        One result for each name, in order of first occurrence.

    Raises:
        UsageError: Two tracks that are visible at the same time have the same name.
        SomebodyElse: A track, or one of its walks, matches a different enrolled person.
    """
    by_name: dict[str, list[PendingEnrolment]] = {}
    for pending in pending_enrolments:
        if has_concurrent_tracks(pending.tracks):
            raise _create_concurrent_tracks_error(pending)
        by_name.setdefault(pending.name, []).append(pending)
    conflicts: list[IdentityConflict] = []
    for pending in pending_enrolments:
        conflicts += enrolment_checks.find_identity_conflicts(recognizer, pending, options.force)

    with recognizer.gallery.write_transaction() as db:
        if any(pending.embedded.segmenter_type != USER_MASK_TYPE for pending in pending_enrolments):
            walks.pin_perception_settings(db, network_labels or recognizer.context.network_labels)
        added = {name: _store_walks(db, recognizer, inputs, options) for name, inputs in by_name.items()}
        scores = {name: score_walks(db, recognizer.context.model, name, added[name]) for name in by_name}
        conflicts = [conflict for conflict in conflicts if not _were_visible_together(db, conflict)]
        stored_people = {name: people.list_people(db, name)[0] for name in by_name}
        recent_walks = {name: walks.load_latest_walks(db, name, ADVICE_WALK_COUNT) for name in by_name}
    logger.info("stored %d walks of %d people", sum(map(len, added.values())), len(by_name))

    enrolments = []
    for name, inputs in by_name.items():
        person, embedded_inputs = stored_people[name], [pending.embedded for pending in inputs]
        warnings = [f"{item.video}: {note}" for item in embedded_inputs for note in item.perception.notes]
        by_other_name = {item.other_name: item.warning for item in conflicts if item.pending.name == name}
        outliers = enrolment_checks.find_outlier_inputs(inputs, recognizer.context.model.get_calibration)
        outlier_walks = [walk for walk in scores[name] if walk.is_outlier and walk.number in added[name]]
        outliers += [
            f"{added[name][walk.number].video} is stored as walk {walk.number}, but is unlike the earlier "
            f"walks of '{name}' (score {walk.score:.2f}); unless clothing or view explains that, forget or "
            "move it"
            for walk in outlier_walks
        ]
        warnings += [*by_other_name.values(), *outliers]
        if person.expired:
            warnings.append(f"'{name}' expired on {person.expires} and is not matched until that is renewed")
        walk_count = sum(len(track.walks) for pending in inputs for track in pending.tracks)
        enrolment = Enrolment(
            person=person,
            added=len(added[name]),
            added_seconds=round(sum(walk.seconds for walk in added[name].values()), 2),
            already_enrolled=walk_count - len(added[name]),
            failed=failed,
            warnings=warnings,
            advice=enrolment_checks.generate_advice(recent_walks[name], person.seconds),
            walk_numbers=list(added[name]),
            outlier_walks=sorted(walk.number for walk in outlier_walks),
            conflicts=bool(by_other_name or outliers),
        )
        enrolments.append(enrolment)
    return enrolments


def _store_walks(
    db: Connection, recognizer: Recognizer, inputs: list[PendingEnrolment], options: EnrolmentOptions
) -> dict[int, AddedWalk]:
    """Store one person's `inputs`, and return the walks that were new, by number."""
    person_id = people.get_or_add_person(db, inputs[0].name)
    people.record_consent(db, person_id, options.consent, options.expires)
    embeddings_by_id: dict[int, np.ndarray] = {}
    added = {}
    for pending in inputs:
        recognizer.tag_input(pending.embedded, people.get_token(db, person_id))  # Even if it adds no walk.
        for track in pending.tracks:
            embeddings = pending.embedded.embeddings[track.number]
            for sourced_walk, embedding in zip(pending.create_sourced_walks(track), embeddings, strict=True):
                number = walks.get_next_walk_number(db, person_id)
                if (walk_id := walks.add_walk(db, person_id, sourced_walk, number)) is None:
                    continue
                if person_id in walks.find_co_occurring_people(db, sourced_walk):
                    raise _create_concurrent_tracks_error(pending)
                embeddings_by_id[walk_id] = embedding
                added[number] = AddedWalk(pending.embedded.video, sourced_walk.walk.seconds)
    walks.add_embeddings(db, recognizer.context.model.hash, embeddings_by_id)
    evict_redundant_walks(db, person_id, recognizer.context.model.hash)
    return added


def _were_visible_together(db: Connection, conflict: IdentityConflict) -> bool:
    """Return whether the matched person was enrolled from the same frames, which proves that they differ."""
    other_id = people.find_person_id(db, conflict.other_name)
    sourced_walks = conflict.pending.create_sourced_walks(conflict.track)
    return any(other_id in walks.find_co_occurring_people(db, walk) for walk in sourced_walks)


def _create_concurrent_tracks_error(pending: PendingEnrolment) -> UsageError:
    return UsageError(
        f"{pending.embedded.video}: two people who are in view together cannot both be '{pending.name}'. "
        "Nothing was stored: give each track its own name",
        parameters=("tracks",),
    )
