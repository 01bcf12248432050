"""The event store's SQLite file: its location, its schema and the statements that several modules share.

The file identifies people by their gallery tokens and contains no names, so a rename does not change it.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection

from gaitcli.cache import compute_digest
from gaitcli.database import DatabaseFormat
from gaitcli.errors import GaitError
from gaitcli.files import get_data_directory, get_default_gallery_path

# The partial indexes apply only to queries that contain these conditions verbatim.
IS_TRACK_EVENT = "kind != 'source'"
IS_PENDING = "person IS NULL AND has_walks AND NOT is_dismissed"

# `matched` is the published person, and `person` the one after review. docs/events.md describes the tables.
SCHEMA = f"""
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    ref TEXT UNIQUE,
    kind TEXT NOT NULL,
    source TEXT NOT NULL,
    time REAL NOT NULL,
    stored REAL NOT NULL,
    matched TEXT,
    person TEXT,
    candidate TEXT,
    review TEXT,
    relabelled_by TEXT,
    is_dismissed INTEGER NOT NULL DEFAULT 0,
    undo_deadline REAL,
    has_walks INTEGER NOT NULL DEFAULT 0,
    has_thumbnail INTEGER NOT NULL DEFAULT 0,
    first_seen REAL,
    last_seen REAL,
    fields TEXT NOT NULL,
    rescored_fields TEXT,
    recording_id TEXT,
    trajectory TEXT
);
CREATE INDEX events_by_time ON events (time) WHERE {IS_TRACK_EVENT};
CREATE INDEX events_by_source ON events (source, time) WHERE {IS_TRACK_EVENT};
CREATE INDEX events_by_person ON events (person, time) WHERE person IS NOT NULL;
CREATE INDEX pending_events ON events (time) WHERE {IS_PENDING};
CREATE INDEX events_by_last_seen ON events (source, last_seen);
CREATE INDEX events_by_recording ON events (recording_id, last_seen) WHERE recording_id IS NOT NULL;
CREATE INDEX events_by_stored ON events (stored);
CREATE INDEX events_by_undo_deadline ON events (undo_deadline) WHERE undo_deadline IS NOT NULL;
CREATE INDEX events_by_relabelled_by ON events (relabelled_by) WHERE relabelled_by IS NOT NULL;
CREATE TABLE attachments (
    event INTEGER PRIMARY KEY REFERENCES events ON DELETE CASCADE,
    model TEXT,
    embedding BLOB,
    thumbnail BLOB,
    track BLOB
);
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sink TEXT NOT NULL,
    event INTEGER NOT NULL REFERENCES events ON DELETE CASCADE,
    context TEXT NOT NULL
);
CREATE INDEX outbox_by_sink ON outbox (sink);
CREATE INDEX outbox_by_event ON outbox (event);
CREATE TABLE watched_files (key INTEGER PRIMARY KEY, root INTEGER NOT NULL, seen INTEGER NOT NULL);
CREATE TABLE watched_contents (
    id INTEGER PRIMARY KEY,
    root INTEGER NOT NULL,
    head BLOB NOT NULL,
    checksums BLOB NOT NULL,
    label TEXT,
    recording_id TEXT NOT NULL,
    start_time REAL NOT NULL,
    position REAL NOT NULL,
    is_complete INTEGER NOT NULL
);
CREATE INDEX watched_contents_by_head ON watched_contents (head);
CREATE TABLE source_state (
    source TEXT,
    key TEXT,
    stored REAL NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (source, key)
);
CREATE TABLE erasures (id INTEGER PRIMARY KEY AUTOINCREMENT, token_hash TEXT NOT NULL)
"""


class EventStoreError(GaitError):
    """The event store cannot be read or written. The failed transaction has not changed it."""


class UnknownEventError(GaitError):
    """No stored event has the requested reference."""


EVENT_STORE_FORMAT = DatabaseFormat(
    name="event store",
    application_id=b"GEVT",
    version=1,
    schema=SCHEMA,
    error_type=EventStoreError,
    recovery_advice="restore a backup, or delete it to start an empty history",
)


def get_store_path(gallery_path: Path) -> Path:
    """Return the event store of the gallery at `gallery_path`. Each gallery has its own."""
    directory, gallery_path = get_data_directory(), gallery_path.resolve()
    if gallery_path == get_default_gallery_path().resolve():
        return directory / "events.sqlite"
    if gallery_path.is_relative_to(directory.resolve()):  # The name then survives a move of GAIT_HOME.
        gallery_path = gallery_path.relative_to(directory.resolve())
    return directory / f"events-{compute_digest(gallery_path.as_posix())[:16]}.sqlite"


def list_store_paths() -> list[Path]:
    """Return the event stores of all galleries."""
    directory = get_data_directory()
    return [*directory.glob("events.sqlite"), *directory.glob(f"events-{'[0-9a-f]' * 16}.sqlite")]


def hash_token(token: str) -> str:
    """Return the value that the `erasures` table keeps in place of a forgotten person's `token`."""
    return hashlib.sha256(token.encode()).hexdigest()


def delete_attachments(db: Connection, condition: str, values: Sequence[object] = ()) -> int:
    """Delete the walks and thumbnails of the events that satisfy the SQL `condition` with `values`.

    Returns:
        The number of events that had any.
    """
    condition = f"(has_walks OR has_thumbnail OR undo_deadline IS NOT NULL) AND ({condition})"
    query = f"UPDATE events SET has_walks = 0, has_thumbnail = 0, undo_deadline = NULL WHERE {condition}"
    event_ids = db.execute(f"{query} RETURNING id", values).fetchall()
    db.executemany("DELETE FROM attachments WHERE event = ?", event_ids)
    return len(event_ids)
