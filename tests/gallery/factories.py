"""Builders and inspectors of small galleries of random walks."""

import sqlite3
from contextlib import closing

import numpy as np

from gaitcli.events.editing import EventEditor
from gaitcli.events.store import EventStore
from gaitcli.gallery import index, people, walks
from gaitcli.gallery.editing import GalleryEditor
from gaitcli.walk import Walk

MODEL_HASH = "some model"


def normalize_l2(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def create_random_walk(seed, frame_count=3, has_keypoints=True):
    """Return a walk whose silhouettes are blank except for a random 8x8 patch."""
    rng = np.random.default_rng(seed)
    silhouettes = np.zeros((frame_count, 64, 64), np.uint8)
    silhouettes[:, 20:28, 28:36] = rng.integers(0, 256, (frame_count, 8, 8))
    return Walk(silhouettes, rng.random((frame_count, 17, 3), np.float32) if has_keypoints else None)


def embed_walks(batch):
    """A fake model: the embedding of each walk in `batch` is its first frame's patch."""
    return normalize_l2(np.stack([walk.silhouettes[0, 20:28, 28:36].ravel() - 127.5 for walk in batch]))


def create_sourced_walk(walk, content="content", start=0.0):
    return walks.SourcedWalk(walk=walk, family="masks", source="clip.mp4", content=content, start=start)


def enroll_person(gallery, name, seeds, embeddings=None):
    """Enroll one random walk per seed, each from a different input. `embeddings` replaces `embed_walks`."""
    batch = [create_random_walk(seed, has_keypoints=seed % 2 == 0) for seed in seeds]
    embeddings = embed_walks(batch) if embeddings is None else embeddings
    with gallery.write_transaction() as db:
        person_id = people.find_person_id(db, name) or people.add_person(db, name)
        walk_ids = [
            walks.add_walk(db, person_id, create_sourced_walk(walk, f"input {seed}"))
            for seed, walk in zip(seeds, batch, strict=True)
        ]
        walks.add_embeddings(db, MODEL_HASH, dict(zip(walk_ids, embeddings, strict=True)))


def forget_person(gallery, cache, name, walk_number=None):
    return GalleryEditor(gallery, cache, EventEditor(EventStore(gallery))).forget_person(name, walk_number)


def read_contents(gallery):
    """Return the perception settings, and one row of user data per walk without timestamps or IDs."""
    with gallery.read_transaction() as db:
        rows = db.execute(
            """SELECT name, consent, expires, number, family, source, content, start, walks.id
            FROM people LEFT JOIN walks ON person = people.id ORDER BY name, number"""
        ).fetchall()
        contents = []
        for *columns, walk_id in rows:
            walk = walks.load_walk(db, walk_id)
            keypoints = None if walk.keypoints is None else walk.keypoints.tobytes()
            contents.append((*columns, walk.silhouettes.tobytes(), keypoints))
        return walks.get_perception_settings(db), contents


def execute_sql(path, statement, *values):
    """Run `statement` directly on the SQLite file at `path`, and return its rows."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def collect_stored_fragments(path, name):
    """Return a byte fragment of each value that the gallery at `path` stores about the person `name`."""
    query = """SELECT name, token, digest, silhouettes, keypoints, vector FROM people
        JOIN walks ON person = people.id JOIN frames ON frames.walk = walks.id
        JOIN embeddings ON embeddings.walk = walks.id WHERE name = ?"""
    rows = execute_sql(path, query, name)
    codes = [index.encode_embeddings(index.deserialize_embedding(row[-1])[None]).tobytes() for row in rows]
    values = [*codes, *(cell for row in rows for cell in row if cell)]
    return {
        value.encode()[:16] if isinstance(value, str) else value[len(value) // 2 :][:24] for value in values
    }
