"""The objects that request handlers share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flask import current_app

from gaitcli.api.gait import Gait
from gaitcli.api.gallery_manager import GalleryManager, WalkRecord
from gaitcli.cache import compute_digest
from gaitcli.review.cameras import Cameras


class Backend:
    """Access to the gallery, the events and the cameras from the server's threads.

    Attributes:
        reader: For reads, which need no lock because each opens its own connection.
        cameras: The sources of this process, or None to show only the status of other processes.
    """

    def __init__(self, gait: Gait, cameras: Cameras | None) -> None:
        self.reader: GalleryManager = gait
        self.cameras = cameras
        self._gait, self._lock = gait, threading.Lock()

    @contextmanager
    def lock_gait(self) -> Iterator[Gait]:
        """Yield the `Gait` for exclusive use, which every write and every use of its model requires."""
        with self._lock:
            yield self._gait


def get_backend() -> Backend:
    """Return the backend of the application that is handling the current request."""
    return current_app.extensions["gait"]


def compute_walk_version(walk: WalkRecord) -> str:
    """Return a digest that distinguishes `walk` from a later walk that reuses its number."""
    return compute_digest(walk.source, walk.start, walk.seconds, walk.enrolled)[:12]
