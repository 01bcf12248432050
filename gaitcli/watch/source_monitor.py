"""Feeds a source's frames to its streams, and tracks the state of each of its cameras."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from gaitcli.api.gait import Gait
from gaitcli.api.status import SourceState
from gaitcli.errors import GaitError
from gaitcli.events.database import EventStoreError
from gaitcli.events.records import Event, format_timestamp
from gaitcli.gallery.database import GalleryError
from gaitcli.video.frame import Frame, rotate_frame
from gaitcli.video.live import Checkpoint, ReceivedFrame, SourceNotice, StreamDiscontinuity, StreamSelection
from gaitcli.watch.camera_monitor import CameraMonitor
from gaitcli.watch.context import WatchContext
from gaitcli.watch.directory_source import DirectorySource
from gaitcli.watch.frame_buffer import FrameBuffer

logger = logging.getLogger(__name__)

STALL_TIMEOUT = 3.0  # seconds without a frame
OVERLOAD_LAG_SECONDS = 0.25  # from here on, people are segmented one at a time
RECOVERY_SECONDS = 10.0  # without a dropped frame, after which an overload has ended
READER_EXIT_TIMEOUT = 5.0  # seconds for a directory's reader to store its progress
OVERLOAD_REASON = "read too slowly: frames are being dropped"


class SourceMonitor:
    """Processes the items in `buffer` with streams of `gait`. Every event that it returns has been stored.

    Attributes:
        cameras: The source's own camera, followed by those that a directory has selected.
    """

    def __init__(self, gait: Gait, buffer: FrameBuffer, context: WatchContext) -> None:
        self._gait, self.buffer, self._context = gait, buffer, context
        self._is_directory = isinstance(buffer.source, DirectorySource)
        self._last_frame_time = -math.inf
        self._last_drop_time: float | None = None
        self._last_error_message: str | None = None
        self.cameras: dict[str, CameraMonitor] = {}
        self._select_stream(buffer.source.name, 0)

    def process_next_entry(self) -> list[Event]:
        """Process at most one buffered entry, and return the resulting events.

        Raises:
            GaitError: The gallery or the event store failed during a directory's recording, which the next
                run will read again.
        """
        entry, now = self.buffer.pop_entry(), time.monotonic()
        if entry is None:
            return self._report_overload(now) + self._detect_stall(now)  # every frame may have been dropped
        match entry.item:
            case ReceivedFrame(frame, epoch):
                return self._process_frame(frame, epoch, now, max(now - entry.arrival_time, 0))
            case StreamSelection(name, stream_index, recording_id):
                self._select_stream(name, stream_index)
                self._stream.recording_id = recording_id
            case Checkpoint(commit):
                commit(self._stream.pending_since, bool(self._stream.visible_labels))
            case StreamDiscontinuity(reason, is_lost):
                return self._call_stream(self._stream.close) + self._interrupt(reason, is_lost)
            case SourceNotice(reason, is_lost):
                return self._interrupt(reason, is_lost)
        return []

    def finish(self) -> list[Event]:
        """Stop reading, and return the events of the buffered frames and the unfinished tracks.

        A directory's unfinished tracks are discarded instead, because the next run reads them whole.
        """
        self.buffer.stop()
        events = []
        if self._is_directory:
            self.buffer.join(READER_EXIT_TIMEOUT)
        else:
            while not self.buffer.is_empty:
                events += self.process_next_entry()
            events += self._call_stream(self._stream.close)
        for camera in self.cameras.values():
            camera.state = "ended"
            counts = camera.frame_count, camera.dropped_count
            logger.info("%s: ended with %d frames processed and %d dropped", camera.name, *counts)
        if isinstance(failure := self.buffer.failure, GaitError) and not self._is_directory:
            events += self._interrupt(f"lost: {failure}", is_lost=True)
        elif failure:
            raise failure
        return events

    def _select_stream(self, name: str, stream_index: int) -> None:
        if name not in self.cameras:
            settings = self._context.config.resolve_source(self.buffer.source.name, name)
            state: SourceState = "waiting" if self._is_directory else "connecting"
            self.cameras[name] = CameraMonitor(
                name=name, settings=settings, zones=settings.zones, state=state
            )
        camera = self.cameras[name]
        if stream_index not in camera.streams:
            camera.streams[stream_index] = self._gait.stream(
                name,
                zones=camera.zones,
                rotate=0,  # the monitor rotates, because it also keeps the latest frame
                false_name_rate=camera.settings.false_name_rate,
                thumbnails=self._context.config.thumbnails,
            )
        self._camera, self._stream = camera, camera.streams[stream_index]

    def _process_frame(
        self, frame: Frame, epoch: float | None, now: float, lag_seconds: float
    ) -> list[Event]:
        camera, events = self._camera, []
        if camera.state in ("connecting", "lost"):
            logger.info("%s: %s", camera.name, "reconnected" if camera.frame_count else "connected")
        if camera.state == "lost" and epoch is None:
            events += self._store_source_event("came back")
        events += self._report_overload(now)
        camera.record_frame(frame := rotate_frame(frame, camera.settings.rotate), lag_seconds)
        camera.apply_zones()
        self._stream.is_overloaded = lag_seconds > OVERLOAD_LAG_SECONDS
        self.buffer.set_occupied(bool(self._stream.visible_labels))
        self._last_frame_time = now
        if epoch is None:
            epoch = time.time() - lag_seconds - frame.time
        return events + self._call_stream(partial(self._stream.process_frame, frame, epoch))

    def _call_stream(self, operation: Callable[[], list[Event]]) -> list[Event]:
        try:
            events = operation()
        except GaitError as error:  # for example, too many people in view, or a gallery being restored
            if self._is_directory and isinstance(error, EventStoreError | GalleryError):
                raise
            self._stream.reset()
            is_repeated, self._last_error_message = str(error) == self._last_error_message, str(error)
            return [] if is_repeated else self._store_source_event(f"skipped frames: {error}")
        if events:
            self._camera.last_event, self._last_error_message = events[-1].time, None
        return events

    def _detect_stall(self, now: float) -> list[Event]:
        if self._is_directory and now - self._last_frame_time > STALL_TIMEOUT:
            for camera in self.cameras.values():
                camera.state = "waiting" if camera.state == "watching" else camera.state
        idle_seconds = now - self.buffer.last_arrival_time  # infinite for a recording
        if (
            self._camera.state == "watching"
            and self.buffer.is_empty
            and STALL_TIMEOUT < idle_seconds < math.inf
        ):
            events = self._call_stream(self._stream.close)
            return events + self._interrupt("stalled: no frames are coming", is_lost=True)
        return []

    def _interrupt(self, reason: str | None, is_lost: bool) -> list[Event]:
        if not reason:  # the end of a recording, which says nothing about the source's availability
            return []
        for camera in self.cameras.values():
            camera.state, camera.reason = ("lost", reason) if is_lost else ("waiting", None)
        return self._store_source_event(reason)

    def _report_overload(self, now: float) -> list[Event]:
        """Return an event if frame dropping started or stopped at the monotonic time `now`."""
        was_overloaded = self._last_drop_time is not None
        if self.buffer.dropped_count > self._camera.dropped_count:
            self._camera.dropped_count, self._last_drop_time = self.buffer.dropped_count, now
            return [] if was_overloaded else self._store_source_event(OVERLOAD_REASON)
        if (
            self._last_drop_time is not None
            and self._last_frame_time - self._last_drop_time > RECOVERY_SECONDS
        ):
            self._last_drop_time = None
            return self._store_source_event("keeping up again")
        return []

    def _store_source_event(self, reason: str) -> list[Event]:
        """Log and store `reason`, a change in the source's state. The result is empty if the store fails."""
        name = self.buffer.source.name
        logger.info("%s: %s (%d frames dropped so far)", name, reason, self.buffer.dropped_count)
        event = Event(event="source", source=name, time=format_timestamp(time.time()), reason=reason)
        try:
            self._gait.events.add_event(event)
        except GaitError as error:
            logger.warning("%s: %s; that event was not stored: %s", name, reason, error)
            return []
        return [event]
