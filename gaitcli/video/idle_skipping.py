"""Decodes only the key frames of a live stream while nothing moves in it.

A group of pictures (GOP) is a key frame and the packets up to the next one. While the scene is idle, whole
GOPs are buffered. They are discarded if the next key frame shows no motion, and decoded otherwise, so the
start of a walk is not lost. Packet sizes can end the wait early. They never justify skipping, because at a
constant bit rate a walker does not change them.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import av

from gaitcli.video.clock import TimestampNormalizer
from gaitcli.video.decode import Decoder
from gaitcli.video.decoded_frame import convert_frames
from gaitcli.video.frame import Frame
from gaitcli.video.live import Heartbeat, ReceivedFrame

SKIPPABLE_CODECS = ("h264", "hevc")  # a new decoder needs only their extradata to decode a key frame
IDLE_DELAY_SECONDS = 4.0  # without activity before skipping starts, so that the last tracks have ended
MOTION_CHECK_SECONDS = 0.5  # between the frames that are compared while every frame is decoded
GOP_TOLERANCE = 1.05  # cameras round a key-frame interval to whole frames, and their timestamps jitter
MAX_PACKET_GROWTH = 1.5  # relative to the largest recent packet; a false alarm costs only CPU time
RECENT_GOP_COUNT = 8  # rate control varies the packet sizes of an idle scene from one GOP to the next


@dataclass(kw_only=True)
class IdlePolicy:
    """When one source's frames may be skipped.

    Attributes:
        max_skip_seconds: The longest time between two decoded frames. A person who enters and leaves the
            view within this time can be missed.
        has_motion: Returns whether a person may have moved between two frames of one size.
        is_occupied: Whether a person is being tracked, even a motionless one. The consumer's thread sets it.
    """

    max_skip_seconds: float
    has_motion: Callable[[Frame, Frame], bool]
    is_occupied: bool = False


@dataclass
class _GopStatistics:
    start_timestamp: float | None = None
    seconds: float = math.inf  # from the key frame to the latest packet; infinite without timestamps
    packet_count: int = 1
    max_packet_size: int = 0  # in bytes, excluding the key frame


class IdleSkipper:
    """Reads the stream of `decoder`, which has one of `SKIPPABLE_CODECS`, as `policy` allows."""

    def __init__(self, decoder: Decoder, normalizer: TimestampNormalizer, policy: IdlePolicy) -> None:
        self._decoder, self._normalizer, self._policy = decoder, normalizer, policy
        self._max_skip_seconds = GOP_TOLERANCE * policy.max_skip_seconds
        self._packets = self._measure_gops(decoder.read_packets())
        self._gop = _GopStatistics()
        self._recent_gops: deque[_GopStatistics] = deque(maxlen=RECENT_GOP_COUNT)
        self._reference: Frame | None = None  # the latest frame that was checked for motion
        self._activity_time = 0.0
        self._idle_key_frame: tuple[Any, Frame] | None = None  # the packet at which skipping starts, decoded
        # A separate decoder leaves the main one able to continue if a key frame shows motion.
        codec = decoder.stream.codec_context
        self._key_frame_codec: Any = av.CodecContext.create(codec.name, "r")
        self._key_frame_codec.extradata, self._key_frame_codec.thread_count = codec.extradata, 1

    def read_items(self) -> Iterator[ReceivedFrame | Heartbeat]:
        """Yield the decoded frames in order, and a heartbeat for each packet that is buffered instead."""
        buffered: list[Any] = []
        resume_time = 0.0
        while True:
            packets = chain(buffered, self._read_until_idle())
            for frame in self._decoder.decode_frames(self._normalizer, packets=packets):
                if self._reference is None or frame.time - self._reference.time >= MOTION_CHECK_SECONDS:
                    self._check_activity(frame)
                    self._reference = frame
                yield ReceivedFrame(frame, delay_seconds=max(resume_time - frame.time, 0))
            if self._idle_key_frame is None:
                return
            buffered, resume_time = yield from self._skip_gops(*self._idle_key_frame)
            self._idle_key_frame = None

    def _read_until_idle(self) -> Iterator[Any]:
        """Yield packets, and stop at a key frame from which skipping can start."""
        for packet in self._packets:
            is_quiet = self._reference and self._reference.time - self._activity_time >= IDLE_DELAY_SECONDS
            is_after_short_gop = (
                packet.is_keyframe and self._recent_gops[-1].seconds <= self._max_skip_seconds
            )
            if is_quiet and is_after_short_gop and (frame := self._decode_idle_key_frame(packet)):
                self._idle_key_frame = packet, frame
                return
            yield packet

    def _skip_gops(
        self, key_packet: Any, key_frame: Frame
    ) -> Generator[ReceivedFrame | Heartbeat, None, tuple[list[Any], float]]:
        """Yield key frames until decoding must resume. Return the buffered packets and the last one's time.

        The first buffered packet is the last yielded key frame, so that image is yielded twice.
        """
        while True:
            timestamp = self._decoder.get_timestamp(key_packet)
            seconds = self._normalizer.normalize_timestamp(timestamp, self._decoder.interval)
            if seconds is None:  # the source's clock was set back
                return [key_packet], 0.0
            self._reference = replace(key_frame, time=seconds)
            yield ReceivedFrame(self._reference)
            buffered, complete_seconds = [key_packet], 0.0  # the duration of the complete buffered GOPs
            max_packet_size = MAX_PACKET_GROWTH * max(gop.max_packet_size for gop in self._recent_gops)
            for packet in self._packets:
                buffered.append(packet)
                gop_seconds = self._recent_gops[-1].seconds
                complete_seconds += gop_seconds if packet.is_keyframe else 0
                buffered_seconds = complete_seconds + self._gop.seconds
                is_too_large = not packet.is_keyframe and packet.size > max_packet_size
                if is_too_large or buffered_seconds > self._max_skip_seconds:
                    return buffered, seconds + min(buffered_seconds, self._max_skip_seconds)
                if packet.is_keyframe and buffered_seconds + gop_seconds > self._max_skip_seconds:
                    break  # the next key frame would be too late
                yield Heartbeat()
            else:
                return buffered, 0.0
            if not (frame := self._decode_idle_key_frame(packet)):
                return buffered, seconds + buffered_seconds
            key_packet, key_frame = packet, frame

    def _decode_idle_key_frame(self, packet: Any) -> Frame | None:
        """Return the frame of `packet` if it is an intact key frame and shows no activity."""
        codec = self._key_frame_codec
        try:
            (av_frame,) = codec.decode(packet) + codec.decode(None)
        except av.FFmpegError, ValueError:
            return None
        finally:
            codec.flush_buffers()
        # With gradual intra refresh, a packet that is flagged as a key frame depends on earlier ones.
        is_intra = av_frame.pict_type == av.video.frame.PictureType.I
        if not is_intra or av_frame.is_corrupt or av_frame.interlaced_frame or self._reference is None:
            return None
        timed_frame = self._reference.time, av_frame
        (frame,) = convert_frames([timed_frame], self._decoder.pixel_aspect, is_damaged=lambda _: False)
        return None if self._check_activity(frame) else frame

    def _check_activity(self, frame: Frame) -> bool:
        """Return and record whether a person is tracked, or `frame` differs from the reference frame."""
        reference, policy = self._reference, self._policy
        is_static = reference and reference.size == frame.size and not policy.has_motion(reference, frame)
        if is_active := policy.is_occupied or not is_static:
            self._activity_time = frame.time
        return is_active

    def _measure_gops(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            gop, timestamp = self._gop, self._decoder.get_timestamp(packet)
            if timestamp is None or gop.start_timestamp is None:
                gop.seconds = math.inf
            else:  # the packet count bounds a GOP whose timestamps are constant
                nominal_seconds = gop.packet_count * self._decoder.interval
                gop.seconds = max(abs(timestamp - gop.start_timestamp), nominal_seconds)
            if packet.is_keyframe:
                self._recent_gops.append(gop)
                self._gop = _GopStatistics(timestamp, seconds=0)
            else:
                gop.packet_count += 1
                gop.max_packet_size = max(gop.max_packet_size, packet.size)
            yield packet
