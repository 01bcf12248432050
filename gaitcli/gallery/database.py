"""The gallery's SQLite file: its schema and integrity checks."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gaitcli.database import Database, DatabaseFormat, check_structure
from gaitcli.database import DataCorruptionError as DataCorruptionError
from gaitcli.database import get_setting as get_setting
from gaitcli.database import set_setting as set_setting
from gaitcli.errors import GaitError
from gaitcli.files import get_default_gallery_path

MAX_FULL_CHECK_BYTES = 32 * 2**20  # a larger file is verified blob by blob as it is read, so it opens quickly

SCHEMA = """
CREATE TABLE people (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    token TEXT NOT NULL,
    enrolled TEXT NOT NULL,
    consent TEXT,
    expires TEXT
);
CREATE TABLE walks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    number INTEGER NOT NULL,
    enrolled TEXT NOT NULL,
    seconds REAL NOT NULL,
    family TEXT NOT NULL,
    source TEXT NOT NULL,
    content TEXT NOT NULL,
    start REAL NOT NULL,
    digest TEXT NOT NULL UNIQUE,
    path TEXT,
    UNIQUE (person, number)
);
CREATE INDEX walks_by_content ON walks (content);
CREATE TABLE frames (
    walk INTEGER PRIMARY KEY REFERENCES walks ON DELETE CASCADE,
    silhouettes BLOB NOT NULL,
    keypoints BLOB
);
CREATE TABLE embeddings (
    walk INTEGER NOT NULL REFERENCES walks ON DELETE CASCADE,
    model TEXT NOT NULL,
    vector BLOB NOT NULL,
    UNIQUE (walk, model)
);
CREATE TABLE index_blocks (
    block INTEGER NOT NULL,
    model TEXT NOT NULL,
    entries BLOB NOT NULL,
    UNIQUE (block, model)
)
"""
# Keyed by the version that each upgrades. Reads support every version, so the next write migrates the file.
MIGRATIONS = {1: "ALTER TABLE walks ADD COLUMN path TEXT"}
CHECKSUMMED_BLOBS_QUERY = """
SELECT silhouettes FROM frames
UNION ALL SELECT keypoints FROM frames WHERE keypoints IS NOT NULL
UNION ALL SELECT vector FROM embeddings
"""


class GalleryError(GaitError):
    """The gallery cannot be read or written. The failed transaction has not changed it."""


GALLERY_FORMAT = DatabaseFormat(
    name="gallery",
    application_id=b"GAIT",
    version=2,
    schema=SCHEMA,
    migrations=MIGRATIONS,
    error_type=GalleryError,
    recovery_advice="restore a backup or an export",
)


def append_checksum(payload: bytes) -> bytes:
    """Return `payload` followed by its big-endian CRC-32. SQLite does not detect corruption inside blobs."""
    return payload + zlib.crc32(payload).to_bytes(4)


def verify_checksum(blob: object) -> memoryview:
    """Return the payload of `blob`, a result of `append_checksum`, or raise `DataCorruptionError`."""
    if not isinstance(blob, bytes) or zlib.crc32(memoryview(blob)[:-4]).to_bytes(4) != blob[-4:]:
        raise DataCorruptionError("checksum mismatch")
    return memoryview(blob)[:-4]


def check_integrity(db: sqlite3.Connection) -> None:
    """Verify SQLite's structures and every walk and embedding in `db`, or raise `DataCorruptionError`."""
    check_structure(db)
    for (blob,) in db.execute(CHECKSUMMED_BLOBS_QUERY):
        verify_checksum(blob)


class Gallery(Database):
    """A gallery file. Its transactions raise `GalleryError`.

    Args:
        path: The SQLite file, or None for the default gallery.
        salvage: Skip the integrity check on opening, so that only a read of corrupt rows fails.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, salvage: bool = False) -> None:
        super().__init__(Path(path).expanduser() if path else get_default_gallery_path(), GALLERY_FORMAT)
        self._needs_integrity_check = not salvage

    @contextmanager
    def write_transaction(self, create: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield a connection in an exclusive transaction. Without `create`, a missing file is an error."""
        if not create and not self.size:
            raise self.create_empty_error()
        with super().write_transaction() as db:
            yield db
            if db.total_changes:
                set_setting(db, "revision", os.urandom(8).hex())

    def create_empty_error(self) -> GalleryError:
        """Return the error for an operation that requires at least one enrolled person."""
        return GalleryError(f"the gallery {self.path} is empty; enroll a person first", operation="enroll")

    def _validate_format(self, db: sqlite3.Connection) -> int:
        """Return the file's format version. The first call also checks the integrity of a small file."""
        version = super()._validate_format(db)
        if self._needs_integrity_check and self.size <= MAX_FULL_CHECK_BYTES:
            check_integrity(db)
        self._needs_integrity_check = False
        return version
