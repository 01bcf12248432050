"""Reads a source in a background thread, and drops frames when the consumer falls behind."""

import math
import threading
from collections import deque
from dataclasses import dataclass
from time import monotonic

from gaitcli.video.live import Heartbeat, LiveSource, ReceivedFrame, SourceItem
from gaitcli.video.streams import StreamSource

LIVE_CAPACITY, RECORDING_CAPACITY = 75, 8  # frames
# Frames are dropped only if `Stream.is_overloaded` has not stopped the lag from growing.
# Lags are in seconds. Above DECIMATE_LAG, kept frames are at least DECIMATED_INTERVAL seconds apart.
# Above SKIP_LAG, all frames are dropped until the lag is RESUME_LAG or less.
DECIMATE_LAG, SKIP_LAG, RESUME_LAG = 1.0, 1.5, 0.3
DECIMATED_INTERVAL = 0.07


@dataclass(frozen=True)
class BufferEntry:
    """A buffered item. Its times are on the monotonic clock, and infinite unless it is a real-time frame.

    Attributes:
        due_time: When the frame should be processed. Frames that are decoded in a burst are due at real-time
            intervals, so that none of them is dropped as late.
        arrival_time: When the frame's packet was received.
    """

    item: SourceItem
    due_time: float = math.inf
    arrival_time: float = math.inf


class FrameBuffer:
    """A bounded queue that a background thread fills from a source.

    Args:
        source: The source to read.
        ready: Set whenever an entry is added or the source ends.

    Attributes:
        dropped_count: The number of frames dropped so far.
        last_arrival_time: The monotonic time at which the latest real-time frame arrived.
        failure: The exception that ended the reader thread, if any.
    """

    def __init__(self, source: LiveSource, ready: threading.Event) -> None:
        self.source = source
        self.dropped_count = 0
        self.last_arrival_time = -math.inf
        self.failure: Exception | None = None
        self._ready, self._stop = ready, threading.Event()
        self._entries: deque[BufferEntry] = deque()
        self._condition = threading.Condition()
        self._clock_offset = 0.0  # from frame timestamps to the monotonic clock
        self._last_popped_timestamp = -math.inf
        self._is_reading = True
        self._thread = threading.Thread(target=self._read_source, daemon=True)
        self._thread.start()

    @property
    def is_exhausted(self) -> bool:
        """Whether the source has ended and every entry has been consumed."""
        return not self._is_reading and not self._entries

    @property
    def is_empty(self) -> bool:
        """Whether no entry is buffered."""
        return not self._entries

    @property
    def has_due_frame(self) -> bool:
        """Whether the next entry is a real-time frame whose due time has passed."""
        with self._condition:
            return bool(self._entries) and self._entries[0].due_time <= monotonic()

    def set_occupied(self, is_occupied: bool) -> None:
        """Tell the source whether a person is being tracked, in which case it skips no frame."""
        if isinstance(self.source, StreamSource) and self.source.idle_policy:
            self.source.idle_policy.is_occupied = is_occupied

    def stop(self) -> None:
        """Ask the reader thread to exit."""
        self._stop.set()

    def join(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the reader thread to exit."""
        self._thread.join(timeout)

    def pop_entry(self) -> BufferEntry | None:
        """Return the next entry after dropping late frames, or None if there is none."""
        with self._condition:
            self._condition.notify()
            max_lag = SKIP_LAG
            while self._entries:
                entry = self._entries.popleft()
                if not isinstance(entry.item, ReceivedFrame):
                    return entry
                lag, timestamp = monotonic() - entry.due_time, entry.item.frame.time
                interval = timestamp - self._last_popped_timestamp
                if lag > max_lag:
                    max_lag = RESUME_LAG
                elif lag <= DECIMATE_LAG or not 0 < interval < DECIMATED_INTERVAL:
                    self._last_popped_timestamp = timestamp
                    return entry
                self.dropped_count += 1
        return None

    def _read_source(self) -> None:
        try:
            for item in self.source.read_frames(self._stop):
                if isinstance(item, Heartbeat):
                    self.last_arrival_time = monotonic()
                else:
                    self._append_item(item)
                if self._stop.is_set():
                    break
        except Exception as error:  # the consumer thread reports or re-raises it
            self.failure = error
        finally:
            self._is_reading = False
            self._ready.set()

    def _append_item(self, item: SourceItem) -> None:
        with self._condition:
            is_live = isinstance(item, ReceivedFrame) and item.epoch is None
            capacity = LIVE_CAPACITY if is_live else RECORDING_CAPACITY
            while len(self._entries) >= capacity and not self._stop.is_set():
                if self._entries[0].due_time < monotonic() - SKIP_LAG:
                    self._entries.popleft()
                    self.dropped_count += 1
                else:
                    self._condition.wait(0.1)
            entry, now = BufferEntry(item), monotonic()
            if isinstance(item, ReceivedFrame) and is_live:
                # Frames that arrive faster than real time, as from `cat`, are due at their timestamps.
                if not (self._entries and isinstance(self._entries[-1].item, ReceivedFrame)):
                    self._clock_offset = now - item.frame.time
                due_time, self.last_arrival_time = max(now, self._clock_offset + item.frame.time), now
                entry = BufferEntry(item, due_time, now - item.delay_seconds)
            self._entries.append(entry)
        self._ready.set()
