"""Delivers stored events at least once. Each sink has its own thread, so that none can block a source."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

from filelock import Timeout

from gaitcli.api.status import create_process_lock
from gaitcli.errors import GaitError
from gaitcli.events.store import EventStore
from gaitcli.watch.event_sinks import DeliveryError, EventSink

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 5.0  # between attempts to deliver one event
DRAIN_RETRY_SECONDS = 2  # at exit, for a sink that is still connecting
DRAIN_TIMEOUT_SECONDS = 10  # after a stop request
MAX_PROCESSES = 32  # that use one kind of sink at the same time


class SinkWorker:
    """Passes the outbox rows under `keys` to `sink`, in order. New events are queued under the last key.

    Attributes:
        wake_up: Ends the wait for the next poll or attempt.
        drain_start_time: The monotonic time from which the thread exits as soon as no row is left.
        is_abandoned: Whether the thread must start no further delivery.
    """

    def __init__(self, store: EventStore, sink: EventSink, keys: Sequence[str]) -> None:
        self._store, self.sink, self.keys = store, sink, keys
        self.wake_up = threading.Event()
        self.drain_start_time = math.inf
        self.is_abandoned = False
        self._has_warned = False
        self.thread = threading.Thread(target=self._deliver_until_drained, daemon=True)

    def count_undelivered(self) -> int:
        """Return the number of rows that the sink has not acknowledged."""
        return sum(map(self._store.count_outbox, self.keys))

    def _deliver_until_drained(self) -> None:
        backoff_seconds = MIN_BACKOFF_SECONDS
        while True:
            self.wake_up.clear()
            is_draining = self.drain_start_time < math.inf
            try:
                self._deliver_rows()
            except Exception as error:  # the thread must outlive any failure, or delivery would end silently
                self._log_failure(error)
                if time.monotonic() - self.drain_start_time > DRAIN_RETRY_SECONDS:
                    return
                self.wake_up.wait(MIN_BACKOFF_SECONDS if is_draining else backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
                continue
            if is_draining:
                return
            backoff_seconds = MIN_BACKOFF_SECONDS
            self.wake_up.wait(POLL_SECONDS)

    def _deliver_rows(self) -> None:
        for key in self.keys:
            # Rows are read one at a time, because `forget` may delete one while another is being delivered.
            while not self.is_abandoned and (entries := self._store.list_outbox(key, 1)):
                event = entries[0].event
                self.sink.deliver(event)
                self._store.acknowledge(entries[0].id)
                self._has_warned = False
                logger.debug("%s: passed a '%s' event to %s", event.source, event.event, self.sink.name)

    def _log_failure(self, error: Exception) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        # The text of an unexpected exception may contain a secret or a name.
        cause = error if isinstance(error, DeliveryError | GaitError | OSError) else type(error).__name__
        logger.log(level, "%s: %s; its events are kept and will be sent again", self.sink.name, cause)


class Outbox:
    """Delivers the events in `store` to `sinks`, starting with those that an earlier run left.

    Attributes:
        keys: The keys under which this process must queue each event, one for each sink.
    """

    def __init__(self, store: EventStore, sinks: Sequence[EventSink]) -> None:
        self._store, self._locks = store, ExitStack()
        self._workers = [SinkWorker(store, sink, self._claim_keys(sink.name)) for sink in sinks]
        self.keys = tuple(worker.keys[-1] for worker in self._workers)
        for worker in self._workers:
            worker.thread.start()

    def notify(self) -> None:
        """Signal that events have been stored, so that they need not wait for the next poll."""
        for worker in self._workers:
            worker.wake_up.set()

    def count_undelivered(self) -> dict[str, int]:
        """Return the number of undelivered events by key."""
        return {worker.keys[-1]: worker.count_undelivered() for worker in self._workers}

    def close(self, stop_requested: threading.Event) -> None:
        """Wait until each sink drains or fails, or for `DRAIN_TIMEOUT_SECONDS` after `stop_requested`."""
        for worker in self._workers:
            worker.drain_start_time = time.monotonic()
        self.notify()
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        with self._locks:
            for worker in self._workers:
                while worker.thread.is_alive() and time.monotonic() < deadline:
                    worker.thread.join(0.1)
                    if not stop_requested.is_set():
                        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
                worker.is_abandoned = True
                if count := worker.count_undelivered():
                    logger.warning(
                        "%s: %d undelivered events are kept for the next run", worker.sink.name, count
                    )

    def _claim_keys(self, name: str) -> list[str]:
        """Lock the first free key for the sink `name`, so that concurrent processes keep their events apart.

        Returns:
            The other free keys that have rows, which exited processes left, and then that key.
        """
        keys: list[str] = []
        for key in [name, *(f"{name}-{number}" for number in range(2, MAX_PROCESSES + 1))]:
            if not keys or self._store.count_outbox(key):
                lock = create_process_lock(f"{self._store.database.path.stem}-{key}")
                try:
                    self._locks.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    continue
                keys.insert(0, key)
        if not keys:
            raise GaitError(f"{MAX_PROCESSES} processes are already delivering events to {name}")
        return keys
