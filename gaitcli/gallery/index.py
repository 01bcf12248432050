"""The binary-code index that shortlists candidates in a large gallery.

An embedding's code is `CODE_BITS` sign bits of a fixed random rotation, so the Hamming distance between two
codes approximates the angle between the embeddings. The index needs no training, so enrolment never rebuilds
it. Codes are stored in blocks inside the gallery file and change in the same transaction as the walks. A
missing or corrupt block is rebuilt from the embeddings.
"""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from sqlite3 import Connection
from typing import Any

import numpy as np

from gaitcli.gallery.database import DataCorruptionError, append_checksum, verify_checksum

CODE_BITS = 2048
BLOCK_SIZE = 1024  # consecutive walk IDs
SHORTLIST_SIZE = 1024  # walks; raising it improves recall of the best match and slows ranking
ENTRY_DTYPE = np.dtype([("walk", "<i8"), ("person", "<i8"), ("code", np.uint8, CODE_BITS // 8)])


def encode_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Return the codes, uint8 [n, CODE_BITS / 8], of `embeddings` [n, dimension].

    The rotation is a random sign flip followed by a Fourier transform.
    """
    dimension = embeddings.shape[1]
    flipped = embeddings * _generate_signs(dimension)
    spectrum = np.fft.rfft(flipped, n=max(dimension, CODE_BITS))[:, 1 : CODE_BITS // 2 + 1]
    return np.packbits(np.hstack([spectrum.real, spectrum.imag]) > 0, axis=1)


@cache
def _generate_signs(dimension: int) -> np.ndarray:
    """Derive the signs from a hash, because NumPy's random streams may change between releases."""
    random_bytes = np.frombuffer(hashlib.shake_128(b"gait index").digest(dimension), np.uint8)
    return np.where(random_bytes & 1, 1, -1).astype(np.float32)


def deserialize_embedding(blob: bytes) -> np.ndarray:
    """Return the float32 embedding stored in `blob`, or raise `DataCorruptionError`."""
    return np.frombuffer(verify_checksum(blob), "<f4")


def update_blocks(db: Connection, model_hash: str, walk_ids: Iterable[int]) -> None:
    """Rewrite the blocks that contain `walk_ids` from the current embeddings of the model `model_hash`."""
    for block in {walk_id // BLOCK_SIZE for walk_id in walk_ids}:
        entries = _build_block(db, model_hash, block, _load_block(db, model_hash, block))
        row = [block, model_hash, append_checksum(entries.tobytes())]
        db.execute("INSERT OR REPLACE INTO index_blocks VALUES (?, ?, ?)", row)


def refresh_blocks(db: Connection, walk_ids: Sequence[int]) -> None:
    """Call `update_blocks` for every indexed model, after `walk_ids` were deleted or reassigned."""
    for (model_hash,) in db.execute("SELECT DISTINCT model FROM index_blocks").fetchall():
        update_blocks(db, model_hash, walk_ids)


def _load_block(db: Connection, model_hash: str, block: int) -> np.ndarray | None:
    """Return the stored entries of `block`, or None if they are missing or corrupt."""
    query = "SELECT entries FROM index_blocks WHERE block = ? AND model = ?"
    (blob,) = db.execute(query, [block, model_hash]).fetchone() or [None]
    with suppress(DataCorruptionError):
        return np.frombuffer(verify_checksum(blob), ENTRY_DTYPE)
    return None


def _build_block(db: Connection, model_hash: str, block: int, stored: np.ndarray | None = None) -> np.ndarray:
    """Return the current entries of `block`, reusing the codes of the entries in `stored`."""
    rows = db.execute(
        """SELECT id, person FROM walks JOIN embeddings ON walk = id AND model = ?
        WHERE id BETWEEN ? AND ? ORDER BY id""",
        [model_hash, block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE - 1],
    ).fetchall()
    entries = np.zeros(len(rows), ENTRY_DTYPE)
    entries["walk"], entries["person"] = np.array(rows, np.int64).reshape(-1, 2).T
    stored = entries[:0] if stored is None else stored
    is_new = ~np.isin(entries["walk"], stored["walk"])
    entries["code"][~is_new] = stored["code"][np.isin(stored["walk"], entries["walk"])]
    if new_ids := entries["walk"][is_new].tolist():
        query = "SELECT vector FROM embeddings WHERE walk = ? AND model = ?"
        blobs = (db.execute(query, [walk_id, model_hash]).fetchone()[0] for walk_id in new_ids)
        entries["code"][is_new] = encode_embeddings(np.stack([deserialize_embedding(blob) for blob in blobs]))
    return entries


class GalleryIndex:
    """The codes of one model, held in memory.

    Args:
        db: An open gallery transaction.
        model_hash: Identifies the gait model.
        excluded_ids: The people to leave out.
        device: The search runs on this device if it is a CUDA device and FAISS supports GPUs.

    Attributes:
        rebuilt_walk_ids: One walk ID from each block that was rebuilt. `update_blocks` persists them.
    """

    def __init__(
        self, db: Connection, model_hash: str, excluded_ids: Sequence[int], device: str = "cpu"
    ) -> None:
        self.rebuilt_walk_ids: list[int] = []
        self._device = device
        self._faiss_index: Any = None
        max_walk_id = db.execute("SELECT coalesce(max(id), 0) FROM walks").fetchone()[0]
        blocks = []
        for block in range(max_walk_id // BLOCK_SIZE + 1):
            entries = _load_block(db, model_hash, block)
            if entries is None:
                entries = _build_block(db, model_hash, block)
                self.rebuilt_walk_ids += entries["walk"][:1].tolist()
            blocks.append(entries[~np.isin(entries["person"], excluded_ids)] if excluded_ids else entries)
        self._codes = np.concatenate([entries["code"] for entries in blocks])
        self._person_ids = np.concatenate([entries["person"] for entries in blocks])

    def shortlist_people(self, embedding: np.ndarray, min_count: int) -> list[int]:
        """Return the IDs of the people whose walks are nearest to `embedding` [dimension], nearest first.

        The list has at least `min_count` people if the index does. With at most `SHORTLIST_SIZE` walks, it
        has everyone in walk order, and FAISS is not imported.
        """
        rows = np.arange(len(self._person_ids))
        if len(rows) > SHORTLIST_SIZE:
            code = encode_embeddings(embedding[None])
            self._faiss_index = self._faiss_index or self._create_flat_index(self._codes)
            rows = self._faiss_index.search(code, SHORTLIST_SIZE)[1][0]
            # A few people with many walks can fill the shortlist, so search again without them.
            while len(listed_ids := np.unique(self._person_ids[rows])) < min_count:
                other_rows = np.flatnonzero(~np.isin(self._person_ids, listed_ids))
                if not len(other_rows):
                    break
                other_index = self._create_flat_index(self._codes[other_rows])
                nearest = other_index.search(code, min(SHORTLIST_SIZE, len(other_rows)))[1][0]
                rows = np.concatenate([rows, other_rows[nearest]])
        return list(dict.fromkeys(self._person_ids[rows].tolist()))

    def _create_flat_index(self, codes: np.ndarray) -> Any:
        if sys.platform == "darwin":
            return _NumpyIndex(codes)
        import faiss

        device_type, _, device_index = self._device.partition(":")
        if device_type == "cuda" and hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus():
            config = faiss.GpuIndexBinaryFlatConfig()
            config.device = int(device_index or 0)
            flat_index: Any = faiss.GpuIndexBinaryFlat(_get_gpu_resources(), CODE_BITS, config)
        else:
            flat_index = faiss.IndexBinaryFlat(CODE_BITS)
        flat_index.add(codes)
        return flat_index


class _NumpyIndex:
    """Replaces `faiss.IndexBinaryFlat` on macOS, where the OpenMP runtimes of FAISS and torch conflict."""

    def __init__(self, codes: np.ndarray) -> None:
        self._blocks = np.array_split(codes.view(np.uint64), len(codes) // BLOCK_SIZE + 1)

    def search(self, code: np.ndarray, count: int) -> tuple[None, np.ndarray]:
        distances = [np.bitwise_count(block ^ code.view(np.uint64)).sum(axis=1) for block in self._blocks]
        return None, np.concatenate(distances).argsort(kind="stable")[None, :count]


@cache
def _get_gpu_resources() -> Any:
    """Return the FAISS GPU resources that all indexes share. They must outlive every index."""
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(2**26)  # the default reserves more than 1 GB
    return resources
