"""The `gait models calibrate` command."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from gaitcli.cli import console
from gaitcli.cli.options import DeviceOption, JsonOption, SegmenterOption
from gaitcli.cli.prepare import (
    DATASET_OPTION,
    ROOT_OPTION,
    PartitionOption,
    StoreOption,
    prepare_with_progress,
)
from gaitcli.errors import UsageError


def calibrate_model(
    model: Annotated[str, typer.Option(metavar="NAME|PATH", help="The model, whose file is updated.")],
    dataset: Annotated[list[str], DATASET_OPTION],
    root: Annotated[list[Path], ROOT_OPTION],
    segmenter_type: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="blazepose|yolo|masks",
            help="The source of the silhouettes that the thresholds apply to. The default is the segmenter "
            "that read a folder data set's videos, and otherwise masks, which is what --silhouettes reads.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Copy the model to this file and calibrate the copy.")
    ] = None,
    people: Annotated[
        int, typer.Option(min=10, max=200, metavar="N", help="Use at most N people from each data set.")
    ] = 200,
    store: StoreOption = None,
    partition: PartitionOption = None,
    segmenter: SegmenterOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Fit a model's match thresholds on labelled walks of people that it was not trained on.

    The data set's test people are used, or everybody in a folder data set without a partition. Repeat
    --dataset and --root to use several data sets.
    """
    from gaitcli.api import evaluation

    evaluation.validate_calibration_options(model, segmenter_type, out)
    if len(dataset) != len(root) or (len(root) > 1 and (store or partition)):
        raise UsageError("give one --root for each --dataset; --store and --partition need a single data set")
    gait_model = evaluation.open_gait_model(model, device)
    segmenter = segmenter or (None if segmenter_type == "masks" else segmenter_type)
    stores = [
        prepare_with_progress(
            name,
            directory,
            store,
            partition,
            device=device,
            segmenter=segmenter if name == "folder" else None,
        )
        for name, directory in zip(dataset, root, strict=True)
    ]
    with console.show_progress("Calibrating") as progress:
        record = evaluation.calibrate_model(
            gait_model, stores, segmenter_type=segmenter_type, out=out, max_people=people, progress=progress
        )
    if json:
        console.print_json(record)
    else:
        print_calibration(record)


def print_calibration(record: dict[str, Any]) -> None:
    """Print the `record` of a calibration, and warn if the model has no thresholds for video."""
    summary = "Calibrated {model} for {for}, on {recordings} recordings of {people} people."
    console.print_result(summary.format_map(record))
    if record["calibrated"] == ["masks"]:
        console.print_status(
            "Video is not covered: the model identifies people only with --silhouettes. To cover it, run "
            f"`gait models calibrate --model {shlex.quote(record['model'])} --dataset folder --root DIR` on "
            "PERSON/*.mp4 videos of people that it was not trained on."
        )
