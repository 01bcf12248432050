"""The thread-safe view of a running `watch` that the review page and the integrations use."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from copy import copy
from typing import TYPE_CHECKING, Any

from gaitcli.api.status import SourceStatus
from gaitcli.config.editing import save_zones
from gaitcli.config.schema import Config
from gaitcli.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    from gaitcli.api.gait import Gait
    from gaitcli.watch.camera_monitor import CameraMonitor


class WatchContext:
    """The state that the event loop shares with other threads.

    Args:
        config: The configuration, with the command's options applied.
        gait: The loop's instance, before it has loaded any network.
        source_names: The sources to list until the loop has started.

    Attributes:
        gallery_path: The gallery that is searched.
        stop_requested: Set this to stop the loop.
        ready: Wakes the loop when a frame or a task is available.
        cameras: The loop's cameras by name. The loop replaces the dictionary and never mutates it.
    """

    def __init__(self, config: Config, gait: Gait, source_names: Sequence[str] = ()) -> None:
        self.config, self.gallery_path = config, gait.gallery.path
        self._unloaded_gait = copy(gait)
        self.stop_requested, self.ready = threading.Event(), threading.Event()
        self.cameras: dict[str, CameraMonitor] = {}
        self._source_names = source_names
        self._tasks: deque[tuple[Future[Any], Any]] = deque()
        self._is_closed = False
        self._lock = threading.Lock()

    def create_gait(self) -> Gait:
        """Return a `Gait` with the loop's gallery and settings, for use in one other thread."""
        return copy(self._unloaded_gait)

    def list_sources(self) -> list[SourceStatus]:
        """Return the state of each source. The list grows when a directory gains a camera."""
        if not self.cameras:
            return [SourceStatus(name=name) for name in self._source_names]
        return [camera.get_status() for camera in self.cameras.values()]

    def get_current_frame(self, source: str) -> np.ndarray | None:
        """Return the latest rotated frame of `source` as RGB uint8, or None if there is none."""
        camera = self.cameras.get(source)
        return camera.latest_frame.to_rgb() if camera and camera.latest_frame else None

    def save_zones(self, source: str, zones: Mapping[str, Sequence[Sequence[float]]]) -> None:
        """Write the `zones` of `source` to the configuration file, and apply them from its next frame.

        Raises:
            UsageError: `source` is not being watched, or `zones` is invalid.
            GaitError: The file cannot be written.
        """
        if not (camera := self.cameras.get(source)):
            raise UsageError(f"source {source!r} is not being watched")
        with self._lock:
            camera.zones = save_zones(self.config.path, source, zones)

    def submit[T](self, task: Callable[[Gait], T]) -> Future[T]:
        """Run `task` in the loop's thread, between frames. Every camera waits for it."""

        def run_as_one_step(gait: Gait) -> Generator[None, None, T]:
            yield from ()
            return task(gait)

        return self.submit_steps(run_as_one_step)

    def submit_steps[T](self, task: Callable[[Gait], Generator[None, None, T]]) -> Future[T]:
        """Run `task` in the loop's thread, which serves the cameras whenever `task` yields.

        Returns:
            The future of the generator's return value. It raises CancelledError if the loop stops first.
        """
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                future.cancel()
            else:
                self._tasks.append((future, task))
        self.ready.set()
        return future

    def run_task_step(self, gait: Gait) -> bool:
        """Advance the next task by one step, and return whether there was one. Only the loop calls this."""
        if not self._tasks:
            return False
        future, task = self._tasks.popleft()
        if future.running() or future.set_running_or_notify_cancel():
            try:
                steps = task if isinstance(task, Generator) else task(gait)
                next(steps)
                self._tasks.append((future, steps))
            except StopIteration as result:
                future.set_result(result.value)
            except Exception as error:  # the submitting thread handles it
                future.set_exception(error)
        return True

    def cancel_tasks(self) -> None:
        """Cancel the unfinished tasks and any later ones. Only the loop's thread calls this."""
        with self._lock:
            self._is_closed = True
        while self._tasks:
            future, task = self._tasks.popleft()
            if not future.cancel():
                task.close()
                future.set_exception(CancelledError())
