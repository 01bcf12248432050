"""`gait extract`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait

if TYPE_CHECKING:
    from gaitcli import Gait


@inject_gait("false_name_rate")
def extract_walks(
    gait: Gait,
    videos: options.VideosArgument,
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", help="Write to this directory: empty, or from an earlier run."),
    ],
    output_format: Annotated[
        str, typer.Option("--format", metavar="npz|opengait", help="Write NumPy files or OpenGait pickles.")
    ] = "npz",
    jobs: options.JobsOption = None,
    fps: options.FpsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write each walk's silhouettes, keypoints, boxes and embedding.

    Directories are searched recursively, and videos that an earlier run completed are skipped. To use several
    machines, start the command with `torchrun -m gaitcli extract`.
    """
    walk_count = completed_count = skipped_count = failed_count = 0
    with console.show_progress("Starting") as gait.progress:
        for result in gait.extract(videos, output_directory, format=output_format, fps=fps, jobs=jobs):
            if as_json:
                console.print_json(asdict(result))
            if result.skipped:
                skipped_count += 1
            else:
                for note in result.notes:
                    console.print_warning(f"{result.video}: {note}")
            if result.error:
                console.print_error(f"{result.video}: {result.error}")
                failed_count += 1
            else:
                completed_count += 1
            walk_count += len(result.files)
    if not as_json:
        walks = console.format_count(walk_count, "walk")
        summary = f"{output_directory} has {walks} from {console.format_count(completed_count, 'video')}"
        if skipped_count:
            summary += f"; {skipped_count:,} had been done before"
        if failed_count:
            summary += f"; {failed_count:,} more could not be read"
        console.print_result(f"{summary}.")
    raise typer.Exit(1 if failed_count else 0)
