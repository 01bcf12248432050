"""The walks and embeddings that the store keeps for an event, so that it can be confirmed."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gaitcli.database import DataCorruptionError
from gaitcli.perception.results import Track
from gaitcli.recognition.score import pool_embeddings
from gaitcli.walk import PackedWalk

_TRACK_FIELDS = ("number", "start", "end", "walk_starts", "path")
_LABEL_FIELDS = ("segmenter_type", "network_labels", "model_hash", "false_name_rate")


@dataclass(frozen=True, kw_only=True, eq=False)
class RetainedTrack:
    """A track with at least one walk, and what is needed to score and enrol it without a network.

    Attributes:
        track: The walks and the trajectory.
        segmenter_type: The type of segmenter that produced the silhouettes.
        network_labels: The segmenter and pose model, by stage, as a gallery records them.
        model_hash: Identifies the gait model that produced the embeddings.
        embeddings: float32 [walks, dimensions].
        perturbed_embeddings: `Probe.perturbed_embeddings`, if they were computed.
        false_name_rate: The target FPIR of the track's source, which also applies when it is scored again.
    """

    track: Track
    segmenter_type: str
    network_labels: dict[str, str]
    model_hash: str
    embeddings: np.ndarray
    perturbed_embeddings: np.ndarray | None = None
    false_name_rate: float | None = None

    @property
    def pooled_embedding(self) -> np.ndarray:
        """The mean of `embeddings` by duration, as little-endian float32 [dimensions]."""
        return pool_embeddings(self.embeddings, [walk.seconds for walk in self.track.walks]).astype("<f4")

    def serialize(self) -> bytes:
        """Return the content of an `.npz` file. Its zip container has a checksum for each array."""
        walks = [PackedWalk.from_walk(walk) for walk in self.track.walks]
        metadata = {
            "track": {name: getattr(self.track, name) for name in _TRACK_FIELDS},
            "labels": {name: getattr(self, name) for name in _LABEL_FIELDS},
            "frame_counts": [len(walk) for walk in walks],
        }
        arrays: dict[str, Any] = {
            "metadata": np.frombuffer(json.dumps(metadata, default=float).encode(), np.uint8),
            "embeddings": self.embeddings,
            "perturbed_embeddings": self.perturbed_embeddings,
        }
        for index, walk in enumerate(walks):
            arrays[f"silhouettes{index}"] = np.frombuffer(walk.packed, np.uint8)
            arrays[f"keypoints{index}"] = walk.keypoints
        np.savez(
            buffer := io.BytesIO(), **{name: array for name, array in arrays.items() if array is not None}
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Restore the result of `serialize`, or raise `DataCorruptionError`."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                metadata = json.loads(arrays["metadata"].tobytes())
                walks = [
                    PackedWalk(
                        arrays[f"silhouettes{index}"].tobytes(), count, arrays.get(f"keypoints{index}")
                    )
                    for index, count in enumerate(metadata["frame_counts"])
                ]
                return cls(
                    track=Track(walks=list(walks), **metadata["track"]),
                    embeddings=arrays["embeddings"],
                    perturbed_embeddings=arrays.get("perturbed_embeddings"),
                    **metadata["labels"],
                )
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DataCorruptionError("an event's walks are unreadable") from error
