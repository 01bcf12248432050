"""Embeds walks window by window, so that a window that recurs reaches the network only once."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import numpy as np

from gaitcli.recognition.embed import WINDOW_BATCH_SIZE
from gaitcli.recognition.score import pool_embeddings
from gaitcli.recognition.windows import compute_window_starts, split_into_windows
from gaitcli.walk import Walk


class WindowCache:
    """Keeps the embeddings of recently used windows in memory, by their content.

    Args:
        embed_walks: `GaitModel.embed_walks`.
        max_count: The number of embeddings to keep. None keeps all of them.

    Attributes:
        embeddings: By the SHA-256 digest of a window, least recently used first.
    """

    def __init__(
        self, embed_walks: Callable[[Sequence[Walk]], np.ndarray], max_count: int | None = None
    ) -> None:
        self._embed_walks, self._max_count = embed_walks, max_count
        self.embeddings: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def embed_windows(self, windows: Iterable[Walk]) -> np.ndarray:
        """Return float32 [windows, dimensions] for at least one window of `WINDOW_FRAMES` frames."""
        rows = []
        for batch in batched(windows, WINDOW_BATCH_SIZE, strict=False):
            keys = [_hash_window(window) for window in batch]
            missing = {key: item for key, item in zip(keys, batch, strict=True) if key not in self.embeddings}
            if missing:
                self.embeddings.update(zip(missing, self._embed_walks(list(missing.values())), strict=True))
            for key in keys:
                self.embeddings.move_to_end(key)
                rows.append(self.embeddings[key])
            while self._max_count is not None and len(self.embeddings) > self._max_count:
                self.embeddings.popitem(last=False)
        return np.stack(rows)

    def embed_walks(self, walks: Sequence[Walk]) -> np.ndarray:
        """Embed `walks` as `GaitModel.embed_walks` does, except that each window has unit length."""
        embeddings = self.embed_windows(window for walk in walks for window in split_into_windows(walk))
        ends = np.cumsum([len(compute_window_starts(len(walk))) for walk in walks])
        groups = np.split(embeddings, ends[:-1])
        return np.stack([pool_embeddings(group, np.ones(len(group))) for group in groups])


def _hash_window(window: Walk) -> bytes:
    keypoints = b"" if window.keypoints is None else window.keypoints.tobytes()
    return hashlib.sha256(window.silhouettes.tobytes() + keypoints).digest()
