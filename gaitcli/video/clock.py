"""Conversion of unreliable source timestamps to increasing times, at a rate of at most `FPS`."""

from collections.abc import Iterable, Iterator

from gaitcli.walk import FPS

# No camera has a shorter frame interval, so closer timestamps mean that the muxer received a constant one.
MIN_INTERVAL_SECONDS = 0.0009
MAX_REORDER_SECONDS = 1.0  # a smaller backward step is an out-of-order frame; a larger one is a discontinuity
MAX_LIVE_GAP_SECONDS = 5.0  # a larger forward step in a live source means that its clock was adjusted


def compute_frame_index(seconds: float) -> int:
    """Return the index of the frame nearest to `seconds` at a constant rate of `FPS`."""
    return int(seconds * FPS + 0.499)  # just under 0.5, so that rounding errors never decide a tie


class TimestampNormalizer:
    """Maps a source's timestamps to strictly increasing seconds from its first frame.

    Args:
        max_gap_seconds: The forward step above which a timestamp counts as a discontinuity.
        discontinuity_seconds: The time added to the usual frame interval at a discontinuity.
    """

    def __init__(self, max_gap_seconds: float, discontinuity_seconds: float = 0.0) -> None:
        self._max_gap_seconds, self._discontinuity_seconds = max_gap_seconds, discontinuity_seconds
        self._last_seconds: float | None = None
        self._last_timestamp: float | None = None
        self._origin = 0.0

    def normalize_timestamp(self, timestamp: float | None, interval: float) -> float | None:
        """Return the seconds from the first frame, or None for an out-of-order frame.

        Args:
            timestamp: The frame's time on the source's clock, in seconds. None if it has none.
            interval: The nominal frame interval in seconds, used where `timestamp` is unusable.
        """
        previous, self._last_timestamp = self._last_timestamp, timestamp
        last_seconds = self._last_seconds
        if last_seconds is None:
            seconds = 0.0
        elif timestamp is None or previous is None or abs(timestamp - previous) < MIN_INTERVAL_SECONDS:
            seconds = last_seconds + interval
        elif not -MAX_REORDER_SECONDS < timestamp - self._origin - last_seconds < self._max_gap_seconds:
            seconds = last_seconds + interval + self._discontinuity_seconds
        elif (seconds := timestamp - self._origin) <= last_seconds:
            return None
        self._last_seconds, self._origin = seconds, (timestamp or 0) - seconds
        return seconds


def downsample_frames[T](timed_frames: Iterable[tuple[float, T]]) -> Iterator[tuple[float, T]]:
    """Yield, for each frame index at `FPS`, the nearest of the ordered (seconds, frame) `timed_frames`.

    No frame is repeated, so a source slower than `FPS` leaves some indices without a frame.
    """
    nearest = None
    for seconds, frame in timed_frames:
        index = compute_frame_index(seconds)
        if nearest is not None and index != compute_frame_index(nearest[0]):
            yield nearest
            nearest = None
        if nearest is None or abs(seconds - index / FPS) < abs(nearest[0] - index / FPS):
            nearest = seconds, frame
    if nearest is not None:
        yield nearest
