"""Finds new and modified videos in a directory tree, at a cost per poll that is independent of its size."""

import heapq
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gaitcli.video.inputs import VIDEO_SUFFIXES

# Each poll checks this many of the most recently modified directories, and as many others in rotation.
# The same holds for files.
BATCH_SIZE = 100
MTIME_RESOLUTION_SECONDS = 2.0  # of the coarsest file system, FAT


class FileStatus(NamedTuple):
    """The state of the file at `path`. Any write changes it."""

    path: str
    size: int
    mtime_ns: int
    inode: int


def get_file_status(path: str) -> FileStatus | None:
    """Return the status of the file at `path`, or None if it is inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116  # pathlib would double the cost of a scan
    except OSError:
        return None
    return FileStatus(path, status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(slots=True)
class _Listing:
    version: tuple[int, int] | None = None  # the directory's mtime_ns and inode
    changed_at: float = 0.0
    is_current: bool = False  # it was made so long after `changed_at` that any later change alters `version`
    videos: tuple[str, ...] = ()
    subdirectories: set[str] = field(default_factory=set)


class DirectoryScanner:
    """Polls the tree at `root`. Hidden entries and symbolic links to directories are ignored."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._listings: dict[str, _Listing] = {}
        self._recent_directories: OrderedDict[str, None] = OrderedDict()
        self._recent_files: OrderedDict[str, None] = OrderedDict()
        self._directory_sweep: Iterator[str] = iter(())
        self._file_sweep: Iterator[str] = iter(())

    @property
    def recent_files(self) -> list[str]:
        """The paths that every poll checks, the most recently modified first."""
        return list(reversed(self._recent_files))

    def scan_tree(self) -> Iterator[FileStatus]:
        """Yield every video. Exhaust this iterator once, before the first poll."""
        newest: list[tuple[int, str]] = []
        for status in filter(None, map(get_file_status, self._update_listing(self._root))):
            heapq.heappush(newest, (status.mtime_ns, status.path))
            if len(newest) > BATCH_SIZE:
                heapq.heappop(newest)
            yield status
        for _, path in sorted(newest):
            self.mark_recent(path)
        versions = ((listing.version or (0, 0), path) for path, listing in self._listings.items())
        for _, directory in reversed(heapq.nlargest(BATCH_SIZE, versions)):
            self._mark_directory_recent(directory)

    def poll_tree(self) -> list[FileStatus]:
        """Return the videos that have appeared since the last call, and a batch of the others."""
        directories = [*islice(self._directory_sweep, BATCH_SIZE)]
        if len(directories) < BATCH_SIZE:
            self._directory_sweep = iter(list(self._listings))
        paths = [*islice(self._file_sweep, BATCH_SIZE)]
        if len(paths) < BATCH_SIZE:
            self._file_sweep = self._iterate_videos()
        for directory in {self._root, *self._recent_directories, *directories}:
            if directory == self._root or directory in self._listings:
                paths += self._update_listing(directory)
        return list(filter(None, map(get_file_status, {*paths, *self._recent_files})))

    def mark_recent(self, path: str) -> None:
        """Check the file at `path` in every poll, until `BATCH_SIZE` others have been marked."""
        _move_to_end(self._recent_files, path)

    def _mark_directory_recent(self, directory: str) -> None:
        """Its ancestors are marked too, because the next hour's or day's directory appears in one of them."""
        for path in (Path(directory), *Path(directory).parents):
            if str(path) in self._listings:
                _move_to_end(self._recent_directories, str(path))

    def _iterate_videos(self) -> Iterator[str]:
        for directory, listing in list(self._listings.items()):
            yield from (f"{directory}{os.sep}{name}" for name in listing.videos)

    def _update_listing(self, directory: str) -> Iterator[str]:
        """List `directory` if it has changed, and any new subdirectories. Yield the paths of new videos."""
        listing, now = self._listings.setdefault(directory, _Listing()), time.monotonic()
        if (status := get_file_status(directory)) is None:
            return
        version = status.mtime_ns, status.inode
        if version == listing.version and listing.is_current:
            return
        try:
            videos, subdirectories = _list_directory(directory)
        except OSError:  # the next sweep tries again
            return
        if version != listing.version:
            listing.version, listing.changed_at = version, now
            if self._recent_directories:  # otherwise `scan_tree` is running, and selects them at its end
                self._mark_directory_recent(directory)
        listing.is_current = now - listing.changed_at > MTIME_RESOLUTION_SECONDS
        new_videos, listing.videos = set(videos).difference(listing.videos), videos
        yield from (f"{directory}{os.sep}{name}" for name in new_videos)
        previous, listing.subdirectories = listing.subdirectories, subdirectories
        for subdirectory in previous - subdirectories:
            self._remove_listing(subdirectory)
        for subdirectory in subdirectories - previous:
            yield from self._update_listing(subdirectory)

    def _remove_listing(self, directory: str) -> None:
        for subdirectory in self._listings.pop(directory).subdirectories:
            self._remove_listing(subdirectory)


def _list_directory(directory: str) -> tuple[tuple[str, ...], set[str]]:
    """Return the names of the videos and the paths of the subdirectories."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    suffixes = tuple(VIDEO_SUFFIXES)
    names = (entry.name for entry in visible if entry.name.lower().endswith(suffixes) and not entry.is_dir())
    subdirectories = {entry.path for entry in visible if entry.is_dir(follow_symlinks=False)}
    return tuple(map(sys.intern, names)), subdirectories  # Frigate repeats its names every hour


def _move_to_end(paths: OrderedDict[str, None], path: str) -> None:
    paths[path] = None
    paths.move_to_end(path)
    if len(paths) > BATCH_SIZE:
        paths.popitem(last=False)
