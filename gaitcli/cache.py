"""The on-disk cache of stage results, with one subdirectory per input.

The cache holds silhouettes of bystanders, so it is readable only by its owner and limited in size and age.
"""

import hashlib
import logging
import math
import os
import re
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gaitcli.errors import UsageError
from gaitcli.files import write_atomically

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

DEFAULT_GIGABYTES = 2.0
DEFAULT_DAYS = 7.0
PRUNE_INTERVAL_SECONDS = 3600
LOW_WATERMARK = 0.9  # the fraction of the size limit to which a full cache is pruned
_DIGEST_PATTERN = re.compile(r"[0-9a-f]{32}")
_TAG_SUFFIX = ".mark"
UNATTRIBUTED_TAG = "unattributed"  # marks an input that shows somebody who was neither matched nor enrolled
MAX_INPUTS_PER_COMMAND = 1000  # scanning more would delay each command, so a larger cache is scanned hourly


def compute_digest(*parts: object) -> str:
    """Return a 32-digit hexadecimal digest of `repr(parts)`, for use as a cache key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True, kw_only=True)
class CacheUsage:
    """The number of cached inputs, the number of their entries, and the entries' total size."""

    inputs: int
    entries: int
    bytes: int


class Cache:
    """Stores named arrays under an input's `content_hash` and a stage's `key`.

    Args:
        directory: The cache directory. It is created on the first write.
        gigabytes: The size limit. The default is `GAIT_CACHE_GB`, or 2.
        days: The lifetime of an entry. The default is `GAIT_CACHE_DAYS`, or 7.

    Raises:
        UsageError: One of those environment variables is not a non-negative number.
    """

    def __init__(self, directory: Path, *, gigabytes: float | None = None, days: float | None = None) -> None:
        self.directory = Path(directory)
        self.gigabytes = _read_limit("GAIT_CACHE_GB", DEFAULT_GIGABYTES) if gigabytes is None else gigabytes
        self.days = _read_limit("GAIT_CACHE_DAYS", DEFAULT_DAYS) if days is None else days
        self._bytes_until_prune = 0.0
        self._last_prune_time = -math.inf

    def load(self, content_hash: str, key: str) -> dict[str, np.ndarray] | None:
        """Return the arrays under `content_hash` and `key`, or None if missing, expired or corrupt."""
        import numpy as np

        self.prune_if_due()
        path = self._get_entry_path(content_hash, key)
        try:
            if self._is_expired(path.stat()):
                return None
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None or archive.comment != _hash_member_names(archive):
                    return None
                return {name: np.lib.format.read_array(archive.open(name)) for name in archive.namelist()}
        except OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error:
            return None

    def store(self, content_hash: str, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Store `arrays` under `content_hash` and `key`. A write failure only causes a later cache miss."""
        import numpy as np

        path = self._get_entry_path(content_hash, key)
        try:
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            with (
                write_atomically(path) as temporary_path,
                zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            ):
                for name, array in arrays.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
                archive.comment = _hash_member_names(archive)
            self._bytes_until_prune -= path.stat().st_size
            self.prune_if_due()
        except OSError as error:
            logger.info("cannot write a cache entry: %s", error)

    def remove_input(self, content_hash: str) -> None:
        """Remove all entries, tags and attachments of the input with `content_hash`."""
        _remove_directory(self._get_input_directory(content_hash))

    def add_tag(self, content_hash: str, tag: str) -> None:
        """Add `tag`, which identifies a person, to the input with `content_hash`."""
        try:
            _get_tag_path(self._get_input_directory(content_hash), tag).touch(0o600)
        except OSError:  # Nothing is cached, or the disk is full and untagged entries could never be found.
            self.remove_input(content_hash)

    def copy_tag(self, source_tag: str, target_tag: str) -> None:
        """Add `target_tag` to every input that has `source_tag`."""
        for directory in self._list_input_directories():
            if _get_tag_path(directory, source_tag).exists():
                _get_tag_path(directory, target_tag).touch(0o600)

    def remove_tagged_inputs(self, tag: str) -> None:
        """Remove every input that may show the person `tag`: it has `tag`, `UNATTRIBUTED_TAG` or no tag."""
        for directory in self._list_input_directories():
            is_tagged = any(_get_tag_path(directory, name).exists() for name in (tag, UNATTRIBUTED_TAG))
            if is_tagged or not any(directory.glob(f"*{_TAG_SUFFIX}")):
                _remove_directory(directory)

    def create_attachment_path(self, content_hash: str, name: str) -> Path:
        """Return the path for a file `name` that is removed with the entries of `content_hash`."""
        for directory in (self.directory, self._get_input_directory(content_hash)):
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        return directory / name

    def get_usage(self) -> CacheUsage:
        """Return the current disk usage, including expired entries that have not been pruned."""
        entries = list(self._iterate_entries())
        input_count = len({path.parent for path, _ in entries})
        byte_count = sum(stat.st_size for _, stat in entries)
        return CacheUsage(inputs=input_count, entries=len(entries), bytes=byte_count)

    def prune_if_due(self) -> None:
        """Prune if the size limit may have been reached or `PRUNE_INTERVAL_SECONDS` have elapsed."""
        if self._bytes_until_prune < 0 or time.monotonic() - self._last_prune_time > PRUNE_INTERVAL_SECONDS:
            self.prune()

    def remove_expired_entries(self) -> None:
        """Prune, unless the cache is large and any process pruned it in the last `PRUNE_INTERVAL_SECONDS`."""
        with suppress(OSError):
            if len(os.listdir(self.directory)) > MAX_INPUTS_PER_COMMAND:  # noqa: PTH208  # Faster.
                marker = self.directory / "last-pruned"
                if marker.exists() and 0 <= time.time() - marker.stat().st_mtime < PRUNE_INTERVAL_SECONDS:
                    return
                marker.touch(0o600)
            self.prune()

    def prune(self) -> None:
        """Remove expired entries and, above the size limit, the oldest ones down to `LOW_WATERMARK`."""
        max_bytes, retained_bytes = self.gigabytes * 1e9, 0
        entries = sorted(self._iterate_entries(), key=lambda entry: -entry[1].st_mtime)
        is_full = sum(stat.st_size for _, stat in entries if not self._is_expired(stat)) > max_bytes
        for path, stat in entries:
            limit = max_bytes * LOW_WATERMARK if retained_bytes else max_bytes
            if self._is_expired(stat) or (is_full and retained_bytes + stat.st_size > limit):
                with suppress(OSError):
                    path.unlink()
                    if all(sibling.suffix == _TAG_SUFFIX for sibling in path.parent.iterdir()):
                        _remove_directory(path.parent)
            else:
                retained_bytes += stat.st_size
        # Other processes may write too, so each one claims only a fraction of the free space.
        self._bytes_until_prune = min(max_bytes - retained_bytes, max_bytes * (1 - LOW_WATERMARK))
        self._last_prune_time = time.monotonic()

    def clear(self) -> None:
        """Remove every input. Files in `directory` that the cache did not create are kept."""
        for directory in self._list_input_directories():
            _remove_directory(directory)

    def _get_input_directory(self, content_hash: str) -> Path:
        return self.directory / compute_digest(content_hash)

    def _get_entry_path(self, content_hash: str, key: str) -> Path:
        return self._get_input_directory(content_hash) / f"{compute_digest(key)}.zip"

    def _list_input_directories(self) -> list[Path]:
        return [path for path in self.directory.glob("*/") if _DIGEST_PATTERN.fullmatch(path.name)]

    def _iterate_entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        for directory in self._list_input_directories():
            with suppress(OSError):  # Another process may be pruning concurrently.
                yield from [(path, path.stat()) for path in directory.iterdir() if path.suffix != _TAG_SUFFIX]

    def _is_expired(self, stat: os.stat_result) -> bool:
        return time.time() - stat.st_mtime > self.days * 86_400


def _get_tag_path(input_directory: Path, tag: str) -> Path:
    return input_directory / f"{compute_digest(tag)}{_TAG_SUFFIX}"


def _remove_directory(directory: Path) -> None:
    """Remove `directory`, deleting its tags last so that an interrupted removal can be found and repeated."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in sorted(directory.iterdir(), key=lambda path: path.suffix == _TAG_SUFFIX):
            path.unlink(missing_ok=True)
    with suppress(OSError):  # Another process may have just stored an entry.
        directory.rmdir()


def _hash_member_names(archive: zipfile.ZipFile) -> bytes:
    """Return a checksum of the member list, which the CRCs in a zip file do not cover."""
    return compute_digest(archive.namelist()).encode()


def _read_limit(variable: str, default: float) -> float:
    try:
        value = float(os.environ.get(variable) or default)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise UsageError(f"{variable} must be a non-negative number, got {os.environ[variable]!r}")
    return value
