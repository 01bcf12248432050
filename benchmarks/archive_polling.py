"""Measures the CPU time that `gait watch` spends on a large archive in Frigate's layout. No network runs."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import REPOSITORY, create_parser

sys.path.insert(0, str(REPOSITORY))

from gaitcli.watch.directory_source import DirectorySource
from tests.recorder import format_frigate_path

POLL_COUNT = 200


class PollTimer(threading.Event):
    """A stop event that records the CPU time before each poll, and is set after `POLL_COUNT` polls."""

    def __init__(self) -> None:
        super().__init__()
        self.cpu_times: list[float] = []

    def wait(self, timeout: float | None = None) -> bool:
        self.cpu_times.append(time.process_time())
        return len(self.cpu_times) > POLL_COUNT


def main() -> None:
    """Print the cost of the first start, of a restart and of one poll."""
    parser = create_parser(__doc__)
    parser.add_argument("--days", type=int, default=730)
    parser.add_argument("--files-per-hour", type=int, default=12, help="each is empty")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["GAIT_HOME"], root = directory, Path(directory, "recordings")
        start_times = range(0, arguments.days * 86_400, 3600 // arguments.files_per_hour)
        for start_time in start_times:
            (path := root / format_frigate_path("door", start_time + 10**9)).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.touch()
        print(f"{len(start_times):,} files in {arguments.days * 49:,} directories")
        start = time.process_time()
        DirectorySource(None, root, None, Path(directory, "gallery.sqlite"))
        print(f"first start: {time.process_time() - start:.1f} s")
        start, timer = time.process_time(), PollTimer()
        assert not list(
            DirectorySource(None, root, None, Path(directory, "gallery.sqlite")).read_frames(timer)
        )
        print(f"restart: {timer.cpu_times[0] - start:.1f} s")
        print(f"poll: {(timer.cpu_times[-1] - timer.cpu_times[0]) / POLL_COUNT * 1000:.1f} ms")
        print(f"event store: {Path(directory, 'events.sqlite').stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
