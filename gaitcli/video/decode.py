"""Decoding of an open FFmpeg container to progressive, upright frames with square pixels."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import av
import av.filter

from gaitcli.video.clock import TimestampNormalizer, downsample_frames
from gaitcli.video.damage import DamageMonitor
from gaitcli.video.decoded_frame import convert_frames
from gaitcli.video.frame import Frame
from gaitcli.video.inputs import MAX_FPS, SourceError, check_image_size
from gaitcli.walk import FPS

# Only self-contained formats are allowed: a playlist could make FFmpeg read other files or the network.
ALLOWED_FORMATS = (
    "apng,asf,avi,dhav,dv,flv,gif,h264,hevc,hxvs,ivf,jpeg_pipe,live_flv,m4v,matroska,mjpeg,mov,mpeg,mpegts,"
    "mpegvideo,mpjpeg,mxf,nut,ogg,rm,wtv,yuv4mpegpipe"
)
# Cameras write metadata in arbitrary encodings. PyAV 19 tolerates that and has removed this option.
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}

_FORMATS_WITHOUT_TIMESTAMPS = {"h264", "hevc", "jpeg_pipe", "mjpeg", "mpjpeg"}


class Decoder:
    """Decodes the highest-resolution video stream of a container, ignoring cover art and previews.

    Args:
        container: An open `av.container.InputContainer`.
        source: The path or name that identifies the input in errors.
        fps: A frame rate that overrides the source's timestamps, or None.

    Attributes:
        stream: The selected `av.VideoStream`.
        ignored_stream_count: The number of other video streams, excluding cover art.
        interval: The nominal frame interval in seconds.
        pixel_aspect: The width of a pixel divided by its height.
        seconds: The duration decoded so far.
        damage: Counts the lost and corrupt data in the latest call of `decode_frames`.
        demux_error: The exception that ended demuxing early, if any.

    Raises:
        SourceError: There is no decodable video stream, or its resolution is over the limit.
    """

    def __init__(self, container: Any, source: object, fps: float | None = None) -> None:
        self._container, self._source, self._fps = container, source, fps
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams:
            raise SourceError(source, "the input contains no video stream")
        self.ignored_stream_count = len(streams) - 1
        streams = [stream for stream in streams if stream.codec_context is not None]
        if not streams:
            raise SourceError(source, "the video's codec is not supported; convert it to H.264")
        self.stream = max(
            streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height
        )
        check_image_size(source, self.stream.codec_context.width, self.stream.codec_context.height)
        self.seconds = 0.0
        # For a raw H.264 stream, `guessed_rate` is the field rate, whereas the codec has the frame rate.
        rates = (self.stream.codec_context.framerate, self.stream.guessed_rate)
        self.interval = 1 / float(next((rate for rate in rates if rate and rate <= MAX_FPS), FPS))
        self.pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        self.damage = DamageMonitor(self.stream.codec_context, self.interval)
        self.demux_error: Exception | None = None
        self._packets_start = self._packets_end = 0.0

    @property
    def lacks_timing(self) -> bool:
        """Whether the source has neither timestamps nor a frame rate."""
        lacks_timestamps = self._container.format.name in _FORMATS_WITHOUT_TIMESTAMPS
        return lacks_timestamps and not self.stream.codec_context.framerate

    @property
    def demuxed_seconds(self) -> float:
        """The time span of the packets read so far, across all streams."""
        return self._packets_end - self._packets_start

    def read_packets(self) -> Iterator[Any]:
        """Yield the packets of `stream`, until the input ends or `demux_error` is set."""
        try:
            for packet in self._container.demux():
                if packet.size and packet.pts is not None and packet.time_base:
                    end_ticks = packet.pts + (packet.duration or 0)
                    self._packets_start = min(self._packets_start, float(packet.pts * packet.time_base))
                    self._packets_end = max(self._packets_end, float(end_ticks * packet.time_base))
                if packet.size and packet.stream is self.stream:
                    yield packet
        except (av.FFmpegError, IndexError) as error:
            self.demux_error = error

    def decode_frames(
        self,
        normalizer: TimestampNormalizer,
        clock: Callable[[], float] | None = None,
        packets: Iterable[Any] | None = None,
    ) -> Iterator[Frame]:
        """Yield frames at a rate of at most `FPS`, skipping data that cannot be decoded.

        Args:
            normalizer: Converts timestamps to seconds from the first frame.
            clock: A clock that is read as each frame is decoded, in place of the source's timestamps.
            packets: Consecutive results of `read_packets`, or None for all of them. A further call must
                start at a key frame.

        Raises:
            SourceError: A frame's resolution is over the limit.
        """
        self.damage = DamageMonitor(self.stream.codec_context, self.interval)
        av_frames = self._decode_packets(self.read_packets() if packets is None else packets)
        timed_frames = self._assign_times(_deinterlace_frames(av_frames), normalizer, clock)
        return convert_frames(downsample_frames(timed_frames), self.pixel_aspect, self.damage.is_damaged)

    def get_timestamp(self, packet_or_frame: Any) -> float | None:
        """Return the presentation time in seconds on the source's clock, or None if there is none."""
        use_dts = self._container.format.name == "avi"  # AVI stores no presentation timestamps
        ticks = packet_or_frame.dts if use_dts else packet_or_frame.pts
        return None if ticks is None else float(ticks * packet_or_frame.time_base)

    def _assign_times(
        self, av_frames: Iterable[Any], normalizer: TimestampNormalizer, clock: Callable[[], float] | None
    ) -> Iterator[tuple[float, Any]]:
        interval = 1 / float(self._fps) if self._fps else self.interval
        for av_frame in av_frames:
            source_timestamp = self.get_timestamp(av_frame)
            timestamp = None if self._fps else source_timestamp
            seconds = normalizer.normalize_timestamp(clock() if clock else timestamp, interval)
            if seconds is not None:
                self.seconds = seconds + interval
                self.damage.add_frame(av_frame, source_timestamp, seconds)
                yield seconds, av_frame
        self.damage.finish()

    def _decode_packets(self, packets: Iterable[Any]) -> Iterator[Any]:
        codec = self.stream.codec_context
        for packet in chain(packets, [None]):  # None drains the decoder
            try:
                av_frames = codec.decode(packet)
            except av.FFmpegError:
                av_frames = None
            if packet is not None:
                self.damage.add_packet(packet, self.get_timestamp(packet), has_failed=av_frames is None)
            else:
                self.damage.error_count += av_frames is None
            for av_frame in av_frames or []:
                check_image_size(self._source, av_frame.width, av_frame.height)
                av_frame.time_base = self.stream.time_base
                yield av_frame
        codec.flush_buffers()


def _deinterlace_frames(av_frames: Iterable[Any]) -> Iterator[Any]:
    """Deinterlace from the first interlaced frame onwards, to remove combing from moving legs."""
    graph, graph_format = None, None
    for av_frame in av_frames:
        frame_format = (av_frame.width, av_frame.height, av_frame.format.name)
        if graph is not None and graph_format != frame_format:
            yield from _filter_frame(graph, None)
            graph = None
        if graph is None and av_frame.interlaced_frame:
            graph, graph_format = av.filter.Graph(), frame_format
            buffer = graph.add_buffer(template=av_frame, time_base=av_frame.time_base)
            deinterlacer = graph.add("bwdif", "mode=send_frame")
            graph.link_nodes(buffer, deinterlacer, graph.add("buffersink")).configure()
        yield from [av_frame] if graph is None else _filter_frame(graph, av_frame)
    if graph is not None:
        yield from _filter_frame(graph, None)


def _filter_frame(graph: Any, av_frame: Any) -> Iterator[Any]:
    """Push `av_frame` (None to flush) into `graph`, and yield the frames that become available."""
    graph.push(av_frame)
    while True:
        try:
            filtered = graph.pull()
        except av.BlockingIOError, av.EOFError:
            return
        filtered.dts = filtered.pts  # the filter halves the time base but rescales only `pts`
        yield filtered
