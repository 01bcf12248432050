"""The event store's record of how far the files of a watched directory have been read.

It contains only digests and numbers, because a file's name can be a person's.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from gaitcli.cache import compute_digest
from gaitcli.database import Database, get_setting, set_setting
from gaitcli.events.database import EVENT_STORE_FORMAT, get_store_path
from gaitcli.video.directory_scanner import FileStatus

REFRESH_DAYS, EXPIRY_DAYS = 7, 30  # a file's keys are refreshed while it exists, and expire afterwards
MAX_CONTENT_COUNT = 20_000  # per directory; older files are recognized by their keys alone


@dataclass(kw_only=True)
class ContentProgress:
    """How far one video's content has been read, under whichever paths.

    Attributes:
        row_id: The primary key, or None until it is saved.
        head: `ContentFingerprint.head`.
        checksums: The longest `ContentFingerprint.checksums` seen.
        label: A digest of the camera and the time in the file's path, or None if the path has no time.
        recording_id: `Stream.recording_id` for its frames.
        start_time: The Unix time of its first frame.
        position: The seconds from its start before which every track has been stored.
        is_complete: Whether every track in the packets of `checksums` has been stored.
    """

    row_id: int | None = None
    head: bytes
    checksums: bytes
    label: str | None
    recording_id: str
    start_time: float
    position: float = 0.0
    is_complete: bool = False


class DirectoryProgress:
    """The progress in the absolute `directory`, kept in the event store of the gallery at `gallery_path`.

    Every method raises `EventStoreError` if the store cannot be used.
    """

    def __init__(self, gallery_path: Path, directory: Path) -> None:
        self._database = Database(get_store_path(gallery_path), EVENT_STORE_FORMAT)
        self._root = _compute_key(str(directory))
        self._setting_name = f"watched {self._root}"
        self._pruned_day = 0

    def is_registered(self) -> bool:
        """Return whether `register_directory` has been called, in this run or an earlier one."""
        with self._database.read_transaction() as db:
            return get_setting(db, self._setting_name) is not None

    def register_directory(self) -> None:
        """Record that the files which preceded the first start have all been saved as read."""
        with self._database.write_transaction() as db:
            set_setting(db, self._setting_name, "yes")

    def select_unread(self, files: Sequence[FileStatus]) -> list[FileStatus]:
        """Return those of `files` that have not been saved as read with their current size and mtime."""
        unread, stale, today = [], [], _get_day()
        with self._database.read_transaction() as db:
            for file in files:
                query = "SELECT seen FROM watched_files WHERE key IN (?, ?)"
                days = [day for (day,) in db.execute(query, self._compute_file_keys(file))]
                if not days:
                    unread.append(file)
                elif len(days) < 2 or min(days) < today - REFRESH_DAYS:
                    stale.append(file)
        if stale:
            self.save_progress(read_files=stale)
        return unread

    def find_content(self, head: bytes, checksums: bytes, label: str | None) -> ContentProgress | None:
        """Return the progress of a video that this one equals, extends or is a prefix of, or None.

        Videos with different labels are different recordings, even if their packets are equal.
        """
        with self._database.read_transaction() as db:
            rows = db.execute(
                "SELECT id, checksums, label, recording_id, start_time, position, is_complete "
                "FROM watched_contents WHERE root = ? AND head = ? AND coalesce(label = ?, TRUE) "
                "ORDER BY length(checksums) DESC",
                [self._root, head, label],
            ).fetchall()
        for row_id, stored, stored_label, recording_id, start_time, position, is_complete in rows:
            if stored.startswith(checksums) or checksums.startswith(stored):
                return ContentProgress(
                    row_id=row_id,
                    head=head,
                    checksums=stored,
                    label=stored_label,
                    recording_id=recording_id,
                    start_time=start_time,
                    position=position,
                    is_complete=bool(is_complete),
                )
        return None

    def save_progress(
        self, contents: Iterable[ContentProgress] = (), read_files: Iterable[FileStatus] = ()
    ) -> None:
        """Store `contents`, setting each `row_id`, and mark `read_files` as read, in one transaction."""
        today = _get_day()
        rows = [(key, self._root, today) for file in read_files for key in self._compute_file_keys(file)]
        with self._database.write_transaction() as db:
            db.executemany("INSERT OR REPLACE INTO watched_files VALUES (?, ?, ?)", rows)
            for content in contents:
                content.row_id = self._save_content(db, content)

    def prune_if_due(self) -> None:
        """Once a day, delete the keys of files that no longer exist, and the oldest contents."""
        if self._pruned_day == (today := _get_day()):
            return
        self._pruned_day = today
        with self._database.write_transaction() as db:
            db.execute(
                "DELETE FROM watched_files WHERE root = ? AND seen < ?", [self._root, today - EXPIRY_DAYS]
            )
            db.execute(
                "DELETE FROM watched_contents WHERE root = :root AND is_complete AND id <= "
                "(SELECT id FROM watched_contents WHERE root = :root ORDER BY id DESC LIMIT 1 OFFSET :count)",
                {"root": self._root, "count": MAX_CONTENT_COUNT},
            )

    def _save_content(self, db: Connection, content: ContentProgress) -> int | None:
        return db.execute(
            "INSERT OR REPLACE INTO watched_contents VALUES (:row_id, :root, :head, :checksums, :label, "
            ":recording_id, :start_time, :position, :is_complete)",
            vars(content) | {"root": self._root},
        ).lastrowid

    def _compute_file_keys(self, file: FileStatus) -> tuple[int, int]:
        """Return one key that survives a rename, and one that survives a remount with new inode numbers."""
        version = self._root, file.size, file.mtime_ns
        return _compute_key(version, file.inode), _compute_key(version, file.path)


def _compute_key(*parts: object) -> int:
    return int(compute_digest(*parts)[:16], 16) - 2**63  # SQLite's integers are signed


def _get_day() -> int:
    return int(time.time() // 86_400)
