"""The distribution of the calibration walks: the nuisance subspace and out-of-distribution (OOD) scores."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gaitcli.recognition.score import Probe, compute_fisher_z, normalize_l2

OOD_TERM_COUNT = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class MahalanobisModel:
    """A low-rank Gaussian model of one feature of in-distribution walks.

    Attributes:
        mean: [dimensions].
        directions: [rank, dimensions], principal axes, each scaled by how much it discounts distance.
        baseline_distance: A log distance that few long walks exceed.
        noise: The additional log distance of a one-second walk; inversely proportional to duration.
    """

    mean: np.ndarray
    directions: np.ndarray
    baseline_distance: float = 0.0
    noise: float = 0.0

    def compute_log_distance(self, point: np.ndarray) -> float:
        """Return the log of the squared Mahalanobis distance of `point` [dimensions], up to a constant."""
        offset = point - self.mean
        return float(np.log(max(offset @ offset - np.square(self.directions @ offset).sum(), 1e-9)))

    def compute_excess_distance(self, point: np.ndarray, seconds: float) -> float:
        """Return the log distance of `point` above the baseline for a walk of `seconds`, at least 0."""
        return max(self.compute_log_distance(point) - self.baseline_distance - self.noise / seconds, 0.0)

    @classmethod
    def from_metadata(cls, entry: dict[str, Any]) -> Self:
        """Parse an `entry` that `to_metadata` produced."""
        rows = _decode_rows(entry["rows"], entry["width"])
        return cls(mean=rows[0], directions=rows[1:], baseline_distance=entry["usual"], noise=entry["noise"])

    def to_metadata(self) -> dict[str, Any]:
        """Serialize for a model file's JSON metadata."""
        rows = _encode_rows(np.vstack([self.mean, self.directions]))
        return {"usual": self.baseline_distance, "noise": self.noise, "width": len(self.mean), "rows": rows}


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddingStatistics:
    """Statistics of the calibration walks for one model and segmenter type.

    Attributes:
        nuisance_directions: [rank, dimensions], along which cameras, views and segmenters shift all people
            equally. Each is scaled by the strength of that shift.
        embedding_model: The distribution of embeddings, which reveals anomalous motion.
        descriptor_model: The distribution of gait energy descriptors, which reveals anomalous shapes.
        baseline_similarity: A perturbation similarity that few walks exceed. More indicates lost detail.
    """

    nuisance_directions: np.ndarray
    embedding_model: MahalanobisModel
    descriptor_model: MahalanobisModel
    baseline_similarity: float = np.inf

    def remove_nuisance_components(self, embeddings: np.ndarray) -> np.ndarray:
        """Attenuate the nuisance directions in `embeddings` [..., dimensions] and restore unit length."""
        return normalize_l2(embeddings - (embeddings @ self.nuisance_directions.T) @ self.nuisance_directions)

    def compute_perturbation_similarity(self, perturbed_embeddings: np.ndarray) -> float:
        """Return the similarity, in Fisher z, of the two rows of `perturbed_embeddings` [2, dimensions]."""
        return float(compute_fisher_z(np.dot(*self.remove_nuisance_components(perturbed_embeddings))))

    def compute_ood_terms(self, probe: Probe) -> np.ndarray:
        """Return the excess of `probe` over the embedding, descriptor and perturbation baselines, or 0."""
        embedding_excess = self.embedding_model.compute_excess_distance(probe.embedding, probe.seconds)
        shape_excess = self.descriptor_model.compute_excess_distance(probe.energy_descriptor, probe.seconds)
        similarity_excess = 0.0
        if probe.perturbed_embeddings is not None:
            similarity = self.compute_perturbation_similarity(probe.perturbed_embeddings)
            similarity_excess = max(similarity - self.baseline_similarity, 0)
        return np.array([embedding_excess, shape_excess, similarity_excess])

    @classmethod
    def from_metadata(cls, entry: dict[str, Any]) -> Self:
        """Parse an `entry` that `to_metadata` produced."""
        return cls(
            nuisance_directions=_decode_rows(entry["scenes"], entry["vectors"]["width"]),
            embedding_model=MahalanobisModel.from_metadata(entry["vectors"]),
            descriptor_model=MahalanobisModel.from_metadata(entry["outlines"]),
            baseline_similarity=entry["usual_likeness"],
        )

    def to_metadata(self) -> dict[str, Any]:
        """Serialize for a model file's JSON metadata."""
        return {
            "scenes": _encode_rows(self.nuisance_directions),
            "usual_likeness": self.baseline_similarity,
            "vectors": self.embedding_model.to_metadata(),
            "outlines": self.descriptor_model.to_metadata(),
        }


def _encode_rows(rows: np.ndarray) -> str:
    return base64.b64encode(rows.astype("<f2").tobytes()).decode()


def _decode_rows(text: str, width: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float32).reshape(-1, width)
