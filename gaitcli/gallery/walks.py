"""Storage of enrolled walks and their per-model embeddings, and detection of duplicate walks."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from sqlite3 import Connection

import numpy as np

from gaitcli.errors import GaitError
from gaitcli.gallery import database, index, people
from gaitcli.gallery.database import DataCorruptionError, append_checksum, verify_checksum
from gaitcli.perception.boxes import compute_iou, interpolate_boxes
from gaitcli.walk import FPS, JOINT_COUNT, SILHOUETTE_SIZE, Walk

PERCEPTION_STAGES = ("segmenter", "pose")
DUPLICATE_SILHOUETTE_IOU = 0.85  # above this, time-aligned walks of one video show the same person
SEPARATE_BOX_IOU = 0.5  # below this median, simultaneous trajectories belong to different people
MIN_OVERLAP_SECONDS = 1.5 / FPS  # walks that overlap for less are consecutive, not simultaneous


@dataclass(frozen=True, kw_only=True)
class SourcedWalk:
    """A walk and its provenance. The field names are also column names and export keys.

    Attributes:
        walk: The silhouettes and keypoints.
        family: The type of segmenter that produced the silhouettes, or "masks".
        source: The input's file name.
        content: The input's content hash.
        start: The walk's offset in the input, in seconds.
        path: The track's trajectory during the walk, as rows of a time in seconds and a box.
        enrolled: The time of enrolment, in ISO 8601.
    """

    walk: Walk
    family: str
    source: str
    content: str
    start: float = 0.0
    path: list[list[float]] | None = None
    enrolled: str = field(default_factory=people.get_timestamp)


def get_perception_settings(db: Connection) -> dict[str, str]:
    """Return the gallery's segmenter and pose model by stage. It is empty until a video is enrolled."""
    return {stage: value for stage in PERCEPTION_STAGES if (value := database.get_setting(db, stage))}


def pin_perception_settings(db: Connection, settings: Mapping[str, str]) -> None:
    """Record `settings` (network by stage), or raise `GaitError` if the gallery has different ones.

    Silhouettes differ more between segmenters than between people, so a gallery accepts one segmenter.
    """
    pinned = get_perception_settings(db)
    for stage, value in settings.items():
        if pinned.get(stage, value) != value:
            raise GaitError(
                f"the gallery was made with {stage} {pinned[stage]}, and cannot accept walks made with "
                f"{value}; use another gallery",
                parameters=("gallery",),
            )
        if stage not in pinned:
            database.set_setting(db, stage, value)


def add_walk(db: Connection, person_id: int, sourced: SourcedWalk, number: int | None = None) -> int | None:
    """Store `sourced` as walk `number` (by default the next one) of `person_id`.

    Returns:
        The new walk's ID, or None if the person already has this walk.

    Raises:
        GaitError: Another person has this walk.
    """
    walk = sourced.walk
    if owner_id := find_duplicate_owner(db, sourced):
        if owner_id == person_id:
            return None
        raise GaitError(
            f"a walk in {sourced.source} is already enrolled as '{people.get_name(db, owner_id)}', so "
            "nothing was stored; move the walk to reassign it",
            operation="move",
        )
    row = vars(sourced) | {
        "person": person_id,
        "number": number or get_next_walk_number(db, person_id),
        "seconds": walk.seconds,
        "source": people.replace_surrogates(sourced.source),
        "digest": _hash_silhouettes(walk),
        "path": sourced.path and json.dumps(sourced.path),
    }
    walk_id = db.execute(
        """INSERT INTO walks (person, number, enrolled, seconds, family, source, content, start, digest, path)
        VALUES (:person, :number, :enrolled, :seconds, :family, :source, :content, :start, :digest, :path)""",
        row,
    ).lastrowid
    silhouettes = append_checksum(zlib.compress(walk.silhouettes.tobytes()))
    keypoints = None if walk.keypoints is None else append_checksum(walk.keypoints.astype("<f4").tobytes())
    db.execute("INSERT INTO frames VALUES (?, ?, ?)", [walk_id, silhouettes, keypoints])
    return walk_id


def get_next_walk_number(db: Connection, person_id: int) -> int:
    """Return one more than the highest walk number of `person_id`."""
    query = "SELECT coalesce(max(number), 0) + 1 FROM walks WHERE person = ?"
    return db.execute(query, [person_id]).fetchone()[0]


def load_walk(db: Connection, walk_id: int) -> Walk:
    """Return the walk `walk_id`, or raise `DataCorruptionError` if its frames are missing or corrupt."""
    row = db.execute("SELECT silhouettes, keypoints FROM frames WHERE walk = ?", [walk_id]).fetchone()
    if row is None:
        raise DataCorruptionError(f"walk {walk_id} has no frames")
    pixels = bytearray(zlib.decompress(verify_checksum(row[0])))
    silhouettes = np.frombuffer(pixels, np.uint8).reshape(-1, SILHOUETTE_SIZE, SILHOUETTE_SIZE)
    if row[1] is None:
        return Walk(silhouettes)
    keypoints = np.frombuffer(bytearray(verify_checksum(row[1])), "<f4").reshape(-1, JOINT_COUNT, 3)
    return Walk(silhouettes, keypoints)


def load_sourced_walk(db: Connection, walk_id: int) -> SourcedWalk:
    """Return the walk `walk_id` with its provenance."""
    cursor = db.execute("SELECT * FROM walks WHERE id = ?", [walk_id])  # format 1 has no `path` column
    row = dict(zip((column[0] for column in cursor.description), cursor.fetchone(), strict=True))
    provenance = {name: row[name] for name in ("family", "source", "content", "start", "enrolled")}
    return SourcedWalk(walk=load_walk(db, walk_id), path=json.loads(row.get("path") or "null"), **provenance)


def load_walk_if_exists(db: Connection, walk_id: int) -> Walk | None:
    """Return the walk `walk_id`, or None if another process has deleted it since the ID was read."""
    return db.execute("SELECT 1 FROM walks WHERE id = ?", [walk_id]).fetchone() and load_walk(db, walk_id)


def load_latest_walks(db: Connection, name: str, max_count: int) -> list[Walk]:
    """Return up to `max_count` walks of the person `name`, most recently enrolled first."""
    query = "SELECT id FROM walks WHERE person = ? ORDER BY id DESC LIMIT ?"
    rows = db.execute(query, [people.get_person_id(db, name), max_count]).fetchall()
    return [load_walk(db, walk_id) for (walk_id,) in rows]


def list_unembedded_ids(db: Connection, model_hash: str) -> list[int]:
    """Return the IDs of the walks that have no embedding for the model `model_hash`."""
    query = "SELECT (SELECT count(*) FROM walks) = (SELECT count(*) FROM embeddings WHERE model = ?)"
    if db.execute(query, [model_hash]).fetchone()[0]:  # fast path for the common case
        return []
    query = "SELECT id FROM walks WHERE NOT EXISTS (SELECT 1 FROM embeddings WHERE walk = id AND model = ?)"
    return [walk_id for (walk_id,) in db.execute(query, [model_hash])]


def add_embeddings(db: Connection, model_hash: str, embeddings: Mapping[int, np.ndarray]) -> None:
    """Store and index `embeddings` (by walk ID) for the model `model_hash`.

    Walks that another process has already embedded or deleted are skipped.
    """
    query = "INSERT OR IGNORE INTO embeddings SELECT id, ?, ? FROM walks WHERE id = ?"
    for walk_id, embedding in embeddings.items():
        db.execute(query, [model_hash, append_checksum(embedding.astype("<f4").tobytes()), walk_id])
    index.update_blocks(db, model_hash, list(embeddings))


def find_co_occurring_people(db: Connection, sourced: SourcedWalk) -> set[int]:
    """Return the IDs of the people who are elsewhere in the frame during `sourced`, so cannot own it."""
    return {person_id for _, person_id, _, is_separate in _iter_concurrent_walks(db, sourced) if is_separate}


def find_duplicate_owner(db: Connection, sourced: SourcedWalk) -> int | None:
    """Return the owner of a walk with identical pixels, or of the same footage from another detector."""
    if row := db.execute(
        "SELECT person FROM walks WHERE digest = ?", [_hash_silhouettes(sourced.walk)]
    ).fetchone():
        return row[0]
    for walk_id, person_id, start, is_separate in _iter_concurrent_walks(db, sourced):
        frame_offset = round((sourced.start - start) * FPS)
        if not is_separate and _is_same_footage(load_walk(db, walk_id), sourced.walk, frame_offset):
            return person_id
    return None


def _hash_silhouettes(walk: Walk) -> str:
    return hashlib.sha256(walk.silhouettes.tobytes()).hexdigest()


def _iter_concurrent_walks(db: Connection, sourced: SourcedWalk) -> Iterator[tuple[int, int, float, bool]]:
    """Yield (walk ID, person ID, start, is_separate) for each walk that overlaps `sourced` in its video.

    `is_separate` is True only if both trajectories are known and their boxes are apart.
    """
    end = sourced.start + sourced.walk.seconds
    query = """SELECT id, person, start, seconds, path FROM walks
        WHERE content = ? AND start < ? AND start + seconds > ?"""
    values = [sourced.content, end - MIN_OVERLAP_SECONDS, sourced.start + MIN_OVERLAP_SECONDS]
    for walk_id, person_id, start, seconds, trajectory in db.execute(query, values).fetchall():
        is_separate = False
        if trajectory and sourced.path:
            times = np.linspace(max(start, sourced.start), min(start + seconds, end) - 1 / FPS, 9)
            stored_boxes = interpolate_boxes(json.loads(trajectory), times)
            ious = compute_iou(stored_boxes, interpolate_boxes(sourced.path, times))
            is_separate = bool(np.median(ious) < SEPARATE_BOX_IOU)
        yield walk_id, person_id, start, is_separate


def _is_same_footage(stored: Walk, new: Walk, frame_offset: int) -> bool:
    """Return whether at least half of `new`, starting `frame_offset` frames after `stored`, matches it."""
    first, second = stored.silhouettes[max(frame_offset, 0) :], new.silhouettes[max(-frame_offset, 0) :]
    shared_count = min(len(first), len(second))
    if shared_count < len(new) / 2:
        return False
    first, second = first[:shared_count], second[:shared_count]
    return np.minimum(first, second).sum() > DUPLICATE_SILHOUETTE_IOU * np.maximum(first, second).sum()
