"""A watched source that is one video file."""

import time
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from threading import Event

from gaitcli.video.files import VideoFile
from gaitcli.video.inputs import parse_filename_time
from gaitcli.video.live import ReceivedFrame


def estimate_start_time(video: VideoFile) -> float:
    """Return the Unix time of the first frame of `video`, from its metadata, its name or its mtime."""
    if recorded := video.recorded or parse_filename_time(video.path):
        return datetime.fromisoformat(recorded).timestamp()
    # A recorder last modifies a file at the end of the recording, but its clock may be ahead.
    return min(video.path.stat().st_mtime, time.time()) - (video.declared_seconds or 0)


class FileSource:
    """A `LiveSource` called `name` that reads the video at `path` once. `fps` overrides its timestamps."""

    def __init__(self, name: str, path: Path, fps: float | None) -> None:
        self.name, self._path, self._fps = name, path, fps

    def read_frames(self, stop: Event) -> Iterator[ReceivedFrame]:
        """Yield the file's frames unless `stop` is set. Raises `SourceError` if it is unreadable."""
        video = VideoFile(self._path, self._fps)
        epoch = estimate_start_time(video)
        with closing(iter(video)) as frames:
            yield from (ReceivedFrame(frame, epoch) for frame in frames if not stop.is_set())
