"""The types of input that the API accepts, and their validation."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from gaitcli.api.embedded_input import FRAMES_LABEL
from gaitcli.api.gallery_manager import StrPath
from gaitcli.errors import InputError, UsageError
from gaitcli.video.inputs import SourceError, list_videos
from gaitcli.video.urls import is_url, redact_url

Frames = Iterable[np.ndarray]  # Each frame is RGB uint8 [height, width, 3].
Input = StrPath | Frames
Source = str | Frames  # A validated input.


def validate_source(source: Input) -> Source:
    """Return `source` as a path string or an iterable of frames. Raises UsageError if it is neither."""
    if isinstance(source, str | os.PathLike) and isinstance(path := os.fspath(source), str):
        return path
    if isinstance(source, np.ndarray) and source.ndim != 4:
        raise UsageError(f"a frame array must be [frames, height, width, 3], got {list(source.shape)}")
    if not isinstance(source, Iterable) or isinstance(source, bytes | Mapping):
        raise UsageError(f"an input must be a path or an iterable of frames, got {type(source).__name__}")
    return source


def list_sources(
    inputs: Input | Iterable[Input], silhouettes: bool = False, recursive: bool = False
) -> list[Source]:
    """Validate one input or several, and expand each directory into its videos.

    Args:
        inputs: The inputs. A directory that contains no video is kept, to be read as an image sequence.
        silhouettes: Whether directories contain masks, in which case none is expanded.
        recursive: Whether to include the videos in subdirectories.

    Raises:
        UsageError: An input is neither a path nor an iterable of frames.
    """
    if isinstance(source := validate_source(inputs), str):  # type: ignore[arg-type]
        if source and not silhouettes and Path(source).is_dir():
            return [str(video) for video in list_videos(Path(source), recursive)] or [source]
        return [source]
    iterator = iter(source)
    if (first := next(iterator, None)) is None:
        return []
    items = chain([first], iterator)
    if isinstance(first, np.ndarray) and first.ndim != 4:
        return [items]
    return [source for item in items for source in list_sources(item, silhouettes, recursive)]


def get_source_label(source: Source) -> str:
    """Return the path of `source`, or `FRAMES_LABEL` if it is an iterable of frames."""
    return source if isinstance(source, str) else FRAMES_LABEL


def reject_url(label: str) -> None:
    """Raise InputError if `label` is a URL."""
    if is_url(label):
        raise SourceError(redact_url(label), "expected a file, got a stream URL", operation="watch")


def redact_source(label: str) -> str:
    """Return `label` for display, without credentials if it is a URL."""
    return redact_url(label) if is_url(label) else label


def get_error_reason(error: InputError, label: str) -> str:
    """Return the message of `error` without the input's `label`, for results that report it separately."""
    if isinstance(error, SourceError) and error.source in (str(Path(label)), redact_source(label)):
        return error.reason
    return str(error)
