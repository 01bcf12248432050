"""The benchmark's data types, and helpers for timing, memory measurement and process isolation."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gaitcli.errors import GaitError

MIN_TIMING_SECONDS = 1.5  # Repeating for longer changes the median very little.
MAX_RUNS = 100


@dataclass(kw_only=True)
class Measurement:
    """One row of a benchmark section. The field names are keys of the JSON record.

    Attributes:
        name: What was measured.
        seconds: The wall-clock time.
        frames: The number of frames processed.
        peak_mb: The peak memory of the process or, for a network on CUDA, of the GPU.
        plain_seconds: The time that the unoptimized baseline takes for the same work.
        details: Further keys of the record.
    """

    name: str
    seconds: float
    frames: int | None = None
    peak_mb: float | None = None
    plain_seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        """Return the fields and `details`, with the frame rate and the speedup over the baseline."""
        frame_rate = self.frames / self.seconds if self.frames and self.seconds else None
        speedup = self.plain_seconds / self.seconds if self.plain_seconds else None
        fields = {name: value for name, value in vars(self).items() if name != "details"}
        return fields | {"frames_per_second": frame_rate, "gain": speedup} | self.details


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """The arguments of `run_benchmarks`, resolved, and a temporary directory that is deleted afterwards."""

    videos: list[Path]
    model: str | None
    profile: str | None
    device: str
    baseline: bool
    max_gallery_walks: int
    temporary_directory: Path


def measure_median_seconds(
    function: Callable[[], object], device: str = "cpu", warm_up_runs: int = 1, min_runs: int = 1
) -> float:
    """Return the median time of `function`, including the work that it queues on a CUDA `device`.

    After `warm_up_runs` untimed calls, it is called `min_runs` times and then until `MIN_TIMING_SECONDS`.
    """

    def time_call() -> float:
        start_time = time.perf_counter()
        function()
        if device != "cpu":
            sys.modules["torch"].cuda.synchronize(device)
        return time.perf_counter() - start_time

    for _ in range(warm_up_runs):
        time_call()
    durations = [time_call() for _ in range(min_runs)]
    while sum(durations) < MIN_TIMING_SECONDS and len(durations) < MAX_RUNS:
        durations.append(time_call())
    return statistics.median(durations)


def get_peak_megabytes(device: str = "cpu", children: bool = False) -> float | None:
    """Return the peak memory on `device` of this process or of its largest child. None on a Windows CPU."""
    if device != "cpu":
        return sys.modules["torch"].cuda.max_memory_allocated(device) / 1e6
    if sys.platform == "linux" and not children:  # On Linux, `ru_maxrss` starts at the parent's value.
        status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
        if "VmHWM:" in status:
            return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    if sys.platform == "win32":
        return None
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)` from a new process, so that its peak memory covers only that call.

    Raises:
        GaitError: The process died.
    """
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise GaitError("a benchmark process died, possibly from insufficient memory") from error


@contextmanager
def override_gait_home(directory: Path) -> Iterator[None]:
    """Set `GAIT_HOME` to `directory` for this process and its children, and restore it on exit."""
    previous = os.environ.get("GAIT_HOME")
    os.environ["GAIT_HOME"] = str(directory)
    try:
        yield
    finally:
        if previous is None:
            del os.environ["GAIT_HOME"]
        else:
            os.environ["GAIT_HOME"] = previous
