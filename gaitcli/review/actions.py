"""The JSON endpoints that the pages' scripts call.

An action returns a `message` for the user. It may add `warnings`, the request that reverts it as `undo`, and
a `location` to load instead of the current page.
"""

from datetime import date
from typing import Any, Self

from flask import Blueprint, abort, request, url_for
from pydantic import BaseModel

from gaitcli.api.events import StoredEvent
from gaitcli.api.gait import Gait
from gaitcli.review.backend import compute_walk_version, get_backend
from gaitcli.review.formatting import format_count, format_sentence, isolate_text

UNDO_SECONDS = 300  # for which the walks of a dismissed event are hidden before they are deleted
MIN_CORNER_COUNT = 3

Result = dict[str, Any]

blueprint = Blueprint("actions", __name__, url_prefix="/api")


class RequestBody(BaseModel, strict=True, extra="forbid"):
    """The base class of the JSON bodies."""

    @classmethod
    def from_request(cls) -> Self:
        """Parse the current request. A cross-site form cannot send the required content type."""
        if not request.is_json:
            abort(415, "Content-Type must be application/json")
        return cls.model_validate_json(request.get_data())


class EventBody(RequestBody):
    ref: str


class RelabelBody(EventBody):
    name: str | None


class ConfirmBody(EventBody):
    name: str
    consent: str | None = None  # present if and only if the person is new
    expires: date | None = None
    force: bool = False


class PersonBody(RequestBody):
    name: str


class WalkBody(PersonBody):
    walk: int
    version: str


class MoveBody(WalkBody):
    to: str


class Zone(RequestBody):
    name: str
    points: list[tuple[float, float]]


class ZonesBody(RequestBody):
    source: str
    zones: list[Zone]


@blueprint.get("/queue")
def get_queue_state() -> Result:
    """Return the number of pending events and the reference of the latest one."""
    reader = get_backend().reader
    latest_ref = next((event.ref for event in reader.list_events(pending=True, limit=1)), None)
    return {"pending_count": reader.count_events(pending=True), "latest_ref": latest_ref}


@blueprint.post("/confirm")
def confirm_event() -> Result:
    """Enrol the walks of an event. A new person requires a consent note."""
    body = ConfirmBody.from_request()
    name = isolate_text(body.name)
    with get_backend().lock_gait() as gait:
        if body.consent is None:
            gait.resolve_name(body.name)  # a stale page must not enrol a forgotten person again
        elif gait.is_enrolled(body.name):
            abort(400, f"{name} is already enrolled. Use “Someone else”, or choose another name.")
        elif not body.consent.strip():
            abort(400, "A new person requires a consent note.")
        undo = _create_undo_request(gait.events.get_event(body.ref))
        enrolment = gait.confirm(
            body.ref, body.name, consent=body.consent, expires=body.expires, force=body.force
        )
    message = f"Confirmed as {name}."
    if enrolment.relabelled:
        other_passes = format_count(len(enrolment.relabelled), "other pass", "other passes")
        message += f" That also identified {other_passes}."
    if enrolment.outlier_walks:
        warnings = [f"This walk is unlike the others of {name}. Undo unless clothing or view explains that."]
    else:
        warnings = list(map(format_sentence, enrolment.warnings))
    return {"message": message, "warnings": warnings, "undo": undo}


@blueprint.post("/dismiss")
def dismiss_event() -> Result:
    """Delete the walks and the thumbnail of an event after `UNDO_SECONDS`."""
    body = EventBody.from_request()
    with get_backend().lock_gait() as gait:
        if (event := gait.events.get_event(body.ref)).status != "pending":
            abort(409, "This pass was reviewed after this page was loaded.")
        gait.dismiss(body.ref, undo_seconds=UNDO_SECONDS)
    return {"message": "Dismissed.", "undo": _create_undo_request(event)}


@blueprint.post("/relabel")
def relabel_event() -> Result:
    """Change the name of an event in the history, without enrolling its walks."""
    body = RelabelBody.from_request()
    with get_backend().lock_gait() as gait:
        undo = _create_undo_request(gait.events.get_event(body.ref))
        gait.relabel(body.ref, body.name)
    message = f"Corrected to {isolate_text(body.name)}." if body.name else "The name was removed."
    return {"message": message, "undo": undo}


@blueprint.post("/undo")
def undo_review() -> Result:
    """Revert the review of an event, and restore the `name` that it had before."""
    body = RelabelBody.from_request()
    with get_backend().lock_gait() as gait:
        gait.undo(body.ref)
        if gait.events.get_event(body.ref).id != body.name:
            gait.relabel(body.ref, body.name)
    return {"message": "Undone."}


@blueprint.post("/move")
def move_walk() -> Result:
    """Reassign a walk to another enrolled person."""
    body = MoveBody.from_request()
    with get_backend().lock_gait() as gait:
        _check_walk_version(gait, body)
        number = gait.move(body.name, body.walk, gait.resolve_name(body.to))
        undo_body = {"name": body.to, "walk": number, "version": body.version, "to": body.name}
        result = {
            "message": f"Moved to {isolate_text(body.to)}.",
            "undo": {"action": "move", "body": undo_body},
        }
        return result | _get_redirect_if_erased(gait, body.name)


@blueprint.post("/delete-walk")
def delete_walk() -> Result:
    """Erase one walk."""
    body = WalkBody.from_request()
    with get_backend().lock_gait() as gait:
        _check_walk_version(gait, body)
        gait.forget(body.name, body.walk)
        return {"message": f"Walk {body.walk} was deleted."} | _get_redirect_if_erased(gait, body.name)


@blueprint.post("/forget")
def forget_person() -> Result:
    """Erase a person."""
    body = PersonBody.from_request()
    with get_backend().lock_gait() as gait:
        gait.forget(body.name)
        return {"message": "The person was forgotten."} | _get_redirect_if_erased(gait, body.name)


@blueprint.post("/zones")
def save_zones() -> Result:
    """Replace the zones of a source."""
    body = ZonesBody.from_request()
    cameras = get_backend().cameras or abort(400, "Only the page that watch serves can edit zones.")
    polygons = {zone.name.strip(): zone.points for zone in body.zones}
    if len(polygons) < len(body.zones) or "" in polygons:
        abort(400, "Each zone needs a name of its own.")
    for name, points in polygons.items():
        if len(points) < MIN_CORNER_COUNT:
            abort(400, f"The zone {isolate_text(name)} needs at least {MIN_CORNER_COUNT} corners.")
    cameras.save_zones(body.source, polygons)
    return {"message": "The zones were saved and are in effect."}


def _create_undo_request(event: StoredEvent) -> Result:
    """Return the request that restores `event`. `Gait.undo` alone would also discard an earlier review."""
    if event.status == "confirmed":
        return {"action": "confirm", "body": {"ref": event.ref, "name": event.id, "force": True}}
    return {"action": "undo", "body": {"ref": event.ref, "name": event.id}}


def _check_walk_version(gait: Gait, body: WalkBody) -> None:
    versions = {record.number: compute_walk_version(record) for record in gait.list_walks(body.name)}
    if versions.get(body.walk) != body.version:
        abort(409, f"Walk {body.walk} was moved or deleted after this page was loaded.")


def _get_redirect_if_erased(gait: Gait, name: str) -> Result:
    return {} if gait.is_enrolled(name) else {"location": url_for("pages.show_people")}
