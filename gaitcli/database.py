"""A versioned, owner-only SQLite file from which data can be erased. The gallery and the event store use it.

The database uses a rollback journal, which is deleted on commit. A write-ahead log would retain copies of a
forgotten person's pages until its next checkpoint. Each transaction has its own connection, so threads can
share a `Database`.
"""

import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from gaitcli.errors import GaitError

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 600  # another process may be importing a large gallery
PRAGMAS = ("trusted_schema = OFF", "foreign_keys = ON", "secure_delete = ON", "temp_store = MEMORY")
SETTINGS_SCHEMA = "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)"


class DataCorruptionError(Exception):
    """Stored data fails an integrity check. A transaction converts this to `DatabaseFormat.error_type`."""


@dataclass(frozen=True, kw_only=True)
class DatabaseFormat:
    """The description of one type of database file.

    Attributes:
        name: The type's name in messages.
        application_id: Four ASCII characters that identify the type.
        version: The current format version.
        schema: The statements that create every table but `settings`, separated by semicolons.
        migrations: Statements by the version that each upgrades. The next write applies them.
        error_type: The exception for a file that cannot be read or written.
        recovery_advice: What to do about a damaged file.
    """

    name: str
    application_id: bytes
    version: int
    schema: str
    migrations: Mapping[int, str] = field(default_factory=dict)
    error_type: type[GaitError]
    recovery_advice: str


def get_setting(db: sqlite3.Connection, name: str) -> str | None:
    """Return the value of the setting `name`, or None if it is not set."""
    row = db.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
    return row and row[0]


def set_setting(db: sqlite3.Connection, name: str, value: str) -> None:
    """Store `value` as the setting `name`, replacing any previous value."""
    db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", [name, value])


def check_structure(db: sqlite3.Connection) -> None:
    """Verify SQLite's tables and indexes in `db`, or raise `DataCorruptionError`."""
    if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
        raise DataCorruptionError("its tables are inconsistent")


def schedule_erasure(db: sqlite3.Connection) -> None:
    """Record that this transaction deletes personal data, for `Database.finish_erasure`."""
    set_setting(db, "erasing", "yes")


class Database:
    """The file `path` in `file_format`. A missing or zero-byte file is empty; the first write creates it."""

    def __init__(self, path: Path, file_format: DatabaseFormat) -> None:
        self.path, self._format = path, file_format

    @property
    def size(self) -> int:
        """The file's size in bytes, or 0 if it is missing. Raises `GaitError` for a directory."""
        if self.path.is_dir():
            raise self._format.error_type(f"{self.path} is a directory, but a {self._format.name} is a file")
        return self.path.stat().st_size if self.path.exists() else 0

    @contextmanager
    def read_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection with a consistent view of the database. No file is created.

        Raises:
            GaitError: The file is inaccessible, locked, corrupt or of an unsupported format.
        """
        if self.size:
            with self._connect() as db:
                db.execute("BEGIN")
                # Acquires the shared lock and rolls back a killed writer, which may leave the file empty.
                _execute_with_retry(db, "PRAGMA schema_version")
                if self.size:
                    self._validate_format(db)
                    yield db
                    return
        with closing(sqlite3.connect(":memory:")) as db:
            self._create_tables(db)
            yield db

    @contextmanager
    def write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in an exclusive transaction, which commits unless the block raises.

        Raises:
            GaitError: As for `read_transaction`, or the disk is full.
        """
        if not self.size:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.path.touch(mode=0o600)
            self.path.chmod(0o600)
        with self._connect() as db:
            _execute_with_retry(db, "BEGIN EXCLUSIVE")
            if self.size:
                for version in range(self._validate_format(db), self._format.version):
                    logger.info("migrating %s to %s format %d", self.path, self._format.name, version + 1)
                    db.execute(self._format.migrations[version])
                    db.execute(f"PRAGMA user_version = {version + 1}")
            else:
                self._create_tables(db)
            yield db
            db.execute("COMMIT")

    def finish_erasure(self) -> bool:
        """Rewrite the file if a deletion has called `schedule_erasure`, and return whether one had.

        `secure_delete` zeroes a deleted row, but not stale copies left by earlier moves between pages. The
        copy is made next to the file, because a plain VACUUM uses the system's temporary directory, which
        may be unencrypted.

        Raises:
            GaitError: The file could not be rewritten. The erasure remains scheduled.
        """
        with self.read_transaction() as db:
            if not get_setting(db, "erasing"):
                return False
        copy_path = self.path.resolve().with_name(f"{self.path.resolve().name}-wiping")
        try:
            with self._connect() as db:
                _execute_with_retry(db, "BEGIN EXCLUSIVE")
                db.execute("PRAGMA locking_mode = EXCLUSIVE")  # no writes between the vacuum and the backup
                db.execute("COMMIT")
                try:
                    copy_path.unlink(missing_ok=True)
                    copy_path.touch(mode=0o600)
                    db.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(copy_path)])
                    with closing(sqlite3.connect(copy_path)) as vacuumed_db:
                        vacuumed_db.backup(db)
                finally:
                    copy_path.unlink(missing_ok=True)
                db.execute("DELETE FROM settings WHERE name = 'erasing'")
            return True
        except self._format.error_type as error:
            raise self._format.error_type(
                f"the entry was deleted from {self.path}, but the file could not be rewritten to erase its "
                f"residual data ({error.__cause__}); free some disk space and repeat the operation"
            ) from error

    def _validate_format(self, db: sqlite3.Connection) -> int:
        """Return the file's format version."""
        name, version = self._format.name, db.execute("PRAGMA user_version").fetchone()[0]
        application_id = db.execute("PRAGMA application_id").fetchone()[0]
        if application_id != int.from_bytes(self._format.application_id) or version < 1:
            raise self._format.error_type(f"{self.path} is not a gait {name}; it was not modified")
        if version > self._format.version:
            raise self._format.error_type(
                f"{self.path} has {name} format {version}, newer than this release's {self._format.version}; "
                "upgrade gait to open it"
            )
        return version

    def _create_tables(self, db: sqlite3.Connection) -> None:
        db.execute(f"PRAGMA application_id = {int.from_bytes(self._format.application_id)}")
        db.execute(f"PRAGMA user_version = {self._format.version}")
        for statement in [SETTINGS_SCHEMA, *self._format.schema.split(";")]:  # `executescript` would commit
            db.execute(statement)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection. Closing it rolls back an uncommitted transaction."""
        try:
            # SQLite's busy timeout cannot be interrupted, so it is short and `_execute_with_retry` loops.
            with closing(sqlite3.connect(self.path.absolute(), timeout=0.5, isolation_level=None)) as db:
                for pragma in PRAGMAS:
                    db.execute(f"PRAGMA {pragma}")
                db.set_progress_handler(lambda: 0, 20_000)  # lets Ctrl-C interrupt a long statement
                yield db
        except (sqlite3.DatabaseError, DataCorruptionError, UnicodeDecodeError) as error:
            raise self._translate_error(error) from error

    def _translate_error(self, error: Exception) -> BaseException:
        advice = self._format.recovery_advice
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_INTERRUPT:
                return KeyboardInterrupt()
            case sqlite3.SQLITE_BUSY:
                problem = "is locked by another process; try again when it has finished"
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                problem = f"is unchanged because the disk is full or failing ({error})"
            case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_PERM:
                problem = f"is not accessible ({error}); check the permissions of the file and its directory"
            case sqlite3.SQLITE_NOTADB:
                problem = f"is damaged or not a SQLite database, and was not modified; {advice}"
            case _:
                problem = f"is damaged ({error}) and was not modified; {advice}"
        return self._format.error_type(f"the {self._format.name} {self.path} {problem}")


def _execute_with_retry(db: sqlite3.Connection, statement: str) -> None:
    """Execute `statement`, retrying for up to `LOCK_TIMEOUT_SECONDS` while another process holds the lock."""
    deadline = monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            db.execute(statement)
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                raise
            logger.debug("the database is locked by another process; retrying")
