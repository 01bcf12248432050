"""Reading frames from a video file."""

import logging
import queue
import threading
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import av

from gaitcli.video.clock import TimestampNormalizer
from gaitcli.video.decode import ALLOWED_FORMATS, METADATA_OPTIONS, Decoder
from gaitcli.video.frame import Frame, Recording
from gaitcli.video.hardware import select_hwaccel
from gaitcli.video.inputs import MAX_HOURS, MAX_VIDEO_BYTES, SourceError, check_file, normalize_iso_time
from gaitcli.walk import FPS

logger = logging.getLogger(__name__)

PREFETCH_FRAME_COUNT = 8
MAX_GAP_SECONDS = 3600  # a longer gap is the boundary between two concatenated recordings
_CREATION_TIME_TAGS = ("com.apple.quicktime.creationdate", "creation_time")


class VideoFile(Recording):
    """A recording in a video file. A truncated or corrupt file yields its decodable frames and a note.

    Args:
        path: The file.
        fps: A frame rate that overrides the file's timestamps, or None.

    Raises:
        SourceError: The file is unreadable, is not a video, or is over a limit. Iteration also raises it if
            the duration exceeds `MAX_HOURS` or no frame can be decoded.
    """

    def __init__(self, path: Path, fps: float | None = None) -> None:
        super().__init__()
        self.path, self._fps = Path(path), fps
        check_file(self.path, MAX_VIDEO_BYTES)
        with self._open_container() as container:
            stream = Decoder(container, self.path).stream
            self.declared_seconds = _get_declared_seconds(container, stream)
            tags = {name.lower(): text for name, text in (stream.metadata | container.metadata).items()}
            creation_times = (normalize_iso_time(tags.get(name, "")) for name in _CREATION_TIME_TAGS)
            self.recorded = next(filter(None, creation_times), None)

    def __iter__(self) -> Generator[Frame]:
        """Yield the frames. A background thread decodes them, so decoding overlaps with inference."""
        prefetched: queue.Queue[Frame | Exception | None] = queue.Queue(PREFETCH_FRAME_COUNT)
        stop = threading.Event()

        def prefetch_frames() -> None:
            try:
                with closing(self._decode_frames()) as frames:
                    while not stop.is_set():
                        frame = next(frames, None)
                        prefetched.put(frame)
                        if frame is None:
                            return
            except Exception as error:
                prefetched.put(error)

        thread = threading.Thread(target=prefetch_frames, daemon=True)
        thread.start()
        try:
            while (item := prefetched.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            stop.set()
            while not prefetched.empty():  # the thread may be blocked on a full queue
                prefetched.get()
            thread.join()

    def _open_container(self, hwaccel: Any = None) -> Any:
        options = {"format_whitelist": ALLOWED_FORMATS, "protocol_whitelist": "file"}
        try:
            return av.open(
                f"file:{self.path.absolute()}", container_options=options, hwaccel=hwaccel, **METADATA_OPTIONS
            )
        except PermissionError as error:
            raise SourceError(self.path, str(error.strerror)) from error
        except av.FFmpegError as error:
            reason = "not a video, or corrupt, or truncated before its index was written"
            raise SourceError(self.path, reason) from error

    def _decode_frames(self) -> Generator[Frame]:
        with self._open_container(select_hwaccel()) as container:
            decoder = Decoder(container, self.path, self._fps)
            codec = decoder.stream.codec_context
            codec.thread_type = "AUTO"
            logger.debug("decoding %s video at %dx%d", codec.name, codec.width, codec.height)
            for frame in decoder.decode_frames(TimestampNormalizer(MAX_GAP_SECONDS)):
                if frame.time > MAX_HOURS * 3600:
                    raise SourceError(self.path, f"longer than the limit of {MAX_HOURS} hours; split it")
                yield frame
            self.seconds, self.notes = decoder.seconds, self._collect_notes(decoder)
        if not self.seconds:
            raise SourceError(self.path, "no frame could be decoded; the file is corrupt")

    def _collect_notes(self, decoder: Decoder) -> list[str]:
        notes = []
        actual_seconds = max(decoder.demuxed_seconds, decoder.seconds)
        if self.declared_seconds and actual_seconds < self.declared_seconds - 0.3:
            notes.append(
                f"the file seems truncated: it ends after {actual_seconds:.1f} s, but its header declares "
                f"{self.declared_seconds:.1f} s; the decodable frames were used"
            )
        elif decoder.damage.error_count or decoder.demux_error:
            notes.append("the file is corrupt or truncated; the decodable frames were used")
        if decoder.lacks_timing and not self._fps:
            notes.append(f"the file has no timestamps; assumed {FPS} frames per second; set fps to override")
        if decoder.ignored_stream_count:
            notes.append(
                f"the file contains {decoder.ignored_stream_count + 1} video streams and only the largest "
                "was read; `ffmpeg -i FILE -map 0:v:N -c copy OUT.mkv` extracts another"
            )
        return notes


def _get_declared_seconds(container: Any, stream: Any) -> float | None:
    if container.format.name == "avi" and stream.frames:  # FFmpeg adjusts a truncated AVI's `duration`
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None
