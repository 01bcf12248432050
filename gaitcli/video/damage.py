"""Tracks which decoded frames depend on lost or corrupt data."""

import math
from collections import deque
from typing import Any

from gaitcli.video.h264 import has_frame_number_gap

MAX_DAMAGE_SECONDS = 2.0  # without a key frame; by then a walker has left the damaged region
MIN_WITHHELD_PACKETS = 3  # fewer packets without a frame can be fields or invisible reference frames
GAP_INTERVALS = 1.5  # nominal frame intervals between two timestamps, above which a frame may be missing
HISTORY_PACKETS = 256


class DamageMonitor:
    """Follows one stream's packets and frames. An error propagates from its frame to the next key frame.

    A timestamp is in seconds on the source's clock, and is None if the source has none.

    Args:
        codec: The stream's `av.CodecContext`.
        interval: The nominal frame interval in seconds.

    Attributes:
        error_count: The number of losses and of corrupt packets and frames so far.
    """

    def __init__(self, codec: Any, interval: float) -> None:
        self._codec, self._max_step = codec, GAP_INTERVALS * interval
        self.error_count = 0
        self._previous_packet: Any = None
        self._packet_timestamps: deque[float] = deque(maxlen=HISTORY_PACKETS)
        self._error_timestamps: deque[float | None] = deque(maxlen=HISTORY_PACKETS)
        self._previous_timestamp: float | None = None
        self._previous_seconds = self._error_seconds = self._start_seconds = self._end_seconds = -math.inf

    def add_packet(self, packet: Any, timestamp: float | None, has_failed: bool) -> None:
        """Record `packet`, whose frame has `timestamp`. `has_failed` is whether the decoder rejected it."""
        if has_failed or packet.is_corrupt or self._follows_lost_reference(packet):
            self.error_count += 1
            self._error_timestamps.append(timestamp)
        if timestamp is not None and not packet.is_discard:
            self._packet_timestamps.append(timestamp)
        self._previous_packet = packet

    def add_frame(self, av_frame: Any, timestamp: float | None, seconds: float) -> None:
        """Record the next decoded `av_frame`, which has `timestamp` and is `seconds` from the start."""
        has_error = self._has_withheld_frames(timestamp) or av_frame.is_corrupt
        self.error_count += has_error
        errors = self._error_timestamps
        while errors and (errors[0] is None or timestamp is None or errors[0] <= timestamp):
            errors.popleft()
            has_error = True
        if has_error:
            if self._end_seconds < self._previous_seconds:
                self._start_seconds = self._previous_seconds
            self._error_seconds = self._end_seconds = seconds
        if av_frame.key_frame and not av_frame.is_corrupt:
            self._error_seconds = -math.inf
        elif seconds - self._error_seconds <= MAX_DAMAGE_SECONDS:
            self._end_seconds = seconds
        self._previous_timestamp, self._previous_seconds = timestamp, seconds

    def finish(self) -> None:
        """Record the end of the stream, after the decoder was flushed."""
        if self._packet_timestamps:
            self.error_count += self._has_withheld_frames(self._packet_timestamps[-1])

    def is_damaged(self, seconds: float) -> bool:
        """Return whether the frame at `seconds`, one of the last two, is damaged or is next to an error.

        The frames on both sides of an error count, so that a track that it ends or starts has the cause.
        """
        return self._start_seconds <= seconds <= self._end_seconds

    def _follows_lost_reference(self, packet: Any) -> bool:
        """A timestamp gap alone is no evidence: cameras also skip frames before they encode them."""
        previous = self._previous_packet
        if self._codec.name != "h264" or previous is None or packet.is_keyframe:
            return False
        if (
            None in (packet.dts, previous.dts)
            or (packet.dts - previous.dts) * packet.time_base < self._max_step
        ):
            return False
        return has_frame_number_gap(self._codec.extradata or b"", bytes(previous), bytes(packet))

    def _has_withheld_frames(self, timestamp: float | None) -> bool:
        """FFmpeg outputs nothing for some packets whose references are missing."""
        previous = self._previous_timestamp
        if previous is None or timestamp is None or timestamp - previous < self._max_step:
            return False
        return sum(previous < other < timestamp for other in self._packet_timestamps) >= MIN_WITHHELD_PACKETS
