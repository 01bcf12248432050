"""Limits the number of walks that each person gains from confirmed events."""

import logging
from sqlite3 import Connection

import numpy as np

from gaitcli.gallery import index
from gaitcli.gallery.people import get_event_ref

logger = logging.getLogger(__name__)

# Enough for four passes in each of about eight outfits or views. Each further walk can match an impostor.
MAX_CONFIRMED_WALKS = 32


def evict_redundant_walks(db: Connection, person_id: int, model_hash: str) -> list[int]:
    """Delete the least distinctive confirmed walks of `person_id` until `MAX_CONFIRMED_WALKS` remain.

    Walks that were enrolled from a file are never deleted, and neither are those of the latest confirmation.

    Args:
        db: A write transaction.
        person_id: The person.
        model_hash: The model whose embeddings are compared. Walks without one are ignored.

    Returns:
        The numbers of the deleted walks.
    """
    query = """SELECT id, number, content, vector FROM walks JOIN embeddings ON walk = id
        WHERE person = ? AND model = ? ORDER BY id"""
    rows = db.execute(query, [person_id, model_hash]).fetchall()
    is_confirmed = np.array([bool(get_event_ref(content)) for _, _, content, _ in rows], bool)
    if (excess_count := int(is_confirmed.sum()) - MAX_CONFIRMED_WALKS) <= 0:
        return []
    walk_ids, numbers, contents, blobs = zip(*rows, strict=True)
    is_evictable = is_confirmed & (np.array(contents) != contents[-1])
    embeddings = np.stack([index.deserialize_embedding(blob) for blob in blobs])
    evicted = select_redundant_walks(embeddings, is_evictable, excess_count)
    evicted_ids = [walk_ids[position] for position in evicted]
    db.executemany("DELETE FROM walks WHERE id = ?", [[walk_id] for walk_id in evicted_ids])
    index.refresh_blocks(db, evicted_ids)
    logger.info("evicted %d redundant confirmed walks", len(evicted))
    return [numbers[position] for position in evicted]


def select_redundant_walks(embeddings: np.ndarray, is_evictable: np.ndarray, count: int) -> list[int]:
    """Repeatedly select the evictable walk that is most similar to another remaining walk.

    Args:
        embeddings: [walks, dimensions], of unit length, oldest first. The older of a pair is selected.
        is_evictable: bool [walks].
        count: The number of walks to select, if that many are evictable.

    Returns:
        The indices of the selected walks.
    """
    similarity = embeddings @ embeddings.T
    similarity = np.maximum(similarity, similarity.T)  # Exactly symmetric, so that a pair is a tie.
    np.fill_diagonal(similarity, -1)
    is_remaining, selected = is_evictable.copy(), []
    for _ in range(min(count, int(is_evictable.sum()))):
        position = int(np.argmax(np.where(is_remaining, similarity.max(axis=1), -np.inf)))
        is_remaining[position], similarity[:, position] = False, -1
        selected.append(position)
    return selected
