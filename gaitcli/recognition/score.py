"""Similarity of a probe to an enrolled person. Scores are the Fisher z of a cosine until reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gaitcli.recognition.camera import CameraAggregate
from gaitcli.walk import MAX_FRONTAL_STRIDE, SILHOUETTE_SIZE, Walk

# Between these cosines, the weight with which two walks are pooled as one view and outfit rises from 0 to 1.
MIN_POOLING_COSINE, FULL_POOLING_COSINE = 0.25, 0.65
# Score penalty (Fisher z) per doubling of the walk count above two; each walk can match an impostor.
WALK_COUNT_PENALTY = 0.03
MAX_POOLED_WALKS = 256  # Only the first and the nearest this many walks are pooled; others count singly.
DESCRIPTOR_SIZE = 256
MAX_DESCRIPTOR_FRAMES = 250


def pool_embeddings(embeddings: np.ndarray, seconds: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the unit-length mean of `embeddings` [walks, dimensions], weighted by `seconds` [walks]."""
    return normalize_l2(np.asarray(seconds, np.float32) @ np.asarray(embeddings, np.float32))


def normalize_l2(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def compute_fisher_z(cosines: float | np.ndarray) -> np.ndarray:
    """Return arctanh of `cosines`, clipped to ±0.9999, to stabilize their variance."""
    return np.arctanh(np.clip(cosines, -0.9999, 0.9999))


def compute_energy_descriptor(walk: Walk) -> np.ndarray:
    """Return the gait energy descriptor of `walk`, float32 [DESCRIPTOR_SIZE]. It uses no network.

    The descriptor is the temporal mean and standard deviation of the silhouettes on a 16x16 grid, added to
    its mirror image so that it does not depend on the walking direction.
    """
    frames = walk.silhouettes[:MAX_DESCRIPTOR_FRAMES] / np.float32(255)
    moments = np.stack([frames.mean(axis=0), frames.std(axis=0)])
    cells = moments.reshape(2, 16, SILHOUETTE_SIZE // 16, 16, -1).mean(axis=(2, 4))
    return (cells + cells[..., ::-1])[..., :8].ravel() / np.sqrt(2, dtype=np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Probe:
    """The features of one track that a gallery search uses.

    Attributes:
        embedding: float32 [dimensions], pooled over the track's walks.
        energy_descriptor: [DESCRIPTOR_SIZE], from `compute_energy_descriptor`.
        seconds: The duration of usable walking.
        is_frontal: Whether most of the walking is seen from the front or the rear.
        segmenter_type: The type of segmenter that produced the silhouettes.
        perturbed_embeddings: [2, dimensions], the embeddings of `create_perturbed_walks`, if computed.
        queried_seconds: For a live track that is queried repeatedly, the time since its first query; else 0.
        camera: The aggregate of the people who passed the probe's camera in a similar view, if there is one.
    """

    embedding: np.ndarray
    energy_descriptor: np.ndarray
    seconds: float
    is_frontal: bool
    segmenter_type: str
    perturbed_embeddings: np.ndarray | None = None
    queried_seconds: float = 0.0
    camera: CameraAggregate | None = None

    @classmethod
    def from_walks(
        cls,
        walks: Sequence[Walk],
        embeddings: np.ndarray,
        segmenter_type: str,
        perturbed_embeddings: np.ndarray | None,
        queried_seconds: float = 0.0,
    ) -> Self:
        """Pool `walks` and their `embeddings` [walks, dimensions] by duration. Other arguments are fields."""
        seconds = np.array([walk.seconds for walk in walks])
        frontal_seconds = seconds @ [walk.stride_width <= MAX_FRONTAL_STRIDE for walk in walks]
        return cls(
            embedding=pool_embeddings(embeddings, seconds),
            energy_descriptor=np.average([compute_energy_descriptor(walk) for walk in walks], 0, seconds),
            seconds=float(seconds.sum()),
            is_frontal=bool(frontal_seconds > seconds.sum() / 2),
            segmenter_type=segmenter_type,
            perturbed_embeddings=perturbed_embeddings,
            queried_seconds=queried_seconds,
        )


def compute_cumulative_scores(probe: np.ndarray, enrolled: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Score a person on their first walk, their first two walks, and so on.

    The score is the best of three kinds of template: each walk, each walk pooled with earlier walks of the
    same view and outfit, and the mean over all outfits. The first two pay `WALK_COUNT_PENALTY`. The mean is
    a single template, so impostors score lower against it and it pays none. A later walk changes no earlier
    template, so enrolling it cannot lower the person's score.

    Args:
        probe: [..., dimensions], one embedding or several.
        enrolled: [walks, dimensions], the person's embeddings in order of enrolment.
        seconds: [walks], the duration of each walk.

    Returns:
        [..., walks], non-decreasing scores in Fisher z.
    """
    cosines = probe @ enrolled.T
    indices = pooled = np.arange(len(enrolled))
    first = slice(MAX_POOLED_WALKS)
    if len(enrolled) > MAX_POOLED_WALKS:
        nearest = np.argsort(np.atleast_2d(cosines).max(axis=0))[-MAX_POOLED_WALKS:]
        pooled = np.union1d(indices[first], nearest)
    similarity = np.interp(enrolled[pooled] @ enrolled.T, (MIN_POOLING_COSINE, FULL_POOLING_COSINE), (0, 1))
    weights = (similarity * seconds * (indices <= pooled[:, None])).astype(np.float32)
    cosines[..., pooled] = np.maximum(cosines[..., pooled], probe @ normalize_l2(weights @ enrolled).T)
    scores = compute_fisher_z(cosines) - WALK_COUNT_PENALTY * np.log2((indices + 1) / 2).clip(0)

    # A walk weighs less in the mean the more of its outfit was enrolled before it.
    mean_weights = seconds[first] / weights[first].sum(axis=1)
    means = normalize_l2(np.cumsum(mean_weights[:, None] * enrolled[first], axis=0))
    scores[..., first] = np.maximum(scores[..., first], compute_fisher_z(probe @ means.T))
    return np.maximum.accumulate(scores, axis=-1)
