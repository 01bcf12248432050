"""`gait train`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from gaitcli.cli import console
from gaitcli.cli.calibrate import print_calibration
from gaitcli.cli.options import DeviceOption, JsonOption
from gaitcli.cli.prepare import DATASET_OPTION, ROOT_OPTION, PartitionOption, PosesOption, StoreOption
from gaitcli.errors import UsageError

SizeOption = Annotated[
    str | None, Option(metavar="paper|compact", help="Network size. The default is paper.")
]
RecipeOption = Annotated[
    str | None, Option(metavar="NAME|TOML", help="Override the paper's settings, for example with wild.")
]
StepsOption = Annotated[
    int | None, Option(min=1, metavar="N", help="Step count. The learning rate schedule is scaled to it.")
]
BatchOption = Annotated[str | None, Option(metavar="PxK", help="Batches of P people with K walks each.")]
SeedOption = Annotated[
    int | None, Option(min=0, max=2**31 - 1, metavar="N", help="Random seed. The default is 0.")
]


def parse_batch_shape(text: str | None) -> tuple[int, int] | None:
    """Parse the value of --batch. Raises `UsageError` unless it is None or PxK."""
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]+)[xX]([0-9]+)", text):
        return int(match[1]), int(match[2])
    raise UsageError(f"--batch must be PxK, such as 8x4, got '{text}'")


def run_training(
    dataset: Annotated[str, DATASET_OPTION],
    root: Annotated[Path, ROOT_OPTION],
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Architecture: hih-m (default), hih-s, gaitref, gaitmix, gaitbase, deepgaitv2, or your own "
            "package.module:Class.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Output directory. The default is runs/DATASET-MODEL.")
    ] = None,
    size: SizeOption = None,
    init: Annotated[
        str | None, Option(metavar="WEIGHTS", help="Start from this model's weights and architecture.")
    ] = None,
    recipe: RecipeOption = None,
    steps: StepsOption = None,
    minutes: Annotated[
        float | None,
        Option(min=0.001, metavar="N", help="Fit the schedule into this time. With --steps, pause after it."),
    ] = None,
    batch: BatchOption = None,
    seed: SeedOption = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the checkpoint in --out.")] = False,
    save_every: Annotated[float, Option(min=0, metavar="SECONDS", help="Time between checkpoints.")] = 120,
    validate_every: Annotated[
        int, Option(min=0, metavar="STEPS", help="Steps between validations on the test split; 0 disables.")
    ] = 5000,
    no_calibrate: Annotated[
        bool, Option("--no-calibrate", help="With --init on a directory, hold nobody out for calibration.")
    ] = False,
    store: StoreOption = None,
    partition: PartitionOption = None,
    poses: PosesOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Train a gait model. The default settings are those of its paper.

    The result is OUT/model.safetensors. To use several GPUs or machines, run `torchrun -m gaitcli train`.
    """
    batch_shape = parse_batch_shape(batch)
    from gaitcli.api.training import PAPER_DATASETS, train_model

    with console.show_progress("Loading") as progress:
        result = train_model(
            dataset,
            root,
            model=model,
            output_directory=out,
            size=size,
            init=init,
            recipe=recipe,
            steps=steps,
            minutes=minutes,
            batch=batch_shape,
            seed=seed,
            resume=resume,
            save_every=save_every,
            validate_every=validate_every,
            calibrate=not no_calibrate,
            store_directory=store,
            partition=partition,
            poses=poses,
            device=device,
            progress=progress,
        )
    if result is None:
        return
    if json:
        console.print_json(result.as_json())
        return
    state = "Trained" if result.finished else "Paused (continue with --resume):"
    console.print_result(
        f"{state} {result.model_name} for {result.steps:,} steps. The model is {result.model}"
    )
    metrics = result.losses | {f"validation {name}": value for name, value in result.validation.items()}
    if metrics:
        console.print_table(list(metrics), [[f"{value:.4g}" for value in metrics.values()]])
    if dataset in PAPER_DATASETS:
        console.print_result("Departures from the paper: " + ("; ".join(result.departures) or "none"))
    if result.calibration:
        print_calibration(result.calibration)
        return
    console.print_status(
        "Before identifying people, run `gait models calibrate` on people it was not trained on."
    )
