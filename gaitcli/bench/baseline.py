"""The baseline pipeline: YOLO-seg on every frame, HRNet on every person and paper-size HiH-S on every walk.

Each network has random weights and is timed on a sample, which is extrapolated to the videos. The baseline's
time excludes loading, decoding and mask rendering, although the time of `gait` is that of its whole process.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitcli.bench import networks
from gaitcli.bench.measurement import (
    BenchmarkConfig,
    Measurement,
    measure_median_seconds,
    override_gait_home,
    run_in_subprocess,
)
from gaitcli.runtime import compile_module

if TYPE_CHECKING:
    from torch import nn

YOLO_INPUT_SIZE, YOLO_STRIDE = 640, 32  # The defaults of ultralytics.
HRNET_INPUT_SHAPE = (256, 192)
BATCH_SIZES = {"cpu": 4, "cuda": 32}  # Images in one call of the optimized runtime.
GAIT_NETWORK = networks.PAPER_PREFIX + "hih-s"


def _compute_yolo_shape(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) to which ultralytics resizes and pads a frame of `size` (width, height)."""
    scaled = (round(side * YOLO_INPUT_SIZE / max(size)) for side in size)
    width, height = (math.ceil(side / YOLO_STRIDE) * YOLO_STRIDE for side in scaled)
    return height, width


def create_random_yolo() -> nn.Module:
    """Return YOLO11n-seg with random weights."""
    from gaitcli.perception.backends.yolo_network import YoloNetwork
    from gaitcli.telemetry import disable_ultralytics_telemetry

    disable_ultralytics_telemetry()
    from ultralytics.nn.tasks import SegmentationModel

    return YoloNetwork(SegmentationModel("yolo11n-seg.yaml", verbose=False))


def time_image_network(name: str, network: nn.Module, shape: tuple[int, int], device: str) -> np.ndarray:
    """Return the seconds per image of `shape`: [eager float32 unbatched, optimized runtime batched]."""
    import torch

    batch = np.random.default_rng(0).integers(0, 256, (BATCH_SIZES[device[:4]], *shape, 3), np.uint8)
    network, image = network.eval().to(device), torch.from_numpy(batch[:1])
    with torch.no_grad():
        eager_seconds = measure_median_seconds(lambda: network(image.to(device)), device)
    example_inputs = (torch.from_numpy(batch[:2]),)
    runner = compile_module(f"bench-{name}-{shape}", lambda: (network, example_inputs), device)
    return np.array([eager_seconds, measure_median_seconds(lambda: runner(batch), device) / len(batch)])


def _time_networks(
    frames_by_shape: dict[tuple[int, int], int], crop_count: int, walk_frame_count: int, device: str
) -> dict[str, Any]:
    """Return each network's image count and its total seconds [eager, optimized]."""
    from gaitcli.perception.backends.hrnet_network import HRNetNetwork

    yolo_seconds = sum(
        count * time_image_network("yolo", create_random_yolo(), shape, device)
        for shape, count in frames_by_shape.items()
    )
    hrnet_seconds = crop_count * time_image_network("hrnet", HRNetNetwork(), HRNET_INPUT_SHAPE, device)
    optimized = networks.time_network(GAIT_NETWORK, device)
    hih_frame_seconds = [
        networks.time_eager_frame(GAIT_NETWORK, device),
        optimized.seconds / (optimized.frames or 1),
    ]
    return {
        "YOLO11n-seg on every frame": (sum(frames_by_shape.values()), yolo_seconds),
        "HRNet-W32 on every person": (crop_count, hrnet_seconds),
        "paper-size HiH-S on every walk": (walk_frame_count, walk_frame_count * np.array(hih_frame_seconds)),
    }


def compare_with_baseline(
    config: BenchmarkConfig,
    videos: Sequence[tuple[int, float, tuple[int, int]]],
    tracks: list[list[dict[str, Any]]],
    identify: Measurement,
) -> Iterator[Measurement]:
    """Yield each baseline network's time, then the two factors of the speedup and their product.

    Args:
        config: The benchmark's settings.
        videos: The `VideoProperties` of each video.
        tracks: The JSON records of the tracks in each video.
        identify: The time of the uncached identify command on those videos.
    """
    frames_by_shape: Counter[tuple[int, int]] = Counter()
    crop_count = walk_frame_count = 0
    for (frame_count, seconds, size), video_tracks in zip(videos, tracks, strict=True):
        frames_by_shape[_compute_yolo_shape(size)] += frame_count
        for track in video_tracks:
            # Use the video's own frame rate: the baseline does not repeat the frames of a slow video.
            track_frames = round((track["end"] - track["start"]) * frame_count / seconds)
            crop_count += track_frames
            walk_frame_count += 0 if track["outcome"] == "unusable" else track_frames
    with override_gait_home(config.temporary_directory / "networks"):
        timings = run_in_subprocess(
            _time_networks, frames_by_shape, crop_count, walk_frame_count, config.device
        )

    for name, (count, (eager, optimized)) in timings.items():
        if count:
            yield Measurement(
                name=f"{name}, our runtime", seconds=optimized, frames=count, plain_seconds=eager
            )
    eager, optimized = np.sum([totals for _, totals in timings.values()], axis=0)
    for name, before, after in [
        ("gain from running the same models better", eager, optimized),
        ("gain from lighter models on fewer frames", optimized, identify.seconds),
        ("gain over the plain stack", eager, identify.seconds),
    ]:
        yield Measurement(name=name, seconds=after, frames=identify.frames, plain_seconds=before)
