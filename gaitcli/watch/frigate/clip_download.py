"""Selects the part of a Frigate event to read, and downloads its clip."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gaitcli.config.schema import Config
from gaitcli.files import get_data_directory
from gaitcli.perception.zones import Zones
from gaitcli.video.files import VideoFile
from gaitcli.watch.frigate.client import FrigateClient, FrigateEvent, NotStoredError
from gaitcli.watch.frigate.clip_identification import EventClip
from gaitcli.watch.frigate.path_matching import MIN_INLIER_COUNT

PADDING_SECONDS = 2
MAX_KEY_FRAME_INTERVAL_SECONDS = 5  # by which a clip can start earlier than requested
MAX_CLIP_SECONDS = 60  # of a longer event, only the part with the most movement is read


@contextmanager
def download_clip(
    client: FrigateClient, event: FrigateEvent, ref: str, config: Config, accepts_short: bool
) -> Iterator[EventClip | None]:
    """Yield the clip of `event`, to be stored as `ref`. None means that nobody walked in the camera's zones.

    Raises:
        NotStoredError: The clip is missing, or it is short and `accepts_short` is false.
        FrigateError: The download failed.
        InputError: The clip is not a video.
    """
    if event.end_time is None:
        raise NotStoredError("the event has not ended")
    settings = config.resolve_source(event.camera)
    zones = Zones(settings.zones)
    start, end, path = _select_span(event, event.end_time, zones)
    if len(path) < MIN_INLIER_COUNT:
        yield None
        return
    with _create_clip_file() as (file, clip_path):
        if (start, end) == (event.start_time, event.end_time):
            client.download_event_clip(event.id, PADDING_SECONDS, file)
        else:
            client.download_camera_clip(event.camera, start - PADDING_SECONDS, end + PADDING_SECONDS, file)
        video = VideoFile(clip_path)
        extra_seconds = (video.declared_seconds or 0) - (end - start)
        # Each cut is rounded down, so a complete clip lacks less than a second of its padding.
        if extra_seconds < 2 * PADDING_SECONDS - 1 and not accepts_short:
            raise NotStoredError("the clip is incomplete")
        yield EventClip(
            video=video,
            ref=ref,
            source=event.camera,
            start_time=start,
            path=path,
            max_offset=max(extra_seconds, PADDING_SECONDS + MAX_KEY_FRAME_INTERVAL_SECONDS),
            expected_offset=max(extra_seconds - PADDING_SECONDS + 0.5, 0),  # measured back from the end
            required_seconds=None if accepts_short else end - start,
            zones=zones,
            false_name_rate=settings.false_name_rate,
            stores_thumbnail=config.thumbnails,
        )


@contextmanager
def _create_clip_file() -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a temporary file and a path to it. On Linux it has no name, so even a kill leaves no video."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            file = stack.enter_context(tempfile.TemporaryFile(dir=get_data_directory()))
            yield file, Path(f"/proc/self/fd/{file.fileno()}")
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "clip.mp4"
            yield stack.enter_context(path.open("wb")), path


def _select_span(event: FrigateEvent, end_time: float, zones: Zones) -> tuple[float, float, np.ndarray]:
    """Return the Unix times between which to read `event`, and its path in `zones` as `EventClip.path`."""
    points = [[seconds, x, y] for (x, y), seconds in event.path_data or ()]
    rows = [row for row in points if zones.contains_feet(np.array(row[1:] * 2), (1, 1))]
    path, start, end = np.array(sorted(rows)).reshape(-1, 3), event.start_time, end_time
    if end - start > MAX_CLIP_SECONDS and len(path):
        counts = np.searchsorted(path[:, 0], path[:, 0] + MAX_CLIP_SECONDS) - np.arange(len(path))
        start = float(path[counts.argmax(), 0])
        end = min(start + MAX_CLIP_SECONDS, end_time)
        path = path[(start <= path[:, 0]) & (path[:, 0] <= end)]
    return start, end, path - [start, 0, 0]
