"""`gait events`, `gait confirm` and `gait dismiss`."""

import json
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.api.events import StoredEvent
from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.cli import console, options
from gaitcli.cli.enroll import NAME_OPTION, explain_refusal, parse_expiry, print_enrolment
from gaitcli.cli.shared_options import inject_gait
from gaitcli.outputs import check_replaceable, write_csv, write_output

if TYPE_CHECKING:
    from gaitcli import Gait

DEFAULT_TABLE_ROWS = 50
CSV_COLUMNS = (
    *("time", "source", "event", "id", "candidate", "status", "score", "threshold", "seconds"),
    *("zones", "reason", "track", "ref"),
)
CSV_SIGNATURE = ",".join(CSV_COLUMNS)

RefsArgument = Annotated[
    list[str], typer.Argument(metavar="REF...", help="The `ref` values that `gait events` lists.")
]


def list_events(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Start at an age (30m, 2h, 7d), today, yesterday, or an ISO 8601 time."
        ),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="End before this time.")] = None,
    who: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="List only this person.", autocompletion=options.complete_name),
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="List only this camera.")] = None,
    pending: Annotated[
        bool, typer.Option("--pending", help="List only the events that await review.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help=f"List the latest N events. A table has {DEFAULT_TABLE_ROWS} by default."
        ),
    ] = None,
    csv_path: Annotated[
        Path | None,
        typer.Option("--csv", metavar="FILE", help="Write CSV to FILE, or to standard output for -."),
    ] = None,
    gallery: options.GalleryOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List who passed the cameras, and when."""
    options.check_output_format(as_json, str(csv_path) == "-")
    manager = GalleryManager(gallery)

    def load_events(max_count: int | None) -> Iterable[StoredEvent]:
        if max_count is None:
            return manager.iter_events(since=since, until=until, who=who, source=source, pending=pending)
        return manager.list_events(
            since=since, until=until, who=who, source=source, pending=pending, limit=max_count
        )

    if csv_path:
        _write_events_csv(load_events(limit), csv_path)
    if as_json:
        sys.stdout.writelines(f"{json.dumps(event.as_json())}\n" for event in load_events(limit))
        sys.stdout.flush()
    if csv_path or as_json:
        return
    if not (events := list(load_events(limit or DEFAULT_TABLE_ROWS))):
        console.print_status("No event awaits review." if pending else "There are no such events.")
        return
    console.print_table(["time", "source", "who", "score", "status", "ref"], map(_format_event, events))
    if not limit and len(events) == DEFAULT_TABLE_ROWS:
        total = manager.count_events(since=since, until=until, who=who, source=source, pending=pending)
        if total > len(events):
            console.print_status(f"These are the latest {len(events)} of {total:,} events; see --limit.")


def _format_event(event: StoredEvent) -> tuple[object, ...]:
    outcome = event.id or event.event
    if event.candidate:
        outcome += f" ({event.candidate}?)"
    elif event.event == "unusable":
        outcome += f" ({event.reason})"
    # The stored score belongs to the top candidate, who may not be the person whom the user named.
    score = (
        None if event.score is None or event.status in ("confirmed", "corrected") else f"{event.score:.2f}"
    )
    source = f"{event.source} ({', '.join(event.zones)})" if event.zones else event.source
    return event.time[:19].replace("T", " "), source, outcome, score, event.status, event.ref


def _write_events_csv(events: Iterable[StoredEvent], path: Path) -> None:
    """Write `events` to `path`, which must be absent or an earlier output of this command."""
    records = (vars(event) | {"zones": ", ".join(event.zones)} for event in events)
    rows = chain([CSV_COLUMNS], ([record[column] for column in CSV_COLUMNS] for record in records))
    if str(path) == "-":
        console.print_csv(rows)
        return
    check_replaceable(path, CSV_SIGNATURE, "CSV file of events")
    with (
        write_output(path, CSV_SIGNATURE) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        write_csv(file, rows)


@inject_gait("profile", "detector", "segmenter", "pose", "no_cache", "rotate")
def confirm_events(
    gait: Gait,
    refs: RefsArgument,
    name: Annotated[str, NAME_OPTION],
    consent: options.ConsentOption = None,
    expires: options.ExpiresOption = None,
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Enrol the walks of stored events.

    Use this command to add a person's new clothing or a new camera view to the gallery, or to correct a wrong
    name. Pending events that now match the person are relabelled, but not enrolled.
    """
    with explain_refusal(gait, as_json):
        enrolment = gait.confirm(refs, name, consent=consent, expires=parse_expiry(expires), force=force)
    print_enrolment(enrolment, as_json)
    if enrolment.relabelled and not as_json:
        count = console.format_count(len(enrolment.relabelled), "pending event")
        console.print_result(f"Relabelled {count} as '{enrolment.person.id}'.")


def dismiss_events(
    refs: RefsArgument, gallery: options.GalleryOption = None, as_json: options.JsonOption = False
) -> None:
    """Delete the walks and thumbnails of stored events.

    The events stay in the history and no longer await review.
    """
    event_count = GalleryManager(gallery).dismiss(refs)
    if as_json:
        console.print_json({"dismissed": event_count})
    else:
        console.print_result(f"Dismissed {console.format_count(event_count, 'event')}.")


@inject_gait("profile", "detector", "segmenter", "pose", "no_cache", "rotate")
def undo_reviews(gait: Gait, refs: RefsArgument, as_json: options.JsonOption = False) -> None:
    """Revert the confirmation of stored events.

    Their walks are removed from the gallery, and the events that they relabelled await review again.
    """
    event_count = gait.undo(refs)
    if as_json:
        console.print_json({"reverted": event_count})
    else:
        console.print_result(f"Reverted {console.format_count(event_count, 'event')}.")
