"""Processes frames from several sources in round-robin order, with one shared set of networks."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Self

from gaitcli.api.gait import Gait
from gaitcli.api.status import StatusFile
from gaitcli.config.schema import load_config
from gaitcli.errors import GaitError
from gaitcli.video.live import LiveSource
from gaitcli.watch.context import WatchContext
from gaitcli.watch.event_sinks import EventSink
from gaitcli.watch.frame_buffer import FrameBuffer
from gaitcli.watch.outbox import Outbox
from gaitcli.watch.source_monitor import SourceMonitor

logger = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 2.0
MAX_BACKLOG_DELAY_SECONDS = 0.1  # between the steps of recordings and tasks while a camera is behind


class EventLoop:
    """A context manager that starts delivery and loads the networks on entry, and drains the sinks on exit.

    Args:
        gait: The gallery, the event store and the networks.
        sources: The sources to watch.
        sinks: The destinations of every event.
        context: The configuration, and the state that other threads see.
        review_url: The address of the review page, for the status file.
    """

    def __init__(
        self,
        gait: Gait,
        sources: Sequence[LiveSource],
        sinks: Sequence[EventSink],
        context: WatchContext,
        review_url: str | None = None,
    ) -> None:
        self._gait, self._sources, self._sinks, self._context = gait, sources, sinks, context
        self._review_url = review_url
        self._monitors: list[SourceMonitor] = []
        self._config_mtime = self._get_config_mtime()
        self._maintenance_time = self._backlog_time = time.monotonic()

    def __enter__(self) -> Self:
        gait, context = self._gait, self._context
        with ExitStack() as stack:
            self._status_file = stack.enter_context(closing(StatusFile(self._review_url)))
            if context.config.path.exists():  # otherwise the period that another run recorded still holds
                gait.events.set_retention_days(context.config.retention_days)
            self._outbox = Outbox(gait.events, self._sinks)
            stack.callback(self._outbox.close, context.stop_requested)
            stack.callback(context.cancel_tasks)
            gait.events.sinks = self._outbox.keys
            self._write_status()
            gait.warm_up()  # before reading starts, so that no frame waits for a network to load
            logger.info("connecting to %s", ", ".join(source.name for source in self._sources))
            for source in self._sources:
                stack.callback((buffer := FrameBuffer(source, context.ready)).stop)
                self._monitors.append(SourceMonitor(gait, buffer, context))
            self._publish_cameras()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self) -> list[GaitError]:
        """Process frames and tasks until a stop is requested, or every source has ended and Frigate is off.

        Returns:
            The errors that ended a source permanently.
        """
        context, active = self._context, list(self._monitors)
        while (active or context.config.frigate) and not context.stop_requested.is_set():
            context.ready.clear()
            now = time.monotonic()
            # Recordings and tasks can wait, whereas a camera's late frames are dropped.
            is_camera_waiting = any(monitor.buffer.has_due_frame for monitor in active)
            runs_backlog = not is_camera_waiting or now - self._backlog_time > MAX_BACKLOG_DELAY_SECONDS
            for monitor in [monitor for monitor in active if runs_backlog or monitor.buffer.has_due_frame]:
                events = monitor.process_next_entry()
                if monitor.buffer.is_exhausted:
                    active.remove(monitor)
                    events += monitor.finish()
                if events:
                    self._outbox.notify()
            has_run_task = runs_backlog and context.run_task_step(self._gait)
            if runs_backlog:
                self._backlog_time = time.monotonic()
            if now - self._maintenance_time >= MAINTENANCE_INTERVAL_SECONDS:
                self._run_maintenance(now)
            if runs_backlog and not has_run_task and all(monitor.buffer.is_empty for monitor in active):
                context.ready.wait(0.25)
        for monitor in active:
            monitor.buffer.stop()
        for monitor in active:
            monitor.finish()
        failures = (monitor.buffer.failure for monitor in self._monitors)
        return [failure for failure in failures if isinstance(failure, GaitError)]

    def _run_maintenance(self, now: float) -> None:
        for camera in self._context.cameras.values():
            camera.update_statistics(now - self._maintenance_time)
        self._maintenance_time = now
        self._publish_cameras()
        self._reload_zones()
        self._gait.enforce_retention()
        self._write_status()

    def _publish_cameras(self) -> None:
        self._context.cameras = {
            name: camera for monitor in self._monitors for name, camera in monitor.cameras.items()
        }

    def _reload_zones(self) -> None:
        """Apply the zones in the configuration file, if it has been modified."""
        previous_mtime, self._config_mtime = self._config_mtime, self._get_config_mtime()
        if self._config_mtime in (previous_mtime, None):
            return
        try:
            config = load_config(self._context.config.path, {"mqtt": None, "frigate": None})
        except GaitError as error:
            logger.warning("the zones were not reloaded: %s", error)
            return
        # A camera that a directory gains later reads its zones from the context.
        self._context.config = self._context.config.model_copy(update={"sources": config.sources})
        for monitor in self._monitors:
            for name, camera in monitor.cameras.items():
                camera.zones = config.resolve_source(monitor.buffer.source.name, name).zones

    def _get_config_mtime(self) -> int | None:
        try:
            return self._context.config.path.stat().st_mtime_ns
        except OSError:
            return None

    def _write_status(self) -> None:
        try:
            self._status_file.write(self._context.list_sources(), self._outbox.count_undelivered())
        except (GaitError, OSError) as error:  # the file then ages, so `read_status` reports the failure
            logger.debug("the status was not written: %s", error)
