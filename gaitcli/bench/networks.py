"""The inference speed of each gait network, in the optimized runtime and in eager float32 torch."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from gaitcli.bench.measurement import (
    BenchmarkConfig,
    Measurement,
    get_peak_megabytes,
    measure_median_seconds,
    override_gait_home,
    run_in_subprocess,
)
from gaitcli.recognition.embed import QUANTIZATION_TOLERANCE, compile_window_encoder
from gaitcli.recognition.windows import WINDOW_FRAMES, stack_windows
from gaitcli.walk import JOINT_COUNT, SILHOUETTE_SIZE, Walk
from gaitcli.zoo import modelfile

if TYPE_CHECKING:
    from gaitcli.models.network import GaitNetwork
    from gaitcli.models.template import Template

CPU_WINDOW_COUNT = 4  # As for a two-second walk with its perturbed versions.
GPU_WALK_LENGTHS = [*range(30, 130)] * 4  # Unequal lengths that total about one evaluation batch.
PAPER_PREFIX = "paper-size "  # Selects Gait3D's architecture with random weights, which are equally fast.
PAPER_MODELS = ("hih-s", "hih-m", "gaitmix", "gaitref")


def _load_network(name: str) -> GaitNetwork:
    if not name.startswith(PAPER_PREFIX):
        return modelfile.load_network(modelfile.locate_model(name))
    from gaitcli.training.run_config import create_run_config

    return create_run_config("gait3d", name.removeprefix(PAPER_PREFIX)).network.eval()


def create_random_walk(frame_count: int = WINDOW_FRAMES) -> Walk:
    """Return a walk of `frame_count` frames whose silhouettes and keypoints are uniform noise."""
    rng, size = np.random.default_rng(0), SILHOUETTE_SIZE
    keypoints = rng.random((frame_count, JOINT_COUNT, 3), np.float32) * np.array([size, size, 1], np.float32)
    return Walk(rng.integers(0, 256, (frame_count, size, size), np.uint8), keypoints)


def _create_workload(name: str, device: str) -> tuple[Callable[[], object], int]:
    """Return a function that embeds like identification (CPU) or evaluation (GPU), and its frame count."""
    if device != "cpu":
        from gaitcli.recognition.sequence_embedding import SequenceEmbedder

        embedder = SequenceEmbedder(_load_network(name), device)
        walks = [create_random_walk(length) for length in GPU_WALK_LENGTHS]
        return lambda: embedder(walks), sum(GPU_WALK_LENGTHS)

    is_random = name.startswith(PAPER_PREFIX)

    def load_modules() -> tuple[GaitNetwork, Template]:
        from gaitcli.models.template import Template

        template = Template() if is_random else modelfile.load_template(modelfile.locate_model(name))
        return _load_network(name), template

    # Random weights map all walks to nearly the same embedding, so quantization would always be rejected.
    tolerance = math.inf if is_random else QUANTIZATION_TOLERANCE
    encoder = compile_window_encoder(f"bench-{name}", load_modules, device, tolerance)
    windows = stack_windows([create_random_walk()] * CPU_WINDOW_COUNT)
    return lambda: encoder(*windows), 2 * WINDOW_FRAMES * CPU_WINDOW_COUNT  # Each window is also mirrored.


def time_eager_frame(name: str, device: str) -> float:
    """Return the seconds per frame of the network `name` on `device`, in eager float32 on a single walk."""
    import torch

    from gaitcli.recognition.sequence_embedding import create_network_input

    network, walk = _load_network(name).to(device), create_random_walk(2 * WINDOW_FRAMES)
    with torch.no_grad():
        seconds = measure_median_seconds(
            lambda: network(*create_network_input([walk], device, False)).cpu(), device
        )
    return seconds / len(walk)


def time_network(name: str, device: str) -> Measurement:
    """Time one pass of the network `name` on `device`, in the optimized runtime."""
    workload, frame_count = _create_workload(name, device)
    seconds = measure_median_seconds(workload, device)
    return Measurement(name=name, seconds=seconds, frames=frame_count, peak_mb=get_peak_megabytes(device))


def _compile_networks(names: list[str]) -> None:
    for name in names:
        _create_workload(name, "cpu")


def _time_eager_networks(names: list[str], device: str) -> list[float]:
    return [time_eager_frame(name, device) for name in names]


def _time_gpu_networks(names: list[str], device: str) -> list[Measurement]:
    """Time all networks in one process, because CUDA starts slowly and its peak memory can be reset."""
    import torch

    measurements = []
    for name in names:
        measurements.append(time_network(name, device))
        torch.cuda.reset_peak_memory_stats(device)
    return measurements


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time `config.model` or, if it is None, every shipped and paper-size network."""
    all_names = [*modelfile.SHIPPED_MODELS, *(PAPER_PREFIX + name for name in PAPER_MODELS)]
    names = [str(modelfile.locate_model(config.model))] if config.model else all_names
    with override_gait_home(config.temporary_directory / "networks"):  # Discard the compiled networks.
        if config.device == "cpu":
            run_in_subprocess(_compile_networks, names)  # Keeps compilation out of the peak memory.
            measurements = [run_in_subprocess(time_network, name, "cpu") for name in names]
        else:
            measurements = run_in_subprocess(_time_gpu_networks, names, config.device)
        eager_seconds = (
            run_in_subprocess(_time_eager_networks, names, config.device) if config.baseline else []
        )
    for index, measurement in enumerate(measurements):
        measurement.name = config.model or measurement.name
        if eager_seconds:
            measurement.plain_seconds = eager_seconds[index] * (measurement.frames or 0)
        yield measurement
