"""Deletes the events and cache entries that are older than the retention period."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

from gaitcli.cache import LOW_WATERMARK, Cache
from gaitcli.config.document import read_retention_days
from gaitcli.database import Database, get_setting, schedule_erasure
from gaitcli.errors import GaitError, UsageError
from gaitcli.events.database import EVENT_STORE_FORMAT, delete_attachments, list_store_paths
from gaitcli.files import get_cache_directory

logger = logging.getLogger(__name__)

RETENTION_SETTING = "retention_days"
EVICTION_BATCH_SIZE = 20  # Events that lose their attachments between two checks of the size limit.


def open_cache() -> Cache:
    """Return the stage cache, with a lifetime of at most the configured `retention_days`.

    Raises:
        UsageError: A limit in the environment is invalid.
    """
    cache = Cache(get_cache_directory())
    with suppress(UsageError):  # `delete_expired_data` reports an invalid file.
        if (days := read_retention_days()) is not None:
            cache.days = min(cache.days, days)
    return cache


def delete_expired_data(store_paths: Iterable[Path]) -> list[str]:
    """Prune the cache and the event stores at `store_paths`, and return a message for each failure."""
    failures = []
    try:
        cache = open_cache()
    except UsageError as error:
        return [str(error)]
    cache.remove_expired_entries()
    for path in store_paths:
        try:
            days = read_retention_days()
            store = Database(path, EVENT_STORE_FORMAT)
            prune_store(store, cache.days if days is None else days, cache.gigabytes * 1e9)
        except (GaitError, OSError) as error:
            failures.append(str(error))
    return failures


def clear_attachments() -> int:
    """Erase the walks and thumbnails in every gallery's store, and return how many events had any."""
    event_count = 0
    for path in list_store_paths():
        store = Database(path, EVENT_STORE_FORMAT)
        with store.write_transaction() as db:
            event_count += delete_attachments(db, "TRUE")
            db.execute("DELETE FROM source_state")
            schedule_erasure(db)
        store.finish_erasure()
    return event_count


def prune_store(store: Database, default_days: float, max_bytes: float) -> None:
    """Delete expired rows from `store`, and complete an interrupted erasure. Usually this only reads.

    Args:
        store: An event store.
        default_days: The retention period, unless the store has its own. It starts when a row is written,
            so that the events of old recordings are delivered and kept too.
        max_bytes: Above this size, the oldest events lose their walks and thumbnails.
    """
    now = time.time()
    with store.read_transaction() as db:
        cutoff = now - float(get_setting(db, RETENTION_SETTING) or default_days) * 86_400
        query = """SELECT EXISTS (SELECT 1 FROM events WHERE stored < :cutoff)
            OR EXISTS (SELECT 1 FROM events WHERE undo_deadline < :now)
            OR EXISTS (SELECT 1 FROM source_state WHERE stored < :cutoff)"""
        has_expired_rows = db.execute(query, {"cutoff": cutoff, "now": now}).fetchone()[0]
        is_full, is_erasing = _is_above_limit(db, max_bytes), get_setting(db, "erasing")
    if has_expired_rows or is_full:
        with store.write_transaction() as db:
            expired_count = db.execute("DELETE FROM events WHERE stored < ?", [cutoff]).rowcount
            db.execute("DELETE FROM source_state WHERE stored < ?", [cutoff])
            delete_attachments(db, "undo_deadline < ?", [now])
            oldest = "id IN (SELECT event FROM attachments ORDER BY event LIMIT ?)"
            while is_full and _is_above_limit(db, max_bytes * LOW_WATERMARK):
                is_full = bool(delete_attachments(db, oldest, [EVICTION_BATCH_SIZE]))
        logger.debug("deleted %d expired events", expired_count)
    if is_erasing:
        store.finish_erasure()


def _is_above_limit(db: Connection, max_bytes: float) -> bool:
    """Return whether `db` uses more than `max_bytes` and has attachments to delete."""
    pages, free_pages, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    is_above_limit = (pages - free_pages) * page_size > max_bytes
    return is_above_limit and db.execute("SELECT 1 FROM attachments").fetchone() is not None
