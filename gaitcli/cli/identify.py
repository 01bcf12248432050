"""`gait identify`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gaitcli
from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait
from gaitcli.errors import GaitError, UsageError
from gaitcli.outputs import check_replaceable
from gaitcli.report import ANNOTATED_VIDEO, REPORT

if TYPE_CHECKING:
    from gaitcli import Answer, Gait, Identification

CSV_COLUMNS = "video track start end outcome id best_candidate score threshold reason error time".split()  # noqa: SIM905


@inject_gait()
def identify_people(
    gait: Gait,
    videos: options.VideosArgument,
    annotation_path: Annotated[
        Path | None,
        typer.Option("--annotate", metavar="OUT.mp4", help="Write the video with outlines, poses and names."),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="OUT.html", help="Write an HTML report that explains each outcome."),
    ] = None,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Search subdirectories too.")] = False,
    name: Annotated[
        str | None,
        typer.Option(
            "--who",
            metavar="NAME",
            help="Print only this person's tracks.",
            autocompletion=options.complete_name,
        ),
    ] = None,
    camera: Annotated[
        str | None,
        typer.Option("--source", metavar="NAME", help="The camera, if `survey` or `watch` has measured it."),
    ] = None,
    all_frames: options.AllFramesOption = False,
    silhouettes: options.SilhouettesOption = False,
    fps: options.FpsOption = None,
    jobs: options.JobsOption = None,
    as_json: options.JsonOption = False,
    as_csv: options.CsvOption = False,
) -> None:
    """Identify the people who walk in each video.

    A track is one person followed through a video. Each track gets an enrolled name, `unknown`, or `unusable`
    with a reason. A walk across a recorder's consecutive segments is one track. This command enrols nobody.
    """
    options.check_output_format(as_json, as_csv)
    from gaitcli.api.sources import list_sources

    inputs = [str(source) for source in list_sources(videos, silhouettes, recursive)]
    _check_output_paths(annotation_path, report_path, inputs, silhouettes)
    gait.all_frames = all_frames or annotation_path is not None  # the annotated video outlines every frame
    if name is not None:
        name = gait.resolve_name(name)
    report = None
    if report_path:
        from gaitcli.report.page import HtmlReport

        report = HtmlReport(gait)
    if as_csv:
        console.print_csv([CSV_COLUMNS])

    has_failure = False
    print_result = partial(_print_identification, as_json=as_json, as_csv=as_csv)
    results = gait.identify_all(inputs, silhouettes=silhouettes, fps=fps, jobs=jobs or 1, source=camera)
    for result in _iterate_with_progress(gait, inputs, results, print_result):
        # Most surveillance clips are empty, so a search for one person reports only unreadable inputs.
        error = result.error if name is None or not result.embedded_input else None
        answers = [answer for answer in result.tracks if name in (None, answer.id)]
        if name is None or answers or error:
            print_result(replace(result, tracks=answers))
        for note in result.notes:
            console.print_warning(f"{result.video}: {note}")
        if any(answer.candidates and answer.threshold is None for answer in answers):
            message = f"{result.video}: no match is possible with an uncalibrated model"
            console.print_warning(console.append_hints(message, operation="models calibrate"))
        if error:
            console.print_error(_format_input_error(result))
            has_failure = True
        if report:
            report.add_result(result)
        if annotation_path and result.embedded_input:
            from gaitcli.report.video import write_annotated_video

            with console.show_progress("Annotating") as progress:
                write_annotated_video(gait, result.embedded_input, result.tracks, annotation_path, progress)
            console.print_status(f"Wrote {annotation_path}")
    if report and report_path:
        report.save(report_path)
        console.print_status(f"Wrote {report_path}")
    raise typer.Exit(1 if has_failure else 0)


def _iterate_with_progress(
    gait: Gait,
    inputs: list[str],
    results: Iterator[Identification],
    on_aborted: Callable[[Identification], None],
) -> Iterator[Identification]:
    """Yield `results`, with one progress bar for each of `inputs`.

    If an error aborts the run, `on_aborted` receives a failed result for each remaining input.
    """
    from gaitcli.api.sources import redact_source

    for index in range(len(inputs)):
        prefix = f"{index + 1}/{len(inputs)} " if len(inputs) > 1 else ""
        with console.show_progress("Starting", prefix) as gait.progress:
            try:
                result = next(results)
            except GaitError as error:
                for video in [] if isinstance(error, UsageError) else inputs[index:]:
                    message = console.format_error(error)
                    on_aborted(gaitcli.Identification(video=redact_source(video), error=message))
                raise
        yield result
    next(results, None)  # exhausting the generator stops its worker processes


def _check_output_paths(
    annotation_path: Path | None, report_path: Path | None, inputs: list[str], silhouettes: bool
) -> None:
    """Raise UsageError, before any input is processed, if an output cannot be written to its path."""
    if annotation_path:
        if silhouettes or len(inputs) > 1:
            raise UsageError("--annotate requires exactly one video; --report accepts any inputs")
        if annotation_path.resolve() in (Path(inputs[0]).resolve(), report_path and report_path.resolve()):
            raise UsageError(f"--annotate must differ from the input and --report, got {annotation_path}")
        if annotation_path.suffix.lower() not in (".mp4", ".m4v", ".mov"):
            raise UsageError(f"--annotate writes an MP4, so name the file {annotation_path.stem}.mp4")
        check_replaceable(annotation_path, ANNOTATED_VIDEO)
    if report_path:
        check_replaceable(report_path, REPORT)


def _format_input_error(result: Identification) -> str:
    """Return the error message of `result` with its command-line hints."""
    from gaitcli.api.sources import reject_url

    try:
        reject_url(result.video)
    except GaitError as error:
        return console.format_error(error)
    parameters = result.embedded_input.error_parameters if result.embedded_input else ()
    return console.append_hints(f"{result.video}: {result.error}", parameters)


def _print_identification(result: Identification, as_json: bool, as_csv: bool) -> None:
    if as_json:
        console.print_json(result.as_json())
    elif as_csv:
        console.print_csv(_format_csv_rows(result))
    elif any(answer.outcome != "unusable" for answer in result.tracks):
        headings = ["track", "in view", "who", "score", "needs", "remarks"]
        rows = [_format_table_row(answer) for answer in result.tracks]
        if result.recorded:
            headings.insert(1, "time")
            for row, answer in zip(rows, result.tracks, strict=True):
                row.insert(1, f"{_compute_local_time(result.recorded, answer):%Y-%m-%d %H:%M:%S}")
        console.print_table(headings, rows, title=result.video)
        console.print_result("")


def _compute_local_time(recorded: str, answer: Answer) -> datetime:
    """Return the local time at which `answer`'s track starts, in a video that starts at `recorded`."""
    return (datetime.fromisoformat(recorded) + timedelta(seconds=answer.start)).astimezone()


def _format_csv_rows(result: Identification) -> Iterator[list[object]]:
    for answer in result.tracks:
        best = answer.candidates[0] if answer.candidates else None
        yield [
            result.video,
            answer.track,
            answer.start,
            answer.end,
            answer.outcome,
            answer.id,
            best and best.id,
            best and best.score,
            answer.threshold,
            answer.reason,
            result.error,
            result.recorded and _compute_local_time(result.recorded, answer).isoformat(timespec="seconds"),
        ]
    if not result.tracks:
        yield [result.video, *[None] * (len(CSV_COLUMNS) - 3), result.error, None]


def _format_table_row(answer: Answer) -> list[object]:
    best = answer.candidates[0] if answer.candidates else None
    remarks = answer.reason
    if answer.outcome == "unknown" and best:
        remarks = f"{remarks} (nearest: {best.id})"
    elif len(answer.candidates) > 1:
        remarks = f"next: {answer.candidates[1].id} {answer.candidates[1].score:.2f}"
    score, threshold = best and f"{best.score:.2f}", None
    if best and answer.threshold is not None:
        score, threshold = console.format_score_and_threshold(best.score, answer.threshold)
    time_range = console.format_time_range(answer.start, answer.end)
    return [answer.track, time_range, answer.id or answer.outcome, score, threshold, remarks]
