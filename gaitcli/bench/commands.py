"""The end-to-end latency of `gait` commands, each in a new process."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from gaitcli.bench.measurement import BenchmarkConfig, Measurement, get_peak_megabytes, run_in_subprocess
from gaitcli.errors import GaitError
from gaitcli.files import get_default_gallery_path

CLIP_DIRECTORY = Path(import_module("gaitcli.bench.clips").__path__[0])
FAST_COMMAND_RUNS = 5  # For commands that take about a second. The median is reported.


class VideoProperties(NamedTuple):
    """A video's frame count as the pipeline reads it, its duration, and its width and height."""

    frame_count: int
    seconds: float
    size: tuple[int, int]


def _run_gait(*arguments: object) -> str:
    """Run the command and return its standard output. A video without a usable walk is not a failure."""
    process = subprocess.run([sys.executable, "-m", "gaitcli", *map(str, arguments)], capture_output=True)
    output = process.stdout.decode(errors="replace")
    if process.returncode and not (process.returncode == 1 and arguments[0] == "identify" and output):
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GaitError(f"the {arguments[0]} command failed: {last_line.removeprefix('error: ')}")
    return output


def _format_options(config: BenchmarkConfig) -> list[str]:
    options = {"--model": config.model, "--profile": config.profile, "--device": config.device}
    return [f"{option}={value}" for option, value in options.items() if value]


def enrol_example(config: BenchmarkConfig) -> None:
    """Enrol a bundled clip if there is no gallery yet. This also downloads and compiles the networks."""
    if not get_default_gallery_path().exists():
        clip = CLIP_DIRECTORY / "ada-1.mp4"
        _run_gait("enroll", clip, "--id", "ada", "--all-tracks", "--no-cache", *_format_options(config))


def _time_command(name: str, arguments: list[object], run_count: int) -> tuple[Measurement, str]:
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        output = _run_gait(*arguments)
        durations.append(time.perf_counter() - start_time)
    peak_mb = get_peak_megabytes(children=True)
    return Measurement(name=name, seconds=statistics.median(durations), peak_mb=peak_mb), output


def _read_video_properties(paths: list[Path]) -> list[VideoProperties]:
    from gaitcli.video.files import VideoFile

    properties = []
    for video in map(VideoFile, paths):
        sizes = [frame.size for frame in video]
        properties.append(VideoProperties(len(sizes), video.seconds, sizes[0]))
    return properties


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the help, list and identify commands on `config.videos`, and optionally the baseline pipeline."""
    videos = run_in_subprocess(_read_video_properties, config.videos)
    enrol_example(config)

    def time_identify(name: str, video_count: int, run_count: int, *options: str) -> tuple[Measurement, str]:
        arguments = ["identify", *config.videos[:video_count], "--json", *_format_options(config), *options]
        measurement, output = run_in_subprocess(_time_command, name, arguments, run_count)
        measurement.frames = sum(video.frame_count for video in videos[:video_count])
        video_seconds = sum(video.seconds for video in videos[:video_count])
        measurement.details["real_time"] = video_seconds / measurement.seconds
        return measurement, output

    for argument in ("--help", "list"):
        yield run_in_subprocess(_time_command, f"gait {argument}", [argument], FAST_COMMAND_RUNS)[0]
    uncached, output = time_identify("identify, first video, uncached", 1, 1)  # This fills the cache.
    yield uncached
    yield time_identify("identify, first video, cached", 1, FAST_COMMAND_RUNS)[0]
    if len(videos) > 1:
        name = f"identify --no-cache, all {len(videos)} videos"
        uncached, output = time_identify(name, len(videos), 1, "--no-cache")
        yield uncached
    if config.baseline:
        from gaitcli.bench.baseline import compare_with_baseline

        tracks = [json.loads(line)["tracks"] for line in output.splitlines()]
        yield from compare_with_baseline(config, videos, tracks, uncached)
