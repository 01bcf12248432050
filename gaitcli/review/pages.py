"""The HTML pages. A name is always a query parameter, because a path cannot hold every name."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

from flask import Blueprint, abort, render_template, request, url_for

from gaitcli.api.events import StoredEvent, UnknownEventError
from gaitcli.api.status import read_status
from gaitcli.review.backend import compute_walk_version, get_backend
from gaitcli.review.formatting import format_day

QUEUE_PAGE_SIZE = 12
TIMELINE_PAGE_SIZE = 48
THUMBNAIL_SEARCH_LIMIT = 10  # the latest events of a person that are searched for a thumbnail

blueprint = Blueprint("pages", __name__)


@blueprint.context_processor
def get_shared_variables() -> dict[str, Any]:
    """Return the template variables of every page."""
    return {"has_navigation": True, "get_latest_thumbnail_url": _get_latest_thumbnail_url}


@blueprint.get("/")
def show_queue() -> str:
    """Show the pending events, latest first, or only the event `ref`."""
    reader = get_backend().reader
    if ref := request.args.get("ref"):
        events = [event for event in [reader.events.get_event(ref)] if event.status == "pending"]
        older_url = None
    else:
        events, older_url = _list_page(partial(reader.list_events, pending=True), QUEUE_PAGE_SIZE)
    return _render_page("queue.html", events=events, older_url=older_url)


@blueprint.get("/timeline")
def show_timeline() -> str:
    """Show the history, latest first, filtered by the parameters `who`, `source` and `day`."""
    reader = get_backend().reader
    filters: dict[str, Any] = {key: request.args.get(key) or None for key in ("who", "source")}
    if day := request.args.get("day"):
        try:
            filters["since"] = date.fromisoformat(day)
            filters["until"] = filters["since"] + timedelta(days=1)
        except ValueError, OverflowError:
            abort(400, f"day must be a date in the form YYYY-MM-DD, got {day!r}")
    events, older_url = _list_page(partial(reader.list_events, **filters), TIMELINE_PAGE_SIZE)
    return _render_page(
        "timeline.html",
        days=[(label, list(group)) for label, group in groupby(events, lambda event: format_day(event.time))],
        older_url=older_url,
        sources=reader.events.list_sources(),
        is_filtered=any(filters.values()),
    )


@blueprint.get("/people")
def show_people() -> str:
    """Show everyone who is enrolled."""
    return _render_page("people.html", last_seen=get_backend().reader.events.get_last_seen())


@blueprint.get("/person")
def show_person() -> str:
    """Show the walks of the person `name`, outliers first."""
    with get_backend().lock_gait() as gait:
        name = gait.resolve_name(request.args["name"])
        records = {record.number: record for record in gait.list_walks(name)}
        scores = [score for score in gait.score_walks(name) if score.number in records]
    walks = [(records[score.number], score, compute_walk_version(records[score.number])) for score in scores]
    return _render_page("person.html", name=name, walks=walks, get_thumbnail_url=_get_thumbnail_url)


@blueprint.get("/cameras")
def show_cameras() -> str:
    """Show the state of each source. Frames and zones are available only in the `watch` process."""
    if cameras := get_backend().cameras:
        return _render_page("cameras.html", sources=cameras.list_sources(), status=None)
    status = read_status()
    return _render_page("cameras.html", sources=status.sources, status=status)


def _render_page(template: str, **variables: Any) -> str:
    reader = get_backend().reader
    pending_count = reader.count_events(pending=True)
    return render_template(template, people=reader.people(), pending_count=pending_count, **variables)


def _list_page(
    list_events: Callable[..., list[StoredEvent]], size: int
) -> tuple[list[StoredEvent], str | None]:
    """Return up to `size` events before the request's cursor, latest first, and the URL of older ones."""
    events = list_events(limit=size + 1, before=request.args.get("before") or None)[::-1]
    if len(events) <= size:
        return events, None
    return events[:size], f"?{urlencode(request.args.to_dict() | {'before': events[size - 1].cursor})}"


def _get_thumbnail_url(ref: str | None) -> str | None:
    """Return the URL of the thumbnail of the event `ref`, or None if it is not retained."""
    with suppress(UnknownEventError):  # an enrolled walk outlives its event
        if ref and get_backend().reader.events.get_event(ref).has_thumbnail:
            return url_for("images.get_thumbnail", ref=ref)
    return None


def _get_latest_thumbnail_url(name: str) -> str | None:
    """Return the URL of the latest thumbnail of the person `name`, or None if none is retained."""
    events = get_backend().reader.list_events(who=name, limit=THUMBNAIL_SEARCH_LIMIT)
    ref = next((event.ref for event in reversed(events) if event.has_thumbnail), None)
    return ref and url_for("images.get_thumbnail", ref=ref)
