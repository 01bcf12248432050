"""The health of running `watch` processes, each of which writes a status file and holds a lock on it."""

import json
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from gaitcli.files import get_data_directory

HEARTBEAT_TIMEOUT_SECONDS = 60  # an older status file means that the loop is blocked

SourceState = Literal["connecting", "watching", "waiting", "lost", "ended"]


@dataclass(kw_only=True)
class SourceStatus:
    """The state of one watched source.

    Attributes:
        name: The source's name in events.
        state: "waiting" means that a directory has no unread recording, and "ended" that a file was read.
        reason: Why the source is lost.
        fps: The frames processed per second, over the last few seconds.
        lag_seconds: The longest time for which a real-time frame waited, over the last few seconds.
        frame_count: The number of frames processed.
        dropped_count: The number of frames dropped.
        last_event: The time of the latest track event in this run, in ISO 8601.
        zones: The polygons in effect, by name.
    """

    name: str
    state: SourceState = "connecting"
    reason: str | None = None
    fps: float = 0.0
    lag_seconds: float = 0.0
    frame_count: int = 0
    dropped_count: int = 0
    last_event: str | None = None
    zones: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def is_down(self) -> bool:
        """Whether the source should be delivering frames and is not."""
        return self.state in ("connecting", "lost")


@dataclass(frozen=True, kw_only=True)
class WatchStatus:
    """The combined state of every `watch` process that uses this `GAIT_HOME`.

    Attributes:
        running: Whether there is such a process.
        responsive: Whether each one has updated its status within `HEARTBEAT_TIMEOUT_SECONDS`.
        sources: Their sources.
        undelivered: The number of events that await delivery, by sink.
        review_url: The address of the review page, if one of the processes serves it.
    """

    running: bool
    responsive: bool
    sources: list[SourceStatus]
    undelivered: dict[str, int]
    review_url: str | None

    @property
    def healthy(self) -> bool:
        """Whether `watch` is running and responsive, and no source is down."""
        return self.running and self.responsive and not any(source.is_down for source in self.sources)


class StatusFile:
    """The status file of this process. `review_url` is the address of the page that it serves, if any."""

    def __init__(self, review_url: str | None = None) -> None:
        self._review_url = review_url
        name = f"{os.getpid()}-{secrets.token_hex(4)}"  # processes in different containers share IDs
        self._path, self._lock = _get_status_directory() / f"{name}.json", create_process_lock(name)
        self._lock.acquire()
        _list_live_files()

    def write(self, sources: Sequence[SourceStatus], undelivered: dict[str, int]) -> None:
        """Replace the file's content with `sources` and `undelivered`. Raises OSError if that fails."""
        record = {"sources": [asdict(source) for source in sources], "undelivered": undelivered}
        temporary_path = self._path.with_suffix(".partial")  # not synced: it is rewritten every few seconds
        temporary_path.write_text(json.dumps(record | {"review_url": self._review_url}))
        temporary_path.replace(self._path)

    def close(self) -> None:
        """Release the lock and remove the file."""
        self._lock.release()
        _remove_files(self._path)


def read_status() -> WatchStatus:
    """Return the state of the running `watch` processes."""
    sources, ages, review_url = [], [], None
    undelivered: dict[str, int] = {}
    for path in _list_live_files():
        with suppress(FileNotFoundError):  # the process has just exited
            record = json.loads(path.read_text())
            ages.append(time.time() - path.stat().st_mtime)
            sources += [SourceStatus(**source) for source in record["sources"]]
            undelivered |= record["undelivered"]
            review_url = review_url or record["review_url"]
    is_responsive = bool(ages) and max(ages) < HEARTBEAT_TIMEOUT_SECONDS
    return WatchStatus(
        running=bool(ages),
        responsive=is_responsive,
        sources=sources,
        undelivered=undelivered,
        review_url=review_url,
    )


def create_process_lock(name: str) -> FileLock:
    """Return the lock `name` of this `GAIT_HOME`. The operating system releases it when its holder exits."""
    _get_status_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
    return FileLock(_get_status_directory() / f"{name}.lock", thread_local=False)


def _list_live_files() -> list[Path]:
    """Return the status files of running processes, and remove those of killed ones."""
    live_paths = []
    for path in sorted(_get_status_directory().glob("[0-9]*.json")):
        try:
            with create_process_lock(path.stem).acquire(blocking=False):
                path.unlink(missing_ok=True)
            _remove_files(path)
        except Timeout:
            live_paths.append(path)
    return live_paths


def _get_status_directory() -> Path:
    return get_data_directory() / "status"


def _remove_files(path: Path) -> None:
    for suffix in (".json", ".lock", ".partial"):
        with suppress(OSError):
            path.with_suffix(suffix).unlink()
