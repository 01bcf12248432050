"""Joins a recorder's consecutive segments into one sequence of frames."""

import hashlib
import zlib
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from gaitcli.video.clock import TimestampNormalizer, compute_frame_index
from gaitcli.video.decode import Decoder
from gaitcli.video.files import MAX_GAP_SECONDS, VideoFile
from gaitcli.video.frame import MAX_DUPLICATE_DIFFERENCE, Frame, Recording
from gaitcli.video.inputs import MIN_FPS, SourceError
from gaitcli.video.segment_names import SegmentName

BOUNDARY_FRAME_COUNT = 7  # compared on each side of a boundary; covers frames duplicated from 5 to 25 fps
# Limits on the change across a boundary, relative to the change over two frame intervals beside it. A true
# boundary gives about 0.6. Set on KTH people 01-12; see benchmarks/segment_boundaries.py.
MAX_TIMED_CHANGE_RATIO, MAX_COUNTED_CHANGE_RATIO = 1.25, 0.85
# Fractions of a thumbnail's pixels. A key frame or a digit of an on-screen clock changes less than the first.
MAX_STATIC_CHANGE, MIN_MOTION_CHANGE = 0.001, 0.002


class ContentFingerprint(NamedTuple):
    """Identifies a video by its packets, which stay the same while a recorder extends or finalizes the file.

    Attributes:
        head: The digest of the first packet.
        checksums: A byte of the running checksum for each packet. Those of an incomplete file are a prefix of
            those of the complete one.
        is_final: Whether the file has every packet that its index declares, and so cannot grow.
    """

    head: bytes
    checksums: bytes
    is_final: bool


class SegmentFile(VideoFile):
    """A `VideoFile` that may be a segment, or incomplete. Methods raise `SourceError` if it is unreadable."""

    def read_first_frames(self) -> list[Frame]:
        """Return the first `BOUNDARY_FRAME_COUNT` frames."""
        with closing(iter(self)) as frames:
            return list(islice(frames, BOUNDARY_FRAME_COUNT))

    def read_last_frames(self) -> list[Frame]:
        """Return the last `BOUNDARY_FRAME_COUNT` frames. Their times are not from the start of the file."""
        with self._open_container() as container:
            decoder = Decoder(container, self.path, self._fps)
            stream = decoder.stream
            if stream.frames and stream.duration:  # without an index, a seek may miss the key frame
                tail_ticks = int(BOUNDARY_FRAME_COUNT / MIN_FPS / stream.time_base)
                with suppress(av.FFmpegError):
                    container.seek((stream.start_time or 0) + stream.duration - tail_ticks, stream=stream)
            frames = decoder.decode_frames(TimestampNormalizer(MAX_GAP_SECONDS))
            return list(deque(frames, BOUNDARY_FRAME_COUNT))

    def compute_fingerprint(self) -> ContentFingerprint:
        """Read the video's packets, without decoding them, and return their fingerprint."""
        head, checksums, checksum, intact_count = b"", bytearray(), 0, 0
        with self._open_container() as container:
            stream = Decoder(container, self.path).stream
            with suppress(av.FFmpegError, IndexError):  # the end of an incomplete file
                for packet in container.demux(stream):
                    if not (data := bytes(packet)):
                        continue
                    if not data.strip(b"\0"):  # preallocated, and not written yet
                        break
                    head = head or hashlib.sha256(data).digest()[:16]
                    checksum = zlib.crc32(data, checksum)
                    checksums.append(checksum & 0xFF)
                    intact_count += not packet.is_corrupt
            is_final = 0 < stream.frames == intact_count
        if is_final:  # the suffix keeps it from being a prefix of a longer video's checksums
            return ContentFingerprint(head, bytes(checksums) + checksum.to_bytes(4), True)
        if len(checksums) < 2:
            raise SourceError(self.path, "the file is corrupt, or truncated before its first frames")
        return ContentFingerprint(head, bytes(checksums[:-1]), False)  # the last packet may be partial


def measure_motion(frames: Sequence[Frame]) -> float:
    """Return the largest fraction of pixels that changes over two frame intervals within `frames`."""
    pairs = zip(frames, frames[2:] or frames[1:], strict=False)
    return max(starmap(_measure_change, pairs), default=0.0)


def is_continuous(name: SegmentName, last_frames: Sequence[Frame], first_frames: Sequence[Frame]) -> bool:
    """Return whether the image continues across the boundary between two segments with consecutive names.

    Args:
        name: The name of either segment. A counter does not show that no time has passed, so with a counter
            the same motion must be visible on both sides.
        last_frames: The last `BOUNDARY_FRAME_COUNT` frames of the earlier segment.
        first_frames: As many first frames of the later segment.
    """
    if not last_frames or not first_frames or last_frames[-1].size != first_frames[0].size:
        return False
    if name.start_time is None:
        motion = min(measure_motion(last_frames[-3:]), measure_motion(first_frames[:3]))
        if motion < MIN_MOTION_CHANGE:
            return False
        max_change = MAX_COUNTED_CHANGE_RATIO * motion
    else:
        max_change = MAX_TIMED_CHANGE_RATIO * max(measure_motion(last_frames), measure_motion(first_frames))
    return _measure_change(last_frames[-1], first_frames[0]) <= max_change + MAX_STATIC_CHANGE


class Timeline:
    """Shifts the frames of consecutive segments onto one time axis.

    Attributes:
        offset: The time at which the current segment starts. Add its duration before the next one.
    """

    def __init__(self) -> None:
        self.offset = 0.0
        self._last_index = -1

    def shift_frame(self, frame: Frame) -> Frame | None:
        """Return `frame` at its time on the axis, or None if an earlier frame has that frame index."""
        if (index := compute_frame_index(self.offset + frame.time)) <= self._last_index:
            return None
        self._last_index = index
        return replace(frame, time=self.offset + frame.time)


class JoinedRecording(Recording):
    """The video files at `paths` as one recording. `fps` overrides their timestamps."""

    def __init__(self, paths: Sequence[Path], fps: float | None) -> None:
        super().__init__()
        self._videos = [VideoFile(path, fps) for path in paths]
        self.declared_seconds = sum(video.declared_seconds or 0 for video in self._videos) or None

    def __iter__(self) -> Generator[Frame]:
        timeline = Timeline()
        for video in self._videos:
            with closing(iter(video)) as frames:
                yield from filter(None, map(timeline.shift_frame, frames))
            timeline.offset += video.seconds
        self.seconds = timeline.offset


def _measure_change(before: Frame, after: Frame) -> float:
    if before.size != after.size:
        return 1.0
    return float(np.mean(cv2.absdiff(before.thumbnail, after.thumbnail) > MAX_DUPLICATE_DIFFERENCE))
