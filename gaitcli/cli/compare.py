"""`gait compare`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait

if TYPE_CHECKING:
    from gaitcli import Gait


@inject_gait("gallery", "no_cache")
def compare_videos(
    gait: Gait,
    first: Annotated[str, typer.Argument(metavar="A", help="A video that shows one person.")],
    second: Annotated[str, typer.Argument(metavar="B", help="A second video that shows one person.")],
    silhouettes: options.SilhouettesOption = False,
    fps: options.FpsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check whether two videos show the same person.

    This command needs no gallery and stores nothing. The outcome is `same` or `unknown`, and `unknown` does
    not prove that the people differ.
    """
    with console.show_progress("Starting") as gait.progress:
        result = gait.compare(first, second, silhouettes=silhouettes, fps=fps)
    if as_json:
        console.print_json(asdict(result))
    elif result.threshold is None:
        console.print_result(f"unknown: score {result.score:.2f}, but {result.reason}")
    else:
        score, threshold = console.format_score_and_threshold(result.score, result.threshold)
        console.print_result(f"{result.outcome}: score {score}, needs {threshold}")
