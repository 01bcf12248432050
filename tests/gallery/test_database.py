import os
import sqlite3
import threading
from contextlib import closing

import pytest

from gaitcli.gallery import database, people
from gaitcli.gallery.database import Gallery, GalleryError
from tests.gallery.factories import enroll_person, execute_sql, read_contents


def make_bit_flipper(query):
    def corrupt(path):
        blob = execute_sql(path, query)[0][0]
        data = bytearray(path.read_bytes())
        data[data.index(blob[8:40]) + 5] ^= 1
        path.write_bytes(data)

    return corrupt


def replace_with_foreign_database(path):
    path.unlink()
    execute_sql(path, "CREATE TABLE recipes (name)")


def make_overwriter(start, length):
    def corrupt(path):
        with path.open("r+b") as file:
            file.seek(start)
            file.write(b"\xff" * length)

    return corrupt


CORRUPTIONS = {
    "text": (lambda path: path.write_text("my notes\n" * 500), "damaged"),
    "one byte": (lambda path: path.write_text("\n"), "not a gait gallery"),
    "another program's database": (replace_with_foreign_database, "not a gait gallery"),
    "newer": (lambda path: execute_sql(path, "PRAGMA user_version = 99"), "upgrade gait"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
    "header": (make_overwriter(0, 100), "damaged"),
    "schema": (make_overwriter(3000, 1000), "damaged"),
    "a page": (make_overwriter(5 * 4096, 4096), "damaged"),
    "a bit of a walk": (make_bit_flipper("SELECT silhouettes FROM frames"), "damaged"),
    "a bit of an embedding": (make_bit_flipper("SELECT vector FROM embeddings"), "damaged"),
    "a letter of a name": (
        lambda path: path.write_bytes(path.read_bytes().replace(b"alice", b"alize", 1)),
        "damaged",
    ),
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corrupt_or_foreign_file_is_rejected_unmodified(gallery, kind):
    corrupt, message = CORRUPTIONS[kind]
    corrupt(gallery.path)
    before = gallery.path.read_bytes()
    with pytest.raises(GalleryError, match=message):
        read_contents(Gallery(gallery.path))
    with pytest.raises(GalleryError, match=message):
        enroll_person(Gallery(gallery.path), "carol", [9])
    assert gallery.path.read_bytes() == before
    assert list(gallery.path.parent.iterdir()) == [gallery.path]


def test_large_gallery_is_verified_on_read(gallery, monkeypatch):
    monkeypatch.setattr(database, "MAX_FULL_CHECK_BYTES", 0)
    make_bit_flipper("SELECT silhouettes FROM frames")(gallery.path)
    with Gallery(gallery.path).read_transaction() as db:
        assert people.count_people(db) == 2
    with pytest.raises(GalleryError, match="checksum"):
        read_contents(Gallery(gallery.path))


def test_read_transaction_creates_no_file(tmp_path):
    assert read_contents(Gallery(tmp_path / "directory" / "gallery")) == ({}, [])
    assert not list(tmp_path.iterdir())


def test_directory_is_rejected(tmp_path):
    with pytest.raises(GalleryError, match="is a directory"):
        read_contents(Gallery(tmp_path))


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
@pytest.mark.parametrize("file_exists", [False, True])
def test_file_and_journal_are_owner_only(tmp_path, file_exists):
    path = tmp_path / "a ?#% 画廊"
    if file_exists:
        path.touch(mode=0o644)
    with Gallery(path).write_transaction() as db:
        people.add_person(db, "alice")
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600, 0o600]


def test_interrupted_transaction_rolls_back(gallery):
    before = read_contents(gallery)
    with pytest.raises(KeyboardInterrupt), gallery.write_transaction() as db:
        db.execute("DELETE FROM people")
        raise KeyboardInterrupt
    assert read_contents(gallery) == before


@pytest.fixture
def locking_connection(gallery):
    """A second connection that holds the gallery's exclusive lock."""
    with closing(sqlite3.connect(gallery.path, isolation_level=None, check_same_thread=False)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield db


OPERATIONS = {"read": read_contents, "write": lambda gallery: enroll_person(gallery, "carol", [9])}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_lock_wait_times_out(gallery, locking_connection, monkeypatch, operation):
    monkeypatch.setattr("gaitcli.database.LOCK_TIMEOUT_SECONDS", 0)
    with pytest.raises(GalleryError, match="another process"):
        OPERATIONS[operation](gallery)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_waits_for_lock(gallery, locking_connection, operation):
    threading.Timer(0.7, locking_connection.commit).start()
    OPERATIONS[operation](gallery)
    assert not locking_connection.in_transaction
