"""Changes to stored events: the user's review, and the consequences of editing the gallery.

People are identified by their gallery tokens.
"""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection

from gaitcli.database import schedule_erasure
from gaitcli.errors import GaitError
from gaitcli.events.database import IS_PENDING, delete_attachments, hash_token
from gaitcli.events.queries import get_event_row
from gaitcli.events.store import EventStore

MAX_TRACK_SECONDS = 3600  # Bounds the index range in which simultaneous events are sought.
ERASURE_CACHE_KIB = 65_536  # With the default 2 MB, a large deletion writes index pages repeatedly.
_IN_LIST = "IN (SELECT value FROM json_each(?))"


class EventEditor:
    """Edits the events in `store`. A method that takes a reference raises `UnknownEventError` for a bad one.

    It is the `HistoryListener` of `gallery.editing.GalleryEditor`.
    """

    def __init__(self, store: EventStore) -> None:
        self._store = store

    def mark_confirmed(self, refs: Collection[str], token: str) -> None:
        """Record that the walks of the events `refs` are enrolled for the person `token`."""
        if not self._store.database.size:
            return
        with self._store.transaction() as db:
            condition = f"relabelled_by {_IN_LIST} AND person != ?"
            _reset_reviews(db, condition, [json.dumps(list(refs)), token])
            query = "UPDATE events SET person = ?, review = 'confirmed', relabelled_by = NULL WHERE ref = ?"
            db.executemany(query, [(token, ref) for ref in refs])

    def mark_corrected(self, ref: str, token: str | None) -> None:
        """Attribute the event `ref` to the person `token`, or to nobody."""
        with self._store.transaction() as db:
            query = """UPDATE events SET person = ?, review = 'corrected', relabelled_by = NULL,
                candidate = NULL WHERE id = ?"""
            db.execute(query, [token, get_event_row(db, ref)["id"]])

    def record_score(
        self, ref: str, fields: Mapping[str, object], candidate: str | None, relabelled_by: str | None
    ) -> bool:
        """Store a new result for the event `ref`, and return False if it is no longer pending.

        Args:
            ref: The event.
            fields: Its new `score`, `threshold` and `reason`.
            candidate: The token of the plausible candidate, if any.
            relabelled_by: The confirmed event through which `candidate` now matches. None if it does not.
        """
        query = f"""UPDATE events SET rescored_fields = :fields, candidate = :candidate, relabelled_by = :by,
            person = iif(:by IS NULL, NULL, :candidate), review = iif(:by IS NULL, NULL, 'relabelled')
            WHERE ref = :ref AND {IS_PENDING} AND review IS NULL"""
        values = {"ref": ref, "fields": json.dumps(fields), "candidate": candidate, "by": relabelled_by}
        with self._store.transaction() as db:
            return bool(db.execute(query, values).rowcount)

    def list_pending_embeddings(self, model_hash: str, limit: int) -> dict[str, bytes]:
        """Return the pooled embeddings of the latest `limit` unreviewed pending events, by reference."""
        query = f"""SELECT ref, embedding FROM events CROSS JOIN attachments ON event = id
            WHERE {IS_PENDING} AND review IS NULL AND model = ? ORDER BY time DESC LIMIT ?"""
        with self._store.read_transaction() as db:
            return dict(db.execute(query, [model_hash, limit]).fetchall())

    def list_simultaneous_events(self, ref: str) -> dict[str, str | None]:
        """Return the person of each other event that was in view together with `ref`, by reference."""
        query = """SELECT other.ref, other.person FROM events AS this JOIN events AS other
            ON other.source = this.source AND other.id != this.id AND other.first_seen < this.last_seen
            AND other.last_seen > this.first_seen AND other.last_seen < this.last_seen + ?
            WHERE this.ref = ?"""
        with self._store.read_transaction() as db:
            return dict(db.execute(query, [MAX_TRACK_SECONDS, ref]).fetchall())

    def dismiss_events(self, refs: Sequence[str], undo_seconds: float) -> None:
        """Hide the walks and thumbnails of `refs`, and delete them now or after `undo_seconds`."""
        with self._store.transaction() as db:
            for ref in refs:
                event_id = get_event_row(db, ref)["id"]
                query = "UPDATE events SET is_dismissed = 1, undo_deadline = ? WHERE id = ?"
                db.execute(query, [time.time() + undo_seconds, event_id])
                if not undo_seconds:
                    delete_attachments(db, "id = ?", [event_id])

    def restore_dismissed(self, refs: Sequence[str]) -> None:
        """Revert `dismiss_events`, or raise `GaitError` if the time for that has passed for one of `refs`."""
        with self._store.transaction() as db:
            for ref in refs:
                query = """UPDATE events SET is_dismissed = 0, undo_deadline = NULL
                    WHERE id = ? AND undo_deadline >= ?"""
                if not db.execute(query, [get_event_row(db, ref)["id"], time.time()]).rowcount:
                    raise GaitError(f"the walks of event '{ref}' have been deleted and cannot be restored")

    def reset_reviews(self, refs: Collection[str]) -> None:
        """Give the events `refs`, and those that their confirmation relabelled, their published outcome."""
        with self._store.transaction() as db:
            _reset_reviews(db, f"ref {_IN_LIST} OR relabelled_by {_IN_LIST}", [json.dumps(list(refs))] * 2)

    def reassign_person(self, token: str, new_token: str | None) -> None:
        """Attribute the events of `token`, who has lost their last walk, to `new_token` or to nobody."""
        if not self._store.database.size:
            return
        with self._store.transaction() as db:
            for column in ("person", "matched", "candidate"):
                db.execute(f"UPDATE events SET {column} = ? WHERE {column} = ?", [new_token, token])

    def erase_walks(self, refs: Collection[str]) -> None:
        """Delete the attachments of the events `refs`, whose enrolled walks are being erased."""
        if not refs or not self._store.database.size:
            return
        with self._store.transaction() as db:
            self.reset_reviews(refs)
            db.execute(f"UPDATE events SET is_dismissed = 1 WHERE ref {_IN_LIST}", [json.dumps(list(refs))])
            delete_attachments(db, f"ref {_IN_LIST}", [json.dumps(list(refs))])
            schedule_erasure(db)

    def erase_person(self, token: str, refs: Collection[str]) -> None:
        """Delete the events of `token`, including the confirmed `refs`, and whatever else may show them."""
        if not self._store.database.size:
            return
        with self._store.transaction() as db:
            db.execute(f"PRAGMA cache_size = -{ERASURE_CACHE_KIB}")
            db.execute(
                f"DELETE FROM events WHERE person = ? OR ref {_IN_LIST}", [token, json.dumps(list(refs))]
            )
            db.execute("DELETE FROM outbox WHERE event IN (SELECT id FROM events WHERE matched = ?)", [token])
            for column in ("matched", "candidate"):
                db.execute(f"UPDATE events SET {column} = NULL WHERE {column} = ?", [token])
            delete_attachments(db, "person IS NULL")
            db.execute("DELETE FROM source_state")
            db.execute("INSERT INTO erasures (token_hash) VALUES (?)", [hash_token(token)])
            schedule_erasure(db)

    def finish_erasure(self) -> None:
        """Rewrite the store's file if a deletion has scheduled that."""
        self._store.database.finish_erasure()


def _reset_reviews(db: Connection, condition: str, values: Sequence[object]) -> None:
    query = """UPDATE events SET person = matched, review = NULL, relabelled_by = NULL, rescored_fields = NULL
        WHERE """
    db.execute(query + condition, values)
