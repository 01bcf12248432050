"""Thumbnails, animated silhouettes and camera frames.

Only the browser caches them, and briefly, so that the server keeps nothing of a person who is forgotten.
"""

import io

import numpy as np
from flask import Blueprint, Response, abort, request
from PIL import Image

from gaitcli.review.backend import get_backend
from gaitcli.walk import FPS, Walk

CACHE_SECONDS = 600
MAX_ANIMATION_FRAMES = 3 * FPS
MAX_FRAME_SIZE = (960, 960)  # pixels
VIEW_SEARCH_LIMIT = 8  # the latest walks of a person that are searched for a similar view

blueprint = Blueprint("images", __name__, url_prefix="/images")


@blueprint.get("/thumbnail")
def get_thumbnail() -> Response:
    """Return the thumbnail of the event `ref`."""
    thumbnail = get_backend().reader.events.load_thumbnail(request.args["ref"])
    return _create_cacheable_response(thumbnail or abort(404), "image/jpeg")


@blueprint.get("/event-walk")
def get_event_walk() -> Response:
    """Return the longest walk of the event `ref`."""
    return _create_walk_response(_load_event_walk(request.args["ref"]))


@blueprint.get("/enrolled-walk")
def get_enrolled_walk() -> Response:
    """Return the walk `number` of the person `name`. The parameter `version` only keys the cache."""
    number = request.args.get("number", type=int) or abort(400, "number must be a positive integer")
    return _create_walk_response(get_backend().reader.load_walk(request.args["name"], number))


@blueprint.get("/person-walk")
def get_person_walk() -> Response:
    """Return the latest walk of the person `name`, or a recent one in the view of the event `ref`."""
    reader, name = get_backend().reader, request.args["name"]
    numbers = [record.number for record in reader.list_walks(name)]
    if "ref" not in request.args:
        return _create_walk_response(reader.load_walk(name, numbers[-1]))
    stride_width = _load_event_walk(request.args["ref"]).stride_width
    walks = (reader.load_walk(name, number) for number in numbers[-VIEW_SEARCH_LIMIT:])
    return _create_walk_response(min(walks, key=lambda walk: abs(walk.stride_width - stride_width)))


@blueprint.get("/frame")
def get_frame() -> Response:
    """Return the current frame of `source`."""
    cameras = get_backend().cameras
    frame = cameras.get_current_frame(request.args["source"]) if cameras else None
    if frame is None:
        abort(404)
    image, buffer = Image.fromarray(frame), io.BytesIO()
    image.thumbnail(MAX_FRAME_SIZE, Image.Resampling.BILINEAR, reducing_gap=1)
    image.save(buffer, "JPEG", quality=80)
    return Response(buffer.getvalue(), mimetype="image/jpeg")


def _load_event_walk(ref: str) -> Walk:
    retained = get_backend().reader.events.load_track(ref)
    return max(retained.track.walks, key=len) if retained else abort(404)


def _create_walk_response(walk: Walk) -> Response:
    """Return the middle of `walk` as an animated PNG, or as one frame if the request has `still`."""
    frame_count = 1 if "still" in request.args else MAX_ANIMATION_FRAMES
    start = max(len(walk) - frame_count, 0) // 2
    return _create_cacheable_response(_encode_png(walk.silhouettes[start : start + frame_count]), "image/png")


def _encode_png(silhouettes: np.ndarray) -> bytes:
    first, *others = map(Image.fromarray, silhouettes)
    buffer = io.BytesIO()
    first.save(buffer, "PNG", append_images=others, duration=1000 / FPS, compress_level=1)
    return buffer.getvalue()


def _create_cacheable_response(content: bytes, mimetype: str) -> Response:
    return Response(
        content, mimetype=mimetype, headers={"Cache-Control": f"private, max-age={CACHE_SECONDS}"}
    )
