"""Arguments and options that have the same meaning in every command that accepts them."""

from pathlib import Path
from typing import Annotated

import typer

from gaitcli.errors import GaitError, UsageError


def complete_name(context: typer.Context, incomplete: str) -> list[str]:
    """Return the enrolled names that start with `incomplete`, for shell completion."""
    from gaitcli.api.gallery_manager import GalleryManager

    try:
        people = GalleryManager(context.params.get("gallery")).people()
    except GaitError:
        return []
    return [person.id for person in people if person.id.startswith(incomplete)]


def check_output_format(as_json: bool, as_csv: bool) -> None:
    """Raise UsageError if both `as_json` and `as_csv` are set."""
    if as_json and as_csv:
        raise UsageError("--json and --csv are mutually exclusive")


# Strings instead of paths, because results repeat each input exactly as it was typed.
VideosArgument = Annotated[
    list[str], typer.Argument(metavar="VIDEO...", help="Video files, or directories that contain them.")
]
FalseNameRateOption = Annotated[
    float,
    typer.Option(
        metavar="FRACTION",
        help="Set the false positive identification rate: the fraction of searches for people who are not "
        "enrolled that may return a name.",
    ),
]
GalleryOption = Annotated[
    Path | None,
    typer.Option("--gallery", metavar="PATH", help="Use this gallery file instead of the default one."),
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME|PATH", help="Use this gait model. `gait models` lists the names."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="Run on cpu, cuda or cuda:N. The default prefers CUDA."),
]
JobsOption = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, max=1024, metavar="N", help="Read inputs in N worker processes."),
]
NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Do not read or write the cache.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, with one object per line.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV, with a header row.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
AllFramesOption = Annotated[
    bool, typer.Option("--all-frames", help="Segment every frame, not only the gait cycles that are needed.")
]
SilhouettesOption = Annotated[
    bool, typer.Option("--silhouettes", help="Read each input as a directory of mask images.")
]
FpsOption = Annotated[
    float | None,
    typer.Option("--fps", metavar="RATE", help="Override the input's frame rate. Images default to 25 fps."),
]
RotateOption = Annotated[
    int, typer.Option("--rotate", metavar="DEGREES", help="Turn the video clockwise by 90, 180 or 270.")
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Store a walk even if it clearly matches another enrolled person.")
]
ConsentOption = Annotated[
    str | None, typer.Option("--consent", metavar="NOTE", help="Record how and to what the person consented.")
]
ExpiresOption = Annotated[
    str | None,
    typer.Option("--expires", metavar="YYYY-MM-DD|never", help="Stop matching the person after this date."),
]
ProfileOption = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="full|light",
        help="Select the set of perception networks. The default is full on CUDA and light on a CPU.",
    ),
]
DetectorOption = Annotated[
    str | None,
    typer.Option("--detector", metavar="yolo|detr|PATH", help="Override the profile's person detector."),
]
SegmenterOption = Annotated[
    str | None,
    typer.Option("--segmenter", metavar="yolo|blazepose|PATH", help="Override the profile's segmenter."),
]
PoseOption = Annotated[
    str | None,
    typer.Option("--pose", metavar="hrnet|blazepose|PATH", help="Override the profile's pose estimator."),
]
