"""Runs benchmark sections in a temporary `GAIT_HOME`, and collects their measurements in one record."""

import logging
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from gaitcli.bench.commands import CLIP_DIRECTORY
from gaitcli.bench.measurement import BenchmarkConfig, override_gait_home
from gaitcli.cores import count_usable_cores
from gaitcli.errors import UsageError
from gaitcli.files import get_models_directory
from gaitcli.runtime import resolve_device
from gaitcli.zoo import modelfile

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SECTIONS = ("stages", "commands", "networks", "training", "search", "evaluation")
DEFAULT_SECTIONS = SECTIONS[:-1]
VIDEO_SECTIONS = {"stages", "commands"}


def _describe_hardware(device: str) -> dict[str, Any]:
    processor, cpu_info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpu_info.exists() and "model name" in (text := cpu_info.read_text(encoding="utf-8")):
        processor = text.split("model name")[1].splitlines()[0].strip(" \t:")
    gpu = None if device == "cpu" else import_module("torch").cuda.get_device_name(device)
    return {"processor": processor, "cores": count_usable_cores(), "gpu": gpu}


@contextmanager
def use_temporary_home(link_models: bool = True) -> Iterator[Path]:
    """Yield a temporary `GAIT_HOME`, with an empty gallery and cache. `link_models` shares the downloads."""
    with tempfile.TemporaryDirectory(prefix="gait-bench-") as directory:
        if link_models:
            get_models_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
            Path(directory, "models").symlink_to(get_models_directory().resolve(), target_is_directory=True)
        with override_gait_home(Path(directory)):
            yield Path(directory)


def _resolve_videos(paths: Sequence[Path]) -> list[Path]:
    from gaitcli.video import inputs

    videos = [video for path in paths for video in (inputs.list_videos(path) if path.is_dir() else [path])]
    if not videos:
        raise UsageError(f"there is no video in {paths[0]}")
    for video in videos:
        inputs.check_file(video, inputs.MAX_VIDEO_BYTES)
    return [video.absolute() for video in videos]


def run_benchmarks(
    videos: Sequence[Path],
    sections: Sequence[str] | None,
    *,
    model: str | None,
    profile: str | None,
    device: str | None,
    baseline: bool,
    max_gallery_walks: int,
    progress: Callable[[int, int, str], None],
) -> dict[str, Any]:
    """Measure speed and memory on this machine, without changing the user's gallery or cache.

    Args:
        videos: Video files or directories of them. If empty, the bundled clips are used.
        sections: Names from `SECTIONS`, or None for `DEFAULT_SECTIONS`.
        model: The gait model's name or path, or None for the default.
        profile: The perception profile, or None for the device's default.
        device: "cpu", "cuda" or "cuda:N". If None, CUDA is used if it is available.
        baseline: Also time the unoptimized baseline of each section that has one.
        max_gallery_walks: The size of the largest gallery in the search section.
        progress: Called with the completed and total section counts and a label.

    Returns:
        A JSON record of the hardware, the videos and each section's measurements.

    Raises:
        UsageError: A section, the model or the device is unknown, or no selected section reads `videos`.
        GaitError: A video is unreadable, or a benchmark process failed.
    """
    device = resolve_device(device)
    sections = list(dict.fromkeys(sections or DEFAULT_SECTIONS))
    if unknown := [name for name in sections if name not in SECTIONS]:
        raise UsageError(f"there is no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    reads_videos = bool(VIDEO_SECTIONS & set(sections))
    if videos and not reads_videos:
        raise UsageError("only the sections stages and commands read videos")
    # Validate and resolve the inputs before `GAIT_HOME` changes.
    videos = _resolve_videos(videos or [CLIP_DIRECTORY]) if reads_videos else []
    model_path = modelfile.locate_model(model)
    modelfile.read_metadata(model_path)
    model = model if model is None or model in modelfile.SHIPPED_MODELS else str(model_path.absolute())

    results = {}
    with use_temporary_home(link_models=reads_videos) as home:
        config = BenchmarkConfig(
            videos=videos,
            model=model,
            profile=profile,
            device=device,
            baseline=baseline,
            max_gallery_walks=max_gallery_walks,
            temporary_directory=home,
        )
        for completed, name in enumerate(sections):
            progress(completed, len(sections), f"Timing {name}")
            logger.info("running the %s benchmark on %s", name, device)
            section = import_module(f"gaitcli.bench.{name}")  # Each section has different dependencies.
            results[name] = [measurement.to_record() for measurement in section.measure_section(config)]
    return {
        "format": FORMAT_VERSION,
        "device": device,
        "hardware": _describe_hardware(device),
        "videos": list(map(str, videos)),
        "sections": results,
    }
