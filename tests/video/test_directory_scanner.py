import os
from pathlib import Path

import pytest

from gaitcli.video import directory_scanner
from gaitcli.video.directory_scanner import DirectoryScanner
from tests.recorder import format_frigate_path, write_file

BATCH_SIZE, HOUR_COUNT = 10, 200


@pytest.fixture
def scanner(tmp_path, monkeypatch):
    """A scanner of Frigate's tree with one file for each hour, whose mtimes are those hours."""
    monkeypatch.setattr(directory_scanner, "BATCH_SIZE", BATCH_SIZE)
    for start_time in range(0, HOUR_COUNT * 3600, 3600):
        path = write_file(tmp_path / format_frigate_path("door", start_time), b"x")
        for entry in path, *path.parents[:3]:
            os.utime(entry, (start_time, start_time))
    scanner = DirectoryScanner(tmp_path)
    assert len(list(scanner.scan_tree())) == HOUR_COUNT
    return scanner


def test_cost_of_a_poll_does_not_depend_on_the_size_of_the_archive(scanner, monkeypatch):
    paths, get_file_status = [], directory_scanner.get_file_status
    monkeypatch.setattr(
        directory_scanner, "get_file_status", lambda path: paths.append(path) or get_file_status(path)
    )
    for _ in range(5):
        scanner.poll_tree()
    assert len(paths) <= 5 * (4 * BATCH_SIZE + 1)


def test_next_poll_finds_a_file_in_the_next_hour_and_ignores_hidden_ones(scanner, tmp_path):
    path = write_file(tmp_path / format_frigate_path("door", HOUR_COUNT * 3600), b"x")
    hidden_paths = {write_file(path.parent / name, b"x") for name in (".a.mp4", ".trash/a.mp4", "a.txt")}
    found_paths = {Path(file.path) for file in scanner.poll_tree()}
    assert path in found_paths and not hidden_paths & found_paths


def test_sweep_finds_changes_in_old_and_renamed_directories(scanner, tmp_path):
    overwritten, added = (write_file(tmp_path / format_frigate_path("door", time), b"xx") for time in (0, 10))
    renamed = write_file((tmp_path / "1970-01-02").rename(tmp_path / "saved") / "00/door/00.00.mp4", b"xx")
    found_paths = {Path(file.path) for _ in range(60) for file in scanner.poll_tree() if file.size == 2}
    assert found_paths == {overwritten, added, renamed}
