"""Gallery and history operations that need no network. Importing this module does not import NumPy."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex

import gaitcli
from gaitcli.cache import Cache
from gaitcli.errors import UsageError
from gaitcli.events.editing import EventEditor
from gaitcli.events.queries import EventFilter, TimeLimit, normalize_ref, parse_time_limit
from gaitcli.events.records import StoredEvent
from gaitcli.events.retention import open_cache
from gaitcli.events.store import EventStore
from gaitcli.gallery import people
from gaitcli.gallery.database import Gallery
from gaitcli.gallery.people import Person as Person
from gaitcli.gallery.people import WalkRecord as WalkRecord
from gaitcli.gallery.people import normalize_name as normalize_name

if TYPE_CHECKING:
    from gaitcli.gallery.editing import GalleryEditor
    from gaitcli.gallery.walks import SourcedWalk
    from gaitcli.recognition.embed import GaitModel

StrPath = str | os.PathLike[str]

MAX_SQLITE_INTEGER = 2**63 - 1
EVENT_PAGE_SIZE = 2000


class GalleryManager:
    """Lists, edits, exports and imports the people in a gallery, and lists and edits its events.

    A method that takes the name of an enrolled person raises GaitError if nobody has that name.

    Args:
        gallery: The path of the gallery file. None selects the default gallery.
        salvage: Whether to open the gallery even if part of it is corrupt.
    """

    def __init__(self, gallery: StrPath | None = None, *, salvage: bool = False) -> None:
        self.gallery = Gallery(validate_path("gallery", gallery), salvage=salvage)

    @cached_property
    def cache(self) -> Cache:
        """The cache of intermediate results."""
        return open_cache()

    @cached_property
    def events(self) -> EventStore:
        """The store of this gallery's stream events."""
        return EventStore(self.gallery)

    @property
    def _editor(self) -> GalleryEditor:
        from gaitcli.gallery.editing import GalleryEditor

        return GalleryEditor(self.gallery, self.cache, EventEditor(self.events))

    def enforce_retention(self) -> None:
        """Delete expired events and cache entries. Calls within 30 seconds of the last do nothing."""
        self.events.enforce_retention()

    def people(self) -> list[Person]:
        """Return everyone who is enrolled, including people whose enrolment has expired."""
        with self.gallery.read_transaction() as db:
            return people.list_people(db)

    def list_walks(self, name: str) -> list[WalkRecord]:
        """Return the enrolled walks of the person `name`."""
        with self.gallery.read_transaction() as db:
            return people.list_walks(db, name)

    def load_walk(self, name: str, walk: int) -> gaitcli.Walk:
        """Return the silhouettes and keypoints of walk number `walk` of the person `name`."""
        from gaitcli.gallery.walks import load_walk

        with self.gallery.read_transaction() as db:
            return load_walk(db, people.get_walk_id(db, name, _validate_integer("walk", walk)))

    def score_walks(self, name: str) -> list[gaitcli.WalkScore]:
        """Return how well each walk of `name` fits their others, outliers first. No network runs."""
        from gaitcli.api.walk_outliers import score_walks

        model = self._load_model()
        with self.gallery.read_transaction() as db:
            return score_walks(db, model, name)

    def resolve_name(self, name: str) -> str:
        """Return the stored spelling of `name`."""
        with self.gallery.read_transaction() as db:
            return people.get_name(db, people.get_person_id(db, name))

    def is_enrolled(self, name: str) -> bool:
        """Return whether a person has the name `name`."""
        with self.gallery.read_transaction() as db:
            return people.find_person_id(db, name) is not None

    def check_not_empty(self) -> None:
        """Raise GaitError if nobody is enrolled."""
        with self.gallery.read_transaction() as db:
            if not people.count_people(db):
                raise self.gallery.create_empty_error()

    def rename(self, old: str, new: str) -> None:
        """Change the name `old` to `new`. Raises GaitError if `new` is in use."""
        people.rename_person(self.gallery, old, new)

    def move(self, name: str, walk: int, to: str) -> int:
        """Reassign walk number `walk` from `name` to `to`, who may be new, and return its new number."""
        return self._editor.move_walk(name, _validate_integer("walk", walk), to)

    def forget(self, name: str, walk: int | None = None) -> int:
        """Erase the person `name`, or only their walk number `walk`, and return the erased walk count.

        Erasing a person also erases their events, and every retained walk that is attributed to nobody.
        """
        return self._editor.forget_person(name, None if walk is None else _validate_integer("walk", walk))

    def resume_forget(self, name: str, walk: int | None = None) -> bool:
        """Finish an interrupted `forget`. Return True if that leaves `forget(name, walk)` nothing to do."""
        walk_number = None if walk is None else _validate_integer("walk", walk)
        return self._editor.resume_interrupted_forget(name, walk_number)

    def export(self, target: StrPath, name: str | None = None) -> gaitcli.TransferSummary:
        """Write everyone, or only the person `name`, to the zip file `target`, and return the counts."""
        from gaitcli.gallery.transfer import export_gallery

        return export_gallery(self.gallery, Path(validate_path("target", target) or ""), name)

    def restore(self, source: StrPath, *, merge: bool = False) -> gaitcli.TransferSummary:
        """Add the people in the export `source` and return the counts.

        A name that is already enrolled gains the export's walks if both come from one enrolment, if their
        gaits match, or if `merge` is true.

        Raises:
            InputError: `source` is corrupt.
            GaitError: A name in `source` may belong to a different enrolled person.
        """
        from gaitcli.gallery.transfer import import_gallery

        path = Path(validate_path("source", source) or "")
        return import_gallery(self.gallery, path, None if merge else self._is_same_person)

    def list_events(
        self,
        *,
        since: TimeLimit = None,
        until: TimeLimit = None,
        who: str | None = None,
        source: str | None = None,
        pending: bool = False,
        limit: int | None = None,
        before: str | None = None,
    ) -> list[StoredEvent]:
        """Return the stored events of tracks, oldest first.

        Args:
            since: The earliest time: a datetime, a date, or text such as "2h", "today" or "2030-06-30".
            until: The time before which the events must lie, in the same forms.
            who: The person to whom the events are attributed.
            source: The name of the stream.
            pending: Whether to return only the events that await review.
            limit: Return only this many of the latest events.
            before: The `cursor` of an event, to return the page that precedes it.
        """
        event_filter = replace(self._create_event_filter(since, until, who, source, pending), before=before)
        return self.events.list_events(
            event_filter, None if limit is None else _validate_integer("limit", limit)
        )

    def iter_events(
        self,
        *,
        since: TimeLimit = None,
        until: TimeLimit = None,
        who: str | None = None,
        source: str | None = None,
        pending: bool = False,
    ) -> Iterator[StoredEvent]:
        """Yield the result of `list_events` page by page, so that a slow consumer does not block writers."""
        event_filter = self._create_event_filter(since, until, who, source, pending)
        while page := self.events.list_events(event_filter, EVENT_PAGE_SIZE, oldest=True):
            yield from page
            event_filter = replace(event_filter, after=page[-1].cursor)

    def count_events(
        self,
        *,
        since: TimeLimit = None,
        until: TimeLimit = None,
        who: str | None = None,
        source: str | None = None,
        pending: bool = False,
    ) -> int:
        """Return the number of events that `list_events` would return."""
        return self.events.count_events(self._create_event_filter(since, until, who, source, pending))

    def dismiss(self, ref: str | Iterable[str], *, undo_seconds: float = 0) -> int:
        """Delete the walks and thumbnails of one event or several, and return the number of events.

        They stay in the history. With `undo_seconds`, the data is hidden at once and deleted after that time,
        until which `Gait.undo` restores it.

        Raises:
            GaitError: An event is unknown. None is then dismissed.
        """
        if not isinstance(undo_seconds, int | float) or not 0 <= undo_seconds < math.inf:
            raise UsageError(f"undo_seconds must be a non-negative number, got {undo_seconds!r}")
        refs = validate_refs(ref)
        EventEditor(self.events).dismiss_events(refs, undo_seconds)
        return len(refs)

    def relabel(self, ref: str, name: str | None) -> None:
        """Attribute the event `ref` to the enrolled person `name`, or to nobody, without enrolling it.

        If the event was confirmed for somebody else, its walks are removed from the gallery.
        """
        event, token, editor = self.events.get_event(ref), self._get_token(name), EventEditor(self.events)
        refs = validate_refs(ref)
        if event.status == "confirmed":
            if name is not None and event.id == normalize_name(name):
                return
            self._editor.withdraw_event_walks(refs)
            editor.reset_reviews(refs)
        editor.mark_corrected(ref, token)

    def _get_token(self, name: str | None) -> str | None:
        if name is None:
            return None
        with Gallery(self.gallery.path, salvage=True).read_transaction() as db:  # Skips the integrity check.
            return people.get_token(db, people.get_person_id(db, name))

    def _create_event_filter(
        self, since: TimeLimit, until: TimeLimit, who: str | None, source: str | None, pending: bool
    ) -> EventFilter:
        return EventFilter(
            since=parse_time_limit("since", since),
            until=parse_time_limit("until", until),
            token=self._get_token(who),
            source=None if source is None else str(source),
            pending=bool(pending),
        )

    def _is_same_person(self, enrolled: list[SourcedWalk], imported: list[SourcedWalk]) -> bool:
        from gaitcli.api.import_verification import is_same_person

        return is_same_person(self._load_model(), enrolled, imported)

    def _load_model(self) -> GaitModel:
        """Return the gait model, whose network loads on first use. `Gait` returns its own."""
        from gaitcli.recognition.embed import GaitModel

        return GaitModel()


def validate_path(parameter: str, value: object) -> str | None:
    """Return `value` as a string or None. Raises UsageError, naming `parameter`, for any other type."""
    if not isinstance(value, str | os.PathLike | None):
        raise UsageError(f"{parameter} must be a string or a path, got {type(value).__name__}")
    return None if value is None else os.fspath(value)


def validate_refs(ref: str | Iterable[str]) -> list[str]:
    """Return the distinct event references in `ref`, which is one or several. Raises UsageError for none."""
    refs = list(ref) if isinstance(ref, Iterable) and not isinstance(ref, str) else [ref]
    if not refs or not all(isinstance(item, str) for item in refs):
        raise UsageError(f"ref must be an event's reference or a non-empty list of them, got {ref!r}")
    return list(dict.fromkeys(map(normalize_ref, refs)))


def _validate_integer(parameter: str, value: object) -> int:
    if not isinstance(value, SupportsIndex) or not 0 <= value.__index__() <= MAX_SQLITE_INTEGER:
        message = f"{parameter} must be a non-negative 64-bit integer, got {value!r}"
        raise UsageError(message, parameters=(parameter,))
    return value.__index__()
