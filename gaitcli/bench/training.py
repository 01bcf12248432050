"""The speed of one training step, as the trainer runs it and in eager float32."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gaitcli.bench.measurement import (
    BenchmarkConfig,
    Measurement,
    get_peak_megabytes,
    measure_median_seconds,
    run_in_subprocess,
)
from gaitcli.training.memory import disable_heap_trimming
from gaitcli.training.recipe import Recipe

IDENTITY_COUNT = 3000  # Gait3D's training people.
WARM_UP_STEPS = 4  # CUDA graphs are captured on the third step, and the CPU heap grows for as long.
TIMED_STEPS = 7


def create_training_step(
    device: str, eager: bool, size: str, batch_shape: tuple[int, int] | None = None
) -> tuple[Callable[[], object], Recipe]:
    """Set up HiH-S with Gait3D's recipe and one fixed batch.

    Args:
        device: The torch device.
        eager: Use eager float32, without compilation or mixed precision.
        size: "paper" or "compact".
        batch_shape: (people, walks per person), with 30 frames each, instead of the recipe's batch.

    Returns:
        A function that takes one step and returns the losses, and the recipe.
    """
    import torch

    from gaitcli.exchange.onnx import create_example_walk
    from gaitcli.training.learner import Learner
    from gaitcli.training.process_group import ProcessGroup
    from gaitcli.training.run_config import create_run_config

    run_config = create_run_config("gait3d", "hih-s", size)
    recipe = run_config.recipe
    if batch_shape:
        recipe = replace(recipe, people=batch_shape[0], walks=batch_shape[1], frames=(30, 30))
    walk_count, max_frames = recipe.people * recipe.walks, recipe.frames[1]

    torch.backends.cuda.matmul.allow_tf32 = device != "cpu" and not eager
    learner = Learner(
        run_config.network,
        replace(recipe, precision="float32") if eager else recipe,
        IDENTITY_COUNT,
        recipe.clip_lengths,
        ProcessGroup(0, 1, torch.device(device)),
        compiled=device != "cpu" and not eager,
    )
    inputs = create_example_walk(walk_count * max_frames)
    silhouettes, keypoints = (tensor.unflatten(0, (walk_count, max_frames)).to(device) for tensor in inputs)
    labels, order = torch.arange(recipe.people).repeat_interleave(recipe.walks), torch.arange(walk_count)
    return lambda: learner.train_step(silhouettes, keypoints, labels, order, 1e-3), recipe


def _time_step(device: str, eager: bool) -> Measurement:
    if not eager:
        disable_heap_trimming()
    size, batch_shape = ("compact", (4, 4)) if device == "cpu" else ("paper", None)
    step, recipe = create_training_step(device, eager, size, batch_shape)
    return Measurement(
        name=f"{size}-size hih-s, {recipe.people}x{recipe.walks} walks",
        seconds=measure_median_seconds(step, device, WARM_UP_STEPS, TIMED_STEPS),
        frames=sum(recipe.clip_lengths),
        peak_mb=get_peak_megabytes(device),
    )


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time a step of compact HiH-S on a CPU, or of paper-size HiH-S on a GPU."""
    measurement = run_in_subprocess(_time_step, config.device, False)
    if config.baseline:
        measurement.plain_seconds = run_in_subprocess(_time_step, config.device, True).seconds
    yield measurement
