"""Watched sources that deliver frames in real time: cameras, network streams and standard input."""

import logging
import os
import ssl
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from threading import Event
from typing import Any

import av

from gaitcli.errors import UsageError
from gaitcli.video.clock import MAX_LIVE_GAP_SECONDS, TimestampNormalizer
from gaitcli.video.decode import ALLOWED_FORMATS, METADATA_OPTIONS, Decoder
from gaitcli.video.hardware import select_hwaccel
from gaitcli.video.idle_skipping import SKIPPABLE_CODECS, IdlePolicy, IdleSkipper
from gaitcli.video.inputs import SourceError
from gaitcli.video.live import Heartbeat, ReceivedFrame, StreamDiscontinuity
from gaitcli.video.tls import describe_certificate_error, resolve_ffmpeg_tls_options
from gaitcli.video.urls import SecretUrl, parse_url

logger = logging.getLogger(__name__)

OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 15, 5
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 10.0  # between connection attempts
STDIN_ADDRESS = "pipe:0"
TLS_PORTS = {"https": 443, "rtsps": 322}
MIN_PLACEHOLDER_LENGTH = 2**31 - 1  # some cameras declare a Content-Length of this or more for a live stream

# FFmpeg options by URL scheme. Playlists and redirects are disabled, because they could name another host.
_HTTP_OPTIONS = {"protocol_whitelist": "http,https,tcp,tls", "max_redirects": "0", "http_proxy": "none"}
_RTSP_OPTIONS = {"format_whitelist": "rtsp", "rtsp_transport": "tcp", "allowed_media_types": "video"}
_FORMAT_OPTIONS = {"format_whitelist": ALLOWED_FORMATS}
SCHEME_OPTIONS = {
    "http": _FORMAT_OPTIONS | _HTTP_OPTIONS,
    "https": _FORMAT_OPTIONS | _HTTP_OPTIONS,
    "rtsp": _RTSP_OPTIONS | {"protocol_whitelist": "tcp,rtp"},
    "rtsps": _RTSP_OPTIONS | {"protocol_whitelist": "tcp,tls,rtp"},
    "tcp": _FORMAT_OPTIONS | {"protocol_whitelist": "tcp"},
    "udp": _FORMAT_OPTIONS | {"protocol_whitelist": "udp", "overrun_nonfatal": "1"},
}
_WEBCAM_DEMUXERS = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}:none")}


class StreamSource:
    """A `LiveSource` that reconnects with exponential backoff, unless its input is finite.

    Args:
        name: The source's name in events. It must contain no credentials.
        address: The URL or device that FFmpeg opens.
        fps: A frame rate that overrides the stream's timestamps, or None.
        options: FFmpeg container options.
        demuxer: The FFmpeg input format, or None to detect it.
        ca_file: A PEM file of certificates to trust in addition to the system's roots.

    Attributes:
        idle_policy: When frames may be skipped, from the next connection. If None, every frame is decoded.
    """

    def __init__(
        self,
        name: str,
        address: SecretUrl | str,
        fps: float | None,
        options: dict[str, str],
        demuxer: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self.name, self._address, self._fps, self._demuxer = name, address, fps, demuxer
        self._options = options | {"analyzeduration": "1000000"}  # microseconds of format probing
        self._ca_file = ca_file
        self._is_finite = address == STDIN_ADDRESS
        self.idle_policy: IdlePolicy | None = None

    @classmethod
    def from_url(
        cls, text: str, name: str | None, fps: float | None, ca_file: Path | None = None
    ) -> StreamSource:
        """Create a source for the URL `text`. `name` defaults to the redacted URL.

        Raises:
            UsageError: The URL is invalid, or its scheme is not in `SCHEME_OPTIONS`.
        """
        url = parse_url(text, SCHEME_OPTIONS)
        return cls(name or str(url), url, fps, SCHEME_OPTIONS[url.scheme], ca_file=ca_file)

    @classmethod
    def from_device(cls, device: str, name: str | None, fps: float | None) -> StreamSource:
        """Create a source called `name` for a webcam number or path `device`, capturing at `fps` or 30.

        Raises:
            UsageError: The platform is neither Linux nor macOS.
        """
        if sys.platform not in _WEBCAM_DEMUXERS:
            raise UsageError(
                f"webcams cannot be opened directly on {sys.platform}; pipe "
                "`ffmpeg -f dshow -i video=NAME -c:v rawvideo -f nut -` into the source '-'"
            )
        demuxer, address_template = _WEBCAM_DEMUXERS[sys.platform]
        address = address_template.format(device) if device.isdigit() else device
        return cls(name or f"camera {device}", address, None, {"framerate": f"{fps or 30:g}"}, demuxer)

    @classmethod
    def from_stdin(cls, name: str | None, fps: float | None) -> StreamSource:
        """Create a source for standard input. `name` defaults to "-"; `fps` overrides the timestamps."""
        return cls(name or "-", STDIN_ADDRESS, fps, _FORMAT_OPTIONS | {"protocol_whitelist": "pipe"})

    def read_frames(self, stop: Event) -> Iterator[ReceivedFrame | Heartbeat | StreamDiscontinuity]:
        """Yield frames until `stop` is set, and a discontinuity for each new cause of disconnection.

        Raises:
            SourceError: The source is standard input or a file, and cannot be decoded.
        """
        backoff_seconds, reported_reason = MIN_BACKOFF_SECONDS, None
        while not stop.is_set():
            try:
                for received in self._read_connection():
                    backoff_seconds, reported_reason = MIN_BACKOFF_SECONDS, None
                    yield received
                    if stop.is_set():
                        return
                if self._is_finite:
                    return
                reason = "the stream ended"
            except (av.FFmpegError, OSError, SourceError) as error:
                reason = _describe_error(error)
                if self._is_finite:
                    raise SourceError(self.name, reason) from None
            if reason != reported_reason:
                reported_reason = reason
                yield StreamDiscontinuity(f"lost: {reason}", is_lost=True)
            logger.debug("%s: %s; reconnecting in %.1f s", self.name, reason, backoff_seconds)
            stop.wait(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    def _read_connection(self) -> Iterator[ReceivedFrame | Heartbeat]:
        is_stdin = self._address == STDIN_ADDRESS
        with self._open_container() as container:
            decoder = Decoder(container, self.name, self._fps)
            decoder.stream.codec_context.thread_type = "SLICE"  # frame threading adds a frame of delay each
            is_http = isinstance(self._address, SecretUrl) and self._address.scheme in ("http", "https")
            has_length = is_http and 0 < (container.size or 0) < MIN_PLACEHOLDER_LENGTH
            declared_seconds = _get_declared_seconds(container, decoder.stream) if is_http else 0
            # Frames of a file carry an epoch, so they are never dropped for being late.
            is_file = has_length or declared_seconds or (is_stdin and stat.S_ISREG(os.fstat(0).st_mode))
            epoch = time.time() if is_file else None
            use_arrival_time = decoder.lacks_timing and not (is_file or is_stdin or self._fps)
            normalizer = TimestampNormalizer(MAX_LIVE_GAP_SECONDS, discontinuity_seconds=1)
            is_skippable = decoder.stream.codec_context.name in SKIPPABLE_CODECS
            if self.idle_policy and is_skippable and not (is_file or use_arrival_time or self._fps):
                yield from IdleSkipper(decoder, normalizer, self.idle_policy).read_items()
            else:
                for frame in decoder.decode_frames(normalizer, time.monotonic if use_arrival_time else None):
                    if declared_seconds and not has_length and decoder.demuxed_seconds > declared_seconds + 1:
                        epoch = None  # the header described only the first fragment of a live stream
                    yield ReceivedFrame(frame, epoch)
            if isinstance(decoder.demux_error, av.FFmpegError) and not is_stdin:
                self._is_finite = has_length and isinstance(decoder.demux_error, av.InvalidDataError)
                raise decoder.demux_error
            self._is_finite |= epoch is not None

    def _open_container(self) -> Any:
        url, options = self._address, self._options
        if isinstance(url, SecretUrl) and url.scheme in TLS_PORTS:
            port = url.port or TLS_PORTS[url.scheme]
            options = options | resolve_ffmpeg_tls_options(
                url.host, port, self._ca_file, OPEN_TIMEOUT_SECONDS
            )
        timeout: Any = None if url == STDIN_ADDRESS else (OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
        address = url.reveal() if isinstance(url, SecretUrl) else url
        return av.open(
            address,
            format=self._demuxer,
            container_options=options,
            timeout=timeout,
            hwaccel=select_hwaccel(),
            **METADATA_OPTIONS,
        )


def _get_declared_seconds(container: Any, stream: Any) -> float:
    """Return the duration in the header, or 0. That of a fragmented MP4 covers only what has been read."""
    is_fragmented = "mp4" in container.format.name and not stream.frames
    return 0 if is_fragmented else (container.duration or 0) / av.time_base


def _describe_error(error: av.FFmpegError | OSError | SourceError) -> str:
    """Return the cause alone: the text of an FFmpeg error includes the address and its password."""
    if isinstance(error, SourceError):
        return error.reason
    if isinstance(error, ssl.SSLCertVerificationError):
        return describe_certificate_error(error)
    if isinstance(error, av.ExitError | TimeoutError):
        return "no data came"
    return "it is not a video stream" if isinstance(error, av.InvalidDataError) else str(error.strerror)
