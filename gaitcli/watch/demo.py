"""`gait watch --demo`: the bundled clips, played in a loop into a temporary gallery."""

import itertools
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from importlib import import_module
from pathlib import Path
from threading import Event

from gaitcli.api.gait import Gait
from gaitcli.config.document import select_config_path
from gaitcli.config.schema import Config, ReviewConfig, load_config
from gaitcli.files import get_cache_directory, get_models_directory
from gaitcli.gallery.database import Gallery
from gaitcli.video.files import VideoFile
from gaitcli.video.live import LiveSource, ReceivedFrame, StreamDiscontinuity

CLIP_DIRECTORY = Path(import_module("gaitcli.bench.clips").__path__[0])
ENROLLED_CLIPS = {"ada": "ada-1.mp4", "ben": "ben-1.mp4"}
PLAYED_CLIPS = ("cleo-1.mp4", "ada-2.mp4", "ben-2.mp4", "cleo-2.mp4")  # cleo is first, so the queue fills
PAUSE_SECONDS = 2.0


class DemoSource:
    """A `LiveSource` that repeats `PLAYED_CLIPS` in real time, or more slowly rather than drop frames."""

    name = "demo"

    def read_frames(self, stop: Event) -> Iterator[ReceivedFrame | StreamDiscontinuity]:
        """Yield the clips' frames until `stop` is set."""
        for file_name in itertools.cycle(PLAYED_CLIPS):
            epoch, start_time = time.time(), time.monotonic()
            with closing(iter(VideoFile(CLIP_DIRECTORY / file_name))) as frames:
                for frame in frames:
                    if stop.wait(start_time + frame.time - time.monotonic()):
                        return
                    yield ReceivedFrame(frame, epoch)
            yield StreamDiscontinuity()
            stop.wait(PAUSE_SECONDS)


@contextmanager
def prepare_demo(gait: Gait) -> Iterator[tuple[Config, list[LiveSource]]]:
    """Move `gait`, which must not have been used, to a temporary `GAIT_HOME`, and enrol `ENROLLED_CLIPS`.

    Yields:
        The configuration, which enables only the review page, and the sources to watch.
    """
    with _use_temporary_home() as home, select_config_path(config_path := home / "gait.toml"):
        config_path.write_text(f"[review]\nport = {_select_port()}\n")
        gait.gallery, gait.cache.directory = Gallery(), get_cache_directory()
        enrolling_gait = copy(gait)  # `gait` stays unloaded, because the review page's threads copy it
        for name, file_name in ENROLLED_CLIPS.items():
            enrolling_gait.enroll(CLIP_DIRECTORY / file_name, name, consent="A synthetic walker of the demo.")
        del enrolling_gait
        yield load_config(), [DemoSource()]


@contextmanager
def _use_temporary_home() -> Iterator[Path]:
    """Set `GAIT_HOME` to a temporary directory that shares only the downloaded and compiled models."""
    models_directory, previous_value = get_models_directory().absolute(), os.environ.get("GAIT_HOME", "")
    with tempfile.TemporaryDirectory(prefix="gait-demo-", ignore_cleanup_errors=True) as home:
        with suppress(OSError):  # without a link, as on some Windows accounts, the models are prepared again
            models_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            Path(home, "models").symlink_to(models_directory, target_is_directory=True)
        os.environ["GAIT_HOME"] = home
        try:
            yield Path(home)
        finally:
            os.environ["GAIT_HOME"] = previous_value


def _select_port() -> int:
    """Return the review page's default port or, if that is in use, 0 for any free one."""
    default = ReviewConfig()
    try:
        socket.create_server((default.host, default.port)).close()
    except OSError:
        return 0
    return default.port
