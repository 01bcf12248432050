"""Input discovery, input limits and recording timestamps. Imports no decoder."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from numbers import Real
from pathlib import Path

from gaitcli.errors import InputError, UsageError

MAX_VIDEO_BYTES = 256 * 10**9
MAX_IMAGE_BYTES = 256 * 10**6  # twice the size of an uncompressed 8K image with alpha
MAX_SIDE = 8192  # pixels
MAX_HOURS = 24
MIN_FPS, MAX_FPS = 5, 1000
MAX_PEOPLE = 60  # visible in one frame

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset({
    ".264", ".265", ".3g2", ".3gp", ".asf", ".avc", ".avi", ".dav", ".dv", ".flv", ".h264", ".h265", ".hevc",
    ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg",
    ".mts", ".mxf", ".nut", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
})  # fmt: skip
FILENAME_TIME_PATTERN = re.compile(
    r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)"
    r"(?:\.\d{3}|[-.]\d{6})?(Z?)(?!\d)"  # a fraction of a second is matched, but ignored
)
_FRIGATE_PATH_PATTERN = re.compile(
    r"(?P<root>.*)/(?P<date>\d{4}-\d\d-\d\d)/(?P<hour>\d\d)/(?P<camera>[^/]+)/"
    r"(?P<minute>\d\d)\.(?P<second>\d\d)\.mp4",
    re.DOTALL,
)


class SourceError(InputError):
    """An input error that keeps the input's name separate from the cause.

    Args:
        source: Path or display name of the input. It must contain no credentials.
        reason: The cause and remedy, without the input's name.
        parameters: As for `GaitError`.
        operation: As for `GaitError`.
    """

    def __init__(
        self, source: object, reason: str, *, parameters: Sequence[str] = (), operation: str | None = None
    ) -> None:
        super().__init__(reason, parameters=parameters, operation=operation)
        self.source, self.reason = str(source), reason
        self.args = (self.source, reason)  # pickle passes `args` to the constructor

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a case-insensitive sort key for the stem of `path` that orders `f9` before `f10`."""
    parts = re.split(r"([0-9]+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def list_visible_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """List the entries of `directory` that have one of the lowercase `suffixes`, in natural order.

    Hidden entries, such as the `._*` files that macOS creates, are skipped.

    Raises:
        SourceError: `directory` cannot be listed.
    """
    try:
        paths = [path for path in directory.iterdir() if path.suffix.lower() in suffixes]
    except OSError as error:
        raise SourceError(directory, str(error.strerror)) from error
    visible_paths = (path for path in paths if not path.name.startswith("."))
    return sorted(visible_paths, key=lambda path: (get_natural_sort_key(path), path.name))


def list_images(directory: Path) -> list[Path]:
    """List the image files of `directory` in frame order, with or without zero-padded numbers."""
    return list_visible_files(directory, IMAGE_SUFFIXES)


def list_videos(directory: Path, recursive: bool = False) -> list[Path]:
    """List the video files of `directory` and then, if `recursive`, those of its subdirectories.

    Symbolic links to directories are not followed.
    """
    videos = [path for path in list_visible_files(directory, VIDEO_SUFFIXES) if not path.is_dir()]
    for subdirectory in sorted(directory.glob("[!.]*/"), key=get_natural_sort_key) if recursive else []:
        with suppress(InputError):  # an unreadable subdirectory, such as lost+found
            videos += [] if subdirectory.is_symlink() else list_videos(subdirectory, recursive)
    return videos


def check_file(path: Path, max_bytes: int) -> int:
    """Validate an input file without opening it, and return its size in bytes.

    Raises:
        SourceError: `path` is missing, not a regular file, empty, or larger than `max_bytes`.
    """
    try:
        status = path.stat()
    except FileNotFoundError as error:
        raise SourceError(path, "no such file") from error
    except OSError as error:
        raise SourceError(path, str(error.strerror)) from error
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(path, "not a file")
    if not status.st_size:
        raise SourceError(path, "the file is empty")
    if status.st_size > max_bytes:
        raise SourceError(path, f"{status.st_size / 1e9:.3g} GB is over the limit of {max_bytes / 1e9:g} GB")
    return status.st_size


def check_image_size(source: object, width: int, height: int) -> None:
    """Raise a `SourceError` for `source` if `width` or `height` exceeds `MAX_SIDE` pixels."""
    if max(width, height) > MAX_SIDE:
        raise SourceError(source, f"{width}x{height} is over the limit of {MAX_SIDE} pixels per side")


def check_fps(fps: object) -> None:
    """Raise `UsageError` unless `fps` is None or a number from `MIN_FPS` to `MAX_FPS`."""
    if fps is not None and not (isinstance(fps, Real) and MIN_FPS <= float(fps) <= MAX_FPS):
        raise UsageError(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {fps!r}", parameters=("fps",))


def normalize_iso_time(text: str) -> str | None:
    """Return `text` as ISO 8601 with a UTC offset (local by default), or None if it is not a valid time."""
    try:
        time = datetime.fromisoformat(text)
        # A camera whose clock was never set counts from 1904 or 1970.
        return (time if time.tzinfo else time.astimezone()).isoformat() if time.year > 1980 else None
    except ValueError, OverflowError:
        return None


def match_frigate_path(path: Path) -> re.Match[str] | None:
    """Match `path` against Frigate's layout, `ROOT/YYYY-MM-DD/HH/CAMERA/MM.SS.mp4`, with named groups."""
    return _FRIGATE_PATH_PATTERN.fullmatch(Path(os.path.abspath(path)).as_posix())  # noqa: PTH100


def parse_filename_time(path: Path) -> str | None:
    """Return the ISO 8601 time in the name of `path`, or None if it contains none.

    Recorders use names such as `door_2030-06-30_09-18-04.mp4` and `20300630T091804Z.ts`. Frigate's paths are
    in UTC.
    """
    if match := match_frigate_path(path):
        return normalize_iso_time(match.expand(r"\g<date>T\g<hour>:\g<minute>:\g<second>Z"))
    match = FILENAME_TIME_PATTERN.search(path.stem)
    return normalize_iso_time("{}-{}-{}T{}:{}:{}{}".format(*match.groups())) if match else None
