"""`gait enroll`."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from typing import TYPE_CHECKING, Annotated

import typer

import gaitcli
from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait
from gaitcli.errors import GaitError, UsageError

if TYPE_CHECKING:
    from gaitcli import Enrolment, Gait
    from gaitcli.api.track_selection import TrackAmbiguity

NAME_OPTION = typer.Option(
    "--id", metavar="NAME", help="Enrol the walks under this name.", autocompletion=options.complete_name
)


@inject_gait()
def enroll_people(
    gait: Gait,
    videos: options.VideosArgument,
    name: Annotated[str | None, NAME_OPTION] = None,
    choices: Annotated[
        list[str] | None,
        typer.Option(
            "--track",
            metavar="[VIDEO:]N[=NAME]",
            help="Enrol track N, under NAME if it is given. This option can be repeated.",
        ),
    ] = None,
    all_tracks: Annotated[
        bool, typer.Option("--all-tracks", help="Enrol all successive tracks as the same person.")
    ] = False,
    consent: options.ConsentOption = None,
    expires: options.ExpiresOption = None,
    force: options.ForceOption = False,
    silhouettes: options.SilhouettesOption = False,
    fps: options.FpsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Add a person's walks to the gallery.

    A track is one person followed through a video. If a video may show several people, nothing is stored and
    its tracks are listed, so that you can select one with --track.
    """
    from gaitcli.api.sources import list_sources

    expiry_date = parse_expiry(expires)
    inputs = [str(source) for source in list_sources(videos, silhouettes)]
    selection = parse_choices(choices or [], list(dict.fromkeys(inputs)), name)
    with explain_refusal(gait, as_json), console.show_progress("Starting") as gait.progress:
        enrolments = gait.enroll_selected(
            inputs,
            name,
            selection,
            all_tracks=all_tracks,
            consent=consent,
            expires=expiry_date,
            force=force,
            silhouettes=silhouettes,
            fps=fps,
        )
    for video, reason in enrolments[0].failed.items():
        console.print_error(f"{video}: {reason}")
    for enrolment in enrolments:
        print_enrolment(enrolment, as_json)
    raise typer.Exit(1 if enrolments[0].failed else 0)


def parse_choices(
    choices: Sequence[str], inputs: Sequence[str], default_name: str | None
) -> dict[str, dict[int, str]]:
    """Parse the values of `--track`.

    Args:
        choices: Values of the form `[VIDEO:]N[=NAME]`, where VIDEO is an input's path or file name.
        inputs: The distinct input paths.
        default_name: The name for choices without `=NAME`.

    Returns:
        For each input that has a choice, the names by track number.

    Raises:
        UsageError: A choice is malformed, has no name, does not select exactly one input, or gives a track
            a second name.
    """
    from gaitcli.api.track_selection import resolve_input

    selection: dict[str, dict[int, str]] = {}
    for choice in choices:
        if not (match := re.fullmatch(r"(?:(.+?):)??([0-9]{1,9})(?:=(.+))?", choice, re.DOTALL)):
            raise UsageError(f"--track must have the form [VIDEO:]N[=NAME], got '{choice}'")
        label, number, explicit_name = match.groups()
        names = selection.setdefault(resolve_input(label, inputs), {})
        if not (name := explicit_name or default_name):
            raise UsageError(f"--track {choice} has no name; add --id NAME, or write --track {choice}=NAME")
        if names.setdefault(int(number), name) != name:
            raise UsageError(f"--track gives track {number} two names: '{names[int(number)]}' and '{name}'")
    return selection


def parse_expiry(text: str | None) -> date | None:
    """Return the date in `text`, the value of `--expires`."""
    if text is None:
        return None
    try:
        return date.max if text == "never" else date.fromisoformat(text)
    except ValueError:
        raise UsageError(f"--expires must be a YYYY-MM-DD date or 'never', got '{text}'") from None


@contextmanager
def explain_refusal(gait: Gait, as_json: bool) -> Iterator[None]:
    """Restate `WhichTrack` and `SomebodyElse` with the options that resolve them."""
    try:
        yield
    except gaitcli.WhichTrack as error:
        for ambiguity in error.doubts:
            _print_tracks(gait, ambiguity, as_json)
        causes = "; ".join(f"{ambiguity.reading.video}: {ambiguity.why}" for ambiguity in error.doubts)
        remedy = "select a track with --track [VIDEO:]N"
        if error.sequential:
            remedy += ", or add --all-tracks if all tracks show one person"
        raise UsageError(f"{causes}. Nothing was stored: {remedy}") from error
    except gaitcli.SomebodyElse as error:
        raise GaitError(
            f"{error.video}: track {error.track} walks like '{error.other_name}' (score {error.score:.2f}, "
            f"threshold {error.threshold:.2f}) and not like '{error.name}' (score {error.own_score:.2f}). "
            "Nothing was stored: correct --id, or add --force to store it anyway"
        ) from error


def print_enrolment(enrolment: Enrolment, as_json: bool) -> None:
    """Print the result `enrolment`, with its warnings and advice."""
    person = enrolment.person
    for warning in enrolment.warnings:
        console.print_warning(warning)
    for number in enrolment.outlier_walks:
        command = shlex.join(["gait", "forget", person.id, "--walk", str(number)])
        console.print_status(f"hint: if walk {number} shows somebody else, undo it with `{command}`")
    if enrolment.conflicts and not enrolment.outlier_walks:
        console.print_status(
            "hint: to correct a walk, use `gait list NAME`, then `gait move` or `gait forget`"
        )
    if person.expired:
        console.print_status("hint: to renew the person, enrol again with --expires YYYY-MM-DD")
    if as_json:
        record = asdict(enrolment)
        del record["conflicts"]
        console.print_json(record.pop("person") | record)
        return
    if enrolment.added:
        added = console.format_count(enrolment.added, "walk")
        console.print_result(
            f"Enrolled '{person.id}': {added}, {enrolment.added_seconds:.1f} s of usable walking."
        )
    if enrolment.already_enrolled:
        duplicates = console.format_count(enrolment.already_enrolled, "walk")
        console.print_result(f"Already enrolled, so not added: {duplicates}.")
    if person.walks > enrolment.added:
        total = console.format_count(person.walks, "walk")
        console.print_result(f"'{person.id}' has {total}, {person.seconds:.1f} s in all.")
    for line in enrolment.advice:
        console.print_result(line)


def _print_tracks(gait: Gait, ambiguity: TrackAmbiguity, as_json: bool) -> None:
    """List the tracks of an ambiguous input, and save a contact sheet of them in the cache."""
    from gaitcli.report.thumbnails import extract_thumbnails, render_for_terminal, save_contact_sheet

    embedded_input = ambiguity.reading
    video, tracks = embedded_input.video, embedded_input.perception.tracks
    with console.show_progress("Extracting thumbnails"):
        thumbnails = extract_thumbnails(embedded_input)
    sheet_path = gait.cache.create_attachment_path(embedded_input.perception.content_hash, "tracks.png")
    save_contact_sheet(thumbnails, tracks, sheet_path)

    if as_json:
        keys = ("track", "start", "end", "seconds", "reason")
        values = [(t.number, t.start, t.end, t.walking_seconds, t.reason) for t in tracks]
        records = [dict(zip(keys, row, strict=True)) for row in values]
        console.print_json(
            {"video": video, "error": ambiguity.why, "tracks": records, "picture": str(sheet_path)}
        )
        return
    rows = [
        (t.number, console.format_time_range(t.start, t.end), t.reason or f"{t.walking_seconds:.1f} s")
        for t in tracks
    ]
    console.print_table(["track", "in view", "usable walking"], rows, title=video, to_stderr=True)
    if sys.stderr.isatty():
        usable = {track.number: thumbnails[track.number] for track in embedded_input.usable}
        console.get_stderr_console().print(render_for_terminal(usable))
    console.print_status(f"A thumbnail of each track: {sheet_path}")
