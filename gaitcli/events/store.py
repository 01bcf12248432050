"""`EventStore`: writes events with their outbox rows, and reads the history."""

import json
import logging
import math
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from sqlite3 import Connection, Row
from typing import TYPE_CHECKING, Any, Protocol

from gaitcli.config.document import get_default_config_path
from gaitcli.database import Database, get_setting, set_setting
from gaitcli.events import queries, retention
from gaitcli.events.database import (
    EVENT_STORE_FORMAT,
    IS_TRACK_EVENT,
    delete_attachments,
    get_store_path,
    hash_token,
)
from gaitcli.events.queries import EventFilter, get_event_row, select_rows
from gaitcli.events.records import Event, OutboxEntry, StoredEvent
from gaitcli.files import get_data_directory
from gaitcli.gallery import people
from gaitcli.gallery.database import Gallery

if TYPE_CHECKING:
    from gaitcli.events.retained_track import RetainedTrack
    from gaitcli.perception.results import Track

logger = logging.getLogger(__name__)

RETENTION_INTERVAL_SECONDS = 30
MAX_TRAJECTORY_ROWS = 32
_COLUMN_FIELDS = ("event", "source", "ref", "id", "candidate")  # The others are stored as JSON in `fields`.


class TokenizedPerson(Protocol):
    """An enrolled person, such as `recognition.decision.EnrolledPerson`."""

    @property
    def name(self) -> str:
        """The person's name."""

    @property
    def token(self) -> str:
        """The person's gallery token."""


class EventStore:
    """The events of `gallery`. Any number of threads and processes can use the store at once.

    `forget` locks the gallery and then the store, so no method reads the gallery inside a store transaction.

    Attributes:
        database: The SQLite file. Its transactions raise `EventStoreError`.
        sinks: The sinks for which an event gets outbox rows by default.
    """

    def __init__(self, gallery: Gallery) -> None:
        self.database = Database(get_store_path(gallery.path), EVENT_STORE_FORMAT)
        self.sinks: tuple[str, ...] = ()
        self._gallery = Gallery(gallery.path, salvage=True)  # Names are readable without an integrity check.
        self._thread_state = threading.local()
        self._last_retention_time = -math.inf
        self._retention_failures: list[str] = []

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commit all of this thread's writes in the block together. Other threads wait until it ends."""
        if db := getattr(self._thread_state, "db", None):
            yield db
            return
        self.enforce_retention()
        try:
            with self.database.write_transaction() as self._thread_state.db:
                yield self._thread_state.db
        finally:
            self._thread_state.db = None

    @contextmanager
    def read_transaction(self) -> Iterator[Connection]:
        """Yield a connection with a consistent view, which includes this thread's open `transaction`."""
        if db := getattr(self._thread_state, "db", None):
            yield db
            return
        self.enforce_retention()
        with self.database.read_transaction() as db:
            yield db

    def enforce_retention(self) -> None:
        """Delete expired events and cache entries, unless that was done in `RETENTION_INTERVAL_SECONDS`.

        A failure is logged once and not raised.
        """
        if time.monotonic() - self._last_retention_time < RETENTION_INTERVAL_SECONDS:
            return
        self._last_retention_time = time.monotonic()
        failures = retention.delete_expired_data([self.database.path])
        if failures and failures != self._retention_failures:
            logger.warning("expired events were not deleted: %s", failures[0])
        self._retention_failures = failures

    def set_retention_days(self, days: float | None) -> None:
        """Record `days` from a configuration file outside `GAIT_HOME`, which other commands do not read."""
        with self.database.write_transaction() as db:
            if days is None or get_default_config_path() == get_data_directory() / "gait.toml":
                db.execute("DELETE FROM settings WHERE name = ?", [retention.RETENTION_SETTING])
            else:
                set_setting(db, retention.RETENTION_SETTING, str(days))

    def get_erasure_count(self) -> int:
        """Return how many people have been forgotten. A writer reads it before it starts to collect data."""
        if not self.database.size:
            with self.transaction():  # `forget` skips a store that does not exist.
                return 0
        with self.read_transaction() as db:
            return db.execute("SELECT coalesce(max(id), 0) FROM erasures").fetchone()[0]

    def add_event(
        self,
        event: Event,
        *,
        top_person: TokenizedPerson | None = None,
        track: Track | None = None,
        epoch: float = 0.0,
        recording_id: str | None = None,
        retained: RetainedTrack | None = None,
        thumbnail: bytes | None = None,
        erasure_count: int | None = None,
        sinks: Sequence[str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Event | None:
        """Store `event`, its attachments and its outbox rows in one transaction.

        Args:
            event: The event. A "source" event is stored only if there are sinks.
            top_person: The top candidate. Required if `event.id` or `event.candidate` is set.
            track: The event's track, whose time span shows which events were in view together.
            epoch: The Unix time at which the time of `track` was 0.
            recording_id: Identifies recorded footage that may be read again. See `find_replayed_event`.
            retained: The walks and embeddings for `Gait.confirm`.
            thumbnail: A JPEG image.
            erasure_count: `get_erasure_count` when the track opened. If somebody was forgotten since then,
                an unnamed track may show them, so `retained` and `thumbnail` are discarded.
            sinks: The sinks to deliver the event to. The default is `self.sinks`.
            context: JSON values for `OutboxEntry.context`.

        Returns:
            The event to publish. None if its `ref` is already stored or its person has been forgotten.
        """
        if event.event == "source" and not (self.sinks if sinks is None else sinks):
            return event
        with self.transaction() as db:
            erased_hashes = _list_erased_hashes(db, erasure_count)
            event, columns = _create_columns(event, top_person, erased_hashes)
            if event.id and not columns["matched"]:
                return None
            columns |= {"stored": time.time(), "person": columns["matched"], "recording_id": recording_id}
            query = f"""INSERT INTO events ({", ".join(columns)}) VALUES ({", ".join("?" * len(columns))})
                ON CONFLICT (ref) DO NOTHING RETURNING id"""
            if not (rows := db.execute(query, list(columns.values())).fetchall()):
                return None
            ((event_id,),) = rows
            _store_trajectory(db, event_id, track, epoch)
            if event.id or not erased_hashes:
                _store_attachments(db, event_id, retained, thumbnail)
            self._enqueue_event(db, event_id, sinks, context)
        return event

    def update_event(
        self,
        ref: str,
        *,
        track: Track | None = None,
        epoch: float = 0.0,
        retained: RetainedTrack | None = None,
        thumbnail: bytes | None = None,
        erasure_count: int | None = None,
        thumbnail_box: list[int] | None = None,
        zones: list[str] | None = None,
    ) -> None:
        """Replace the snapshot that was stored with the event `ref` by its complete track.

        Nothing is delivered, and an event that was erased or reviewed meanwhile is not changed. None keeps a
        stored value. See `add_event` and `Event` for the arguments.
        """
        with self.transaction() as db:
            if not (row := _find_unreviewed_row(db, ref)):
                return
            _store_trajectory(db, row["id"], track, epoch)
            fields = {"thumbnail_box": thumbnail_box, "zones": zones}
            fields = json.loads(row["fields"]) | {name: value for name, value in fields.items() if value}
            db.execute("UPDATE events SET fields = ? WHERE id = ?", [json.dumps(fields), row["id"]])
            if row["person"] or not _list_erased_hashes(db, erasure_count):
                _store_attachments(db, row["id"], retained, thumbnail)

    def revise_event(
        self,
        event: Event,
        *,
        top_person: TokenizedPerson | None = None,
        erasure_count: int | None = None,
        sinks: Sequence[str] | None = None,
    ) -> Event | None:
        """Replace the outcome of the stored event `event.ref`, and deliver it again. See `add_event`.

        Returns:
            The event to publish, or None if the stored one was erased or reviewed meanwhile.
        """
        with self.transaction() as db:
            erased_hashes = _list_erased_hashes(db, erasure_count)
            event, columns = _create_columns(event, top_person, erased_hashes)
            if not (row := _find_unreviewed_row(db, event.ref)) or (event.id and not columns["matched"]):
                return None
            query = """UPDATE events SET kind = :kind, time = :time, matched = :matched, person = :matched,
                candidate = :candidate, fields = :fields, rescored_fields = NULL WHERE ref = :ref"""
            db.execute(query, columns)
            if erased_hashes and not event.id:
                delete_attachments(db, "id = ?", [row["id"]])
            self._enqueue_event(db, row["id"], sinks, None)
        return event

    def find_replayed_event(
        self, recording_id: str, track: Track, epoch: float, excluded_refs: Collection[str] = ()
    ) -> StoredEvent | None:
        """Return the event of `recording_id` that has the trajectory of `track` at the same Unix times.

        A restart can begin a track at another frame, so only the shared time span is compared. The events
        `excluded_refs` are skipped.
        """
        from gaitcli.perception.boxes import MIN_SAME_PATH_IOU, compute_path_iou

        start, end = epoch + track.start, epoch + track.last_frame_time
        query = "SELECT * FROM events WHERE recording_id = ? AND last_seen >= ? AND first_seen <= ?"
        with self.read_transaction() as db:
            rows = select_rows(db, query, [recording_id, start, end])
        for row in (row for row in rows if row["ref"] not in excluded_refs):
            path = [
                [seconds + row["first_seen"] - epoch, *box] for seconds, *box in json.loads(row["trajectory"])
            ]
            if compute_path_iou(path, track.path) >= MIN_SAME_PATH_IOU:
                return queries.create_stored_event(row, self._load_names([row]))
        return None

    def list_outbox(self, sink: str, limit: int = 100) -> list[OutboxEntry]:
        """Return the oldest `limit` events that `sink` has not acknowledged, without any later review."""
        query = """SELECT outbox.id AS entry_id, context, events.*
            FROM outbox JOIN events ON events.id = event WHERE sink = ? ORDER BY outbox.id LIMIT ?"""
        rows, names = self._select_with_names(query, [sink, limit])
        return [
            OutboxEntry(
                id=row["entry_id"],
                event=queries.create_published_event(row, names),
                context=json.loads(row["context"]),
            )
            for row in rows
        ]

    def acknowledge(self, entry_id: int) -> None:
        """Delete the outbox row `entry_id`, if it still exists."""
        with self.transaction() as db:
            db.execute("DELETE FROM outbox WHERE id = ?", [entry_id])

    def count_outbox(self, sink: str) -> int:
        """Return the number of events that `sink` has not acknowledged."""
        with self.read_transaction() as db:
            return db.execute("SELECT count(*) FROM outbox WHERE sink = ?", [sink]).fetchone()[0]

    def has_flag(self, name: str) -> bool:
        """Return whether `set_flag` has set `name`, in this run or an earlier one."""
        with self.read_transaction() as db:
            return get_setting(db, f"flag {name}") == "yes"

    def set_flag(self, name: str, is_set: bool) -> None:
        """Set or clear the flag `name`, with which a sink remembers a state across restarts."""
        with self.transaction() as db:
            set_setting(db, f"flag {name}", "yes" if is_set else "no")

    def get_source_state(self, source: str, key: str) -> bytes | None:
        """Return the value of `set_source_state`, or None if it is absent, expired or erased."""
        query = "SELECT value FROM source_state WHERE source = ? AND key = ?"
        with self.read_transaction() as db:
            row = db.execute(query, [people.replace_surrogates(source), key]).fetchone()
        return row and row[0]

    def set_source_state(self, source: str, key: str, value: bytes, erasure_count: int) -> bool:
        """Store `value`, which derives from the people seen by `source`, under `key`.

        Returns:
            False if somebody was forgotten since `get_erasure_count` returned `erasure_count`. Nothing is
            then stored, and the caller must discard its copy.
        """
        with self.transaction() as db:
            if _list_erased_hashes(db, erasure_count):
                return False
            row = [people.replace_surrogates(source), key, time.time(), value]
            db.execute("INSERT OR REPLACE INTO source_state VALUES (?, ?, ?, ?)", row)
        return True

    def list_events(
        self, event_filter: EventFilter, limit: int | None = None, oldest: bool = False
    ) -> list[StoredEvent]:
        """Return the latest, or the `oldest`, `limit` events of `event_filter` in chronological order."""
        condition, values = event_filter.build_condition()
        order = "time, id" if oldest else "time DESC, id DESC"
        query = f"SELECT * FROM events WHERE {condition} ORDER BY {order} LIMIT ?"
        rows, names = self._select_with_names(query, [*values, -1 if limit is None else limit])
        return [queries.create_stored_event(row, names) for row in (rows if oldest else reversed(rows))]

    def count_events(self, event_filter: EventFilter) -> int:
        """Return the number of events that satisfy `event_filter`."""
        condition, values = event_filter.build_condition()
        with self.read_transaction() as db:
            return db.execute(f"SELECT count(*) FROM events WHERE {condition}", values).fetchone()[0]

    def list_sources(self) -> list[str]:
        """Return the names of the sources in the history, in alphabetical order."""
        query = f"SELECT DISTINCT source FROM events WHERE {IS_TRACK_EVENT} ORDER BY source"
        with self.read_transaction() as db:
            return [source for (source,) in db.execute(query)]

    def get_last_seen(self) -> dict[str, StoredEvent]:
        """Return the latest event of each person in the history, by name."""
        query = """SELECT events.* FROM (SELECT DISTINCT person AS token FROM events WHERE person IS NOT NULL)
            JOIN events ON id = (SELECT id FROM events WHERE person = token ORDER BY time DESC LIMIT 1)"""
        rows, names = self._select_with_names(query, [])
        events = (queries.create_stored_event(row, names) for row in rows)
        return {event.id: event for event in events if event.id}

    def get_event(self, ref: str) -> StoredEvent:
        """Return the event `ref`, or raise `UnknownEventError`."""
        with self.read_transaction() as db:
            row = get_event_row(db, ref)
        return queries.create_stored_event(row, self._load_names([row]))

    def load_thumbnail(self, ref: str) -> bytes | None:
        """Return the JPEG thumbnail of the event `ref`, or None if there is none."""
        with self.read_transaction() as db:
            return _read_attachment(db, ref, "thumbnail")

    def load_track(self, ref: str) -> RetainedTrack | None:
        """Return the walks of the event `ref`, or None if none are retained."""
        from gaitcli.events.retained_track import RetainedTrack

        with self.read_transaction() as db:
            content = _read_attachment(db, ref, "track")
            return RetainedTrack.from_bytes(content) if content else None

    def _enqueue_event(
        self, db: Connection, event_id: int, sinks: Sequence[str] | None, context: Mapping[str, Any] | None
    ) -> None:
        values = [
            (sink, event_id, json.dumps(context or {})) for sink in (self.sinks if sinks is None else sinks)
        ]
        db.executemany("INSERT INTO outbox (sink, event, context) VALUES (?, ?, ?)", values)

    def _select_with_names(self, query: str, values: list[Any]) -> tuple[list[Row], dict[str, str]]:
        with self.read_transaction() as db:
            rows = select_rows(db, query, values)
        return rows, self._load_names(rows)

    def _load_names(self, rows: Iterable[Row]) -> dict[str, str]:
        """Return the current names of the people whom `rows` mention, by token."""
        tokens = {row[column] for row in rows for column in ("matched", "person", "candidate")} - {None}
        if not tokens:
            return {}
        with self._gallery.read_transaction() as db:
            return people.get_names_by_token(db, tokens)


def _list_erased_hashes(db: Connection, erasure_count: int | None) -> set[str]:
    """Return the token hashes of the people who were forgotten since `erasure_count`."""
    return {row[0] for row in db.execute("SELECT token_hash FROM erasures WHERE id > ?", [erasure_count])}


def _create_columns(
    event: Event, top_person: TokenizedPerson | None, erased_hashes: set[str]
) -> tuple[Event, dict[str, Any]]:
    """Return `event` without any mention of a forgotten candidate, and its columns, which have no name."""
    if (event.id or event.candidate) and top_person is None:
        raise ValueError("top_person is required for an event that has an id or a candidate")
    token = top_person.token if top_person and hash_token(top_person.token) not in erased_hashes else None
    if top_person and event.reason:
        event = replace(event, reason=event.reason.replace(f"'{top_person.name}'", "the same person"))
    if token is None:
        event = replace(event, candidate=None)
    fields = {name: value for name, value in vars(event).items() if name not in _COLUMN_FIELDS}
    return event, {
        "ref": event.ref and queries.normalize_ref(event.ref),
        "kind": event.event,
        "source": people.replace_surrogates(event.source),
        "time": round(datetime.fromisoformat(event.time).timestamp(), 3),  # As in `StoredEvent.cursor`.
        "matched": event.id and token,
        "candidate": event.candidate and token,
        "fields": json.dumps(fields),
    }


def _find_unreviewed_row(db: Connection, ref: str | None) -> Row | None:
    query = "SELECT * FROM events WHERE ref = ? AND review IS NULL AND NOT is_dismissed"
    return next(iter(select_rows(db, query, [queries.normalize_ref(ref)])), None)


def _store_trajectory(db: Connection, event_id: int, track: Track | None, epoch: float) -> None:
    """Store the time span of `track` and, for a recording, some of its boxes with times from its start."""
    if track is None or not track.path:
        return
    step = math.ceil(len(track.path) / MAX_TRAJECTORY_ROWS)
    samples = [*track.path[:-1:step], track.path[-1]]
    rows = [[round(float(seconds - track.start), 2), *map(round, box)] for seconds, *box in samples]
    values = [epoch + track.start, epoch + track.last_frame_time, json.dumps(rows, separators=(",", ":"))]
    query = """UPDATE events SET first_seen = ?, last_seen = ?,
        trajectory = iif(recording_id IS NULL, NULL, ?) WHERE id = ?"""
    db.execute(query, [*values, event_id])


def _store_attachments(
    db: Connection, event_id: int, retained: RetainedTrack | None, thumbnail: bytes | None
) -> None:
    if retained or thumbnail:
        db.execute("INSERT OR IGNORE INTO attachments (event) VALUES (?)", [event_id])
    if thumbnail:
        db.execute("UPDATE attachments SET thumbnail = ? WHERE event = ?", [thumbnail, event_id])
        db.execute("UPDATE events SET has_thumbnail = 1 WHERE id = ?", [event_id])
    if retained:
        values = [retained.model_hash, retained.pooled_embedding.tobytes(), retained.serialize(), event_id]
        db.execute("UPDATE attachments SET model = ?, embedding = ?, track = ? WHERE event = ?", values)
        db.execute("UPDATE events SET has_walks = 1 WHERE id = ?", [event_id])


def _read_attachment(db: Connection, ref: str, column: str) -> bytes | None:
    query = f"SELECT {column} FROM events JOIN attachments ON event = id WHERE ref = ? AND NOT is_dismissed"
    row = db.execute(query, [queries.normalize_ref(ref)]).fetchone()
    return row and row[0]
