"""The `gait models` commands, except `calibrate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from gaitcli.api import models
from gaitcli.cli import console
from gaitcli.cli.options import DeviceOption, JsonOption, ModelOption, ProfileOption
from gaitcli.errors import GaitError


def run_models_group(context: typer.Context, as_json: JsonOption = False) -> None:
    """List, fetch, import, export and calibrate models."""
    if not context.invoked_subcommand:
        list_models(as_json)


def list_models(as_json: JsonOption = False) -> None:
    """List the gait models with their accuracy and licence terms, and the third-party weights."""
    gait_models, downloads = models.describe_gait_models(), models.describe_downloads()
    if as_json:
        for record in gait_models + downloads:
            console.print_json(record)
        return
    for model in gait_models:
        _print_gait_model(model)
    console.print_result("")
    rows = [
        (d["name"], d["role"], console.format_size(d["bytes"]), "yes" if d["present"] else "no", d["terms"])
        for d in downloads
    ]
    console.print_table(["weights", "role", "size", "downloaded", "terms"], rows)


def _print_gait_model(model: dict[str, Any]) -> None:
    suffix = " (default)" if model["default"] else ""
    console.print_result(f"{model['name']}{suffix}  {model['description'] or ''}".rstrip())
    accuracy = ", ".join(f"{metric} {percent:.1f}%" for metric, percent in model["accuracy"].items())
    calibrated = ", ".join(model["calibrated"]) or "no segmenter, so it only ranks candidates"
    details = {"accuracy": accuracy, "calibrated for": calibrated, "terms": model["terms"]}
    for heading, text in ({"unusable": model["error"]} if model["error"] else details).items():
        console.print_result(f"  {heading}: {text or 'not recorded'}")


def fetch_models(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Default: all weights that the profile needs.")
    ] = None,
    profile: ProfileOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download third-party weights for later offline use, and test them on a sample image."""
    exit_status = 0
    for name, result in models.fetch_models(names, profile=profile, device=device):
        if isinstance(result, GaitError):
            console.print_error(console.format_error(result))
            exit_status = 1
        elif as_json:
            console.print_json({"name": name, "path": str(result)})
        else:
            console.print_result(f"{name}: {result}")
    raise typer.Exit(exit_status)


def import_model(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="OpenGait's .pt file.")],
    name: Annotated[str | None, typer.Option(metavar="NAME", help="Model name. Default: file name.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write this file, not one in the models directory.")
    ] = None,
    trained_on: Annotated[
        str | None, typer.Option(metavar="NAME", help="The training dataset, for `gait bench` reports.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Import an OpenGait GaitBase or DeepGaitV2 checkpoint. These are licensed for academic use only.

    An imported model can rank candidates immediately. It identifies people after `gait models calibrate`.
    """
    result = models.import_model(checkpoint, name=name, out=out, trained_on=trained_on)
    if as_json:
        console.print_json(asdict(result))
        return
    console.print_result(f"Imported {result.architecture} as {result.path}. Use --model {result.model}")
    console.print_result(f"Terms: {result.terms}")
    console.print_status("The model only ranks candidates until you run `gait models calibrate`.")


def export_model(
    target: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a gait network to ONNX. The graph embeds one walk of three or more frames.

    Its inputs are `silhouettes` [frames, 64, 44] with values from 0 to 1 and, if the network uses them,
    `keypoints` [frames, 17, 3] in silhouette pixels. Its output is `embedding` [parts, width].
    """
    result = models.export_model(target, model)
    if as_json:
        console.print_json(asdict(result))
        return
    console.print_result(f"Exported {result.model} to {target}, with the inputs: {', '.join(result.inputs)}")
    if result.terms:
        console.print_result(f"Terms: {result.terms}")
