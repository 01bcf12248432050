"""`gait survey`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait

if TYPE_CHECKING:
    from gaitcli import Gait


@inject_gait()
def survey_camera(
    gait: Gait,
    videos: options.VideosArgument,
    source: Annotated[str, typer.Option(metavar="NAME", help="The name of the camera that recorded them.")],
    silhouettes: options.SilhouettesOption = False,
    fps: options.FpsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure a camera from its recordings, so that its thresholds fit it.

    Only the average of five or more unidentified people is stored. `identify --source` and `watch` use it.
    """
    with console.show_progress("Reading") as gait.progress:
        survey = gait.survey(videos, source, silhouettes=silhouettes, fps=fps)
    for video, error in survey.failed.items():
        console.print_error(f"{video}: {error}")
    if as_json:
        console.print_json(vars(survey))
    else:
        rows = [[view, f"{count:.1f}" if count else "too few"] for view, count in survey.people.items()]
        console.print_table(["view", "different people"], rows, f"{survey.passes} unidentified passes")
    raise typer.Exit(1 if survey.failed else 0)
