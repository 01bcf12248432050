"""Erasure, file permissions and the absence of network access."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gaitcli import Gait
from gaitcli.gallery.database import Gallery
from tests.clips import get_clip_path
from tests.gallery.factories import collect_stored_fragments

# Exits at the first network call, or at a fork, whose child could make one without being audited.
AUDITED_COMMAND = """
import os, sys
def audit_event(event, arguments):
    if event.startswith(("socket.connect", "socket.get", "socket.send", "urllib", "os.fork")):
        if event != "socket.gethostname":
            print("used", event, arguments, file=sys.stderr, flush=True)
            os._exit(99)
sys.addaudithook(audit_event)
from gaitcli.cli import main
main()
"""


def list_data_files(home):
    return [path for path in [*home.glob("*.sqlite*"), *home.glob("cache/**/*")] if path.is_file()]


def count_cached_inputs(run_gait):
    return run_gait("cache", "--json").records[0]["inputs"]


def test_forget_leaves_no_bytes_in_the_gallery_or_the_cache(run_gait, enrolled_gallery, gait_home):
    name = "Benedikta Quartermaine"
    run_gait("rename", "ben", name)
    fragments = collect_stored_fragments(enrolled_gallery, name) | {b"ben-1.mp4"}
    assert run_gait("forget", name, "--yes").status == 0
    for path in list_data_files(gait_home):
        content = path.read_bytes() + os.fsencode(path)
        assert not [fragment for fragment in fragments if fragment in content]


def test_forget_evicts_only_that_persons_enrolled_and_identified_clips(run_gait, enrolled_gallery):
    run_gait("forget", "ben", "--yes")
    assert count_cached_inputs(run_gait) == 4
    run_gait("identify", *(get_clip_path(name, number) for name in ("ada", "cleo") for number in (1, 2)))
    assert count_cached_inputs(run_gait) == 4


def test_forget_evicts_a_cached_clip_that_was_identified_with_no_cache(run_gait, enrolled_gallery, tmp_path):
    other_gallery = ["--gallery", tmp_path / "other"]
    run_gait("enroll", get_clip_path("ben", 1), "--id", "b", *other_gallery)
    run_gait("identify", get_clip_path("ben", 2), "--no-cache", *other_gallery)
    run_gait("forget", "b", "--yes", *other_gallery)
    assert count_cached_inputs(run_gait) == 4


def test_forget_evicts_a_duplicate_clip_that_added_no_walk(run_gait, enrolled_gallery, tmp_path):
    duplicate = tmp_path / "copy.mp4"
    duplicate.write_bytes(get_clip_path("ben", 1).read_bytes() + b"\0\0\0\x08free")
    assert run_gait("enroll", duplicate, "--id", "ben", "--json").records[0]["already_enrolled"] == 1
    run_gait("forget", "ben", "--yes")
    assert count_cached_inputs(run_gait) == 4


def test_no_cache_writes_only_the_gallery(run_gait, gait_home):
    assert run_gait("enroll", get_clip_path("ada", 1), "--id", "ada", "--no-cache").status == 0
    assert list_data_files(gait_home) == [gait_home / "gallery.sqlite"]


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX permissions")
def test_written_files_are_accessible_only_to_the_owner(run_gait, enrolled_gallery, gait_home, tmp_path):
    run_gait("export", tmp_path / "all.zip")
    run_gait("identify", get_clip_path("ada", 1), "--report", tmp_path / "report.html")
    paths = [*list_data_files(gait_home), gait_home / "cache", tmp_path / "all.zip", tmp_path / "report.html"]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_cache_clear_removes_every_entry(run_gait, enrolled_gallery, gait_home):
    assert count_cached_inputs(run_gait) == 6
    assert run_gait("cache", "clear").status == 0
    assert run_gait("cache", "show", "--json").records[0]["bytes"] == 0
    assert list_data_files(gait_home) == [enrolled_gallery]


def test_no_connection_is_opened_once_weights_are_downloaded(
    enrolled_gallery, gait_home, download_directory, tmp_path
):
    """The compiled gait model is omitted, so that OpenVINO's converter, which has telemetry, also runs."""
    (gait_home / "models").unlink()
    (gait_home / "models" / "compiled").mkdir(parents=True)
    for path in [*download_directory.glob("*"), *download_directory.glob("compiled/*")]:
        if path.is_file() and not path.name.startswith("gait-"):
            (gait_home / "models" / path.relative_to(download_directory)).symlink_to(path)
    # CI variables and opt-out files in the home directory would disable the libraries' telemetry.
    environment = {"GAIT_HOME": str(gait_home), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    arguments = [
        "identify",
        get_clip_path("ada", 2),
        "--no-cache",
        "--annotate",
        "a.mp4",
        "--report",
        "r.html",
    ]
    command = [sys.executable, "-c", AUDITED_COMMAND, *arguments]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^1 .* ada ", result.stdout, re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/fd")
def test_forget_writes_only_in_the_gallery_directory(enrolled_gallery, gait_home, monkeypatch):
    """SQLite unlinks its temporary files immediately, so they are visible only as open descriptors."""
    with Gallery(enrolled_gallery).write_transaction() as db:  # exceed SQLite's page cache
        db.execute("INSERT INTO settings VALUES ('padding', hex(randomblob(4000000)))")
    open_paths, connect = set(), sqlite3.connect

    def record_open_files(*_):
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                open_paths.add(str(link.readlink()))
        return sqlite3.SQLITE_OK

    def connect_with_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(record_open_files)
        db.set_authorizer(record_open_files)
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    Gait().forget("ben")
    assert f"{enrolled_gallery}-wiping" in open_paths
    assert not [path for path in open_paths if "etilqs" in path]  # SQLite's temporary file prefix
    assert list(gait_home.glob("gallery*")) == [enrolled_gallery]
