"""Builders and inspectors of stored events."""

import time
from types import SimpleNamespace

import numpy as np

from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.events.retained_track import RetainedTrack
from gaitcli.gallery import people
from gaitcli.perception.results import Track
from gaitcli.walk import PackedWalk
from tests.gallery.factories import MODEL_HASH, create_random_walk, embed_walks


def create_retained_track(seed):
    """Return a track of one random walk, from left to right."""
    walk = create_random_walk(seed, frame_count=25)
    walk.silhouettes[-1] = np.random.default_rng(seed).integers(0, 256, (64, 64))  # Incompressible.
    path = [[index / 25, index * 8, 0, index * 8 + 40, 100] for index in range(len(walk))]
    return RetainedTrack(
        track=Track(number=1, start=0, end=walk.seconds, walks=[walk], walk_starts=[0], path=path),
        segmenter_type="masks",
        network_labels={},
        model_hash=MODEL_HASH,
        embeddings=embed_walks([walk]),
    )


def create_thumbnail(seed):
    """Return random bytes, enough to span several database pages."""
    return np.random.default_rng(seed).bytes(6000)


def get_person(manager, name):
    """Return the name and the token of an enrolled person."""
    with manager.gallery.read_transaction() as db:
        return SimpleNamespace(name=name, token=people.get_token(db, people.get_person_id(db, name)))


def add_event(
    manager,
    seed,
    *,
    name=None,
    candidate=None,
    source="door",
    seconds=None,
    retained=None,
    reason=None,
    **options,
):
    """Store an event whose walks and thumbnail derive from `seed`, and return the event to publish.

    Events with different seeds are a minute apart, unless `seconds` sets the Unix time.
    """
    seconds = time.time() - 86_400 + seed * 60 if seconds is None else seconds
    retained = retained or create_retained_track(seed)
    event = Event(
        event="match" if name else "unknown",
        source=source,
        time=format_timestamp(seconds),
        id=name,
        candidate=candidate,
        reason=reason,
        score=0.5,
        ref=generate_ref(seed),
    )
    if "top_person" not in options and (name or candidate):
        options["top_person"] = get_person(manager, name or candidate)
    return manager.events.add_event(
        event,
        track=retained.track,
        epoch=seconds - retained.track.end,
        retained=retained,
        thumbnail=create_thumbnail(seed),
        **options,
    )


def collect_event_fragments(seed):
    """Return byte fragments from the start, middle and end of each attachment of the event `seed`."""
    retained = create_retained_track(seed)
    (walk,) = retained.track.walks
    values = [create_thumbnail(seed), PackedWalk.from_walk(walk).packed[-2000:-40], walk.keypoints.tobytes()]
    values += [retained.embeddings.tobytes(), retained.pooled_embedding.tobytes()]
    return {value[start : start + 16] for value in values for start in (0, len(value) // 2, len(value) - 16)}


def read_home_bytes(home):
    """Return the names and contents of all files in `home` but the shared models."""
    paths = [
        path for path in home.rglob("*") if path.is_file() and "models" not in path.relative_to(home).parts
    ]
    return b"".join(bytes(path) + path.read_bytes() for path in paths)
