"""The impostor score model of one gait model and segmenter type, and the thresholds derived from it.

An impostor is a person who is not the enrolled one. All scores, offsets and thresholds are in Fisher z.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from gaitcli.recognition.embedding_statistics import OOD_TERM_COUNT, EmbeddingStatistics
from gaitcli.recognition.score import Probe

TAIL_FRACTION = 0.01
# False match rate when testing whether two tracks show one person. A lower rate splits more genuine tracks.
TRACK_FALSE_MATCH_RATE = 0.04
TYPICAL_CAMERA_OFFSET = 0.19
# The overlapping queries of a live track count as this many independent ones, and as that many times more
# for each doubling of `Probe.queried_seconds` above 10.
LIVE_QUERY_MULTIPLICITY = 1.5
NO_OOD = np.zeros(OOD_TERM_COUNT)

Values = float | np.ndarray


class ImpostorTail(NamedTuple):
    """An exponential tail: `TAIL_FRACTION` of impostor scores exceed `start`, by `scale` on average."""

    start: float
    scale: float

    def compute_upper_quantile(self, fraction: float) -> float:
        """Return the score that `fraction` of impostor scores exceed."""
        return self.start + self.scale * math.log(TAIL_FRACTION / max(fraction, 1e-300))


class Coefficients(NamedTuple):
    """How the conditions of a search shift the impostor tail.

    The defaults are conservative. They apply where the calibration data cannot determine a coefficient.

    Attributes:
        camera_offset: The shift per unit of measured camera offset.
        allowance: The shift for a camera whose offset has not been measured.
        half_evidence: The number of reference people at which the measurement replaces half the allowance.
        frontal: The shift for a front or rear view.
        duration: The shift per doubling of the probe's duration, from 2.5 to 10 seconds.
        embedding_ood: The shift per unit of the embedding's out-of-distribution (OOD) term.
        descriptor_ood: The same for the gait energy descriptor.
        perturbation_ood: The same for the similarity of the perturbed walks.
        ood_allowance: The fraction of the OOD score that is added to the allowance.
    """

    camera_offset: float = 1.0
    allowance: float = 0.47
    half_evidence: float = 2.5
    frontal: float = 0.15
    duration: float = 0.04
    embedding_ood: float = 1.4
    descriptor_ood: float = 0.5
    perturbation_ood: float = 3.0
    ood_allowance: float = 0.1

    def compute_ood_score(self, ood_terms: np.ndarray) -> np.ndarray:
        """Return how much higher impostors may score if they share the anomaly in `ood_terms` [..., 3]."""
        return ood_terms @ (self.embedding_ood, self.descriptor_ood, self.perturbation_ood)


class SearchConditions(NamedTuple):
    """What a threshold depends on. Each field is one value, or an array with a value for each search.

    Attributes:
        gallery_size: The number of people who can match.
        reference_count: The effective number of other people on whom the camera offset was measured.
        camera_offset: The mean impostor score that those people indicate.
        is_frontal: As in `Probe`.
        seconds: As in `Probe`.
        queried_seconds: As in `Probe`.
        ood_terms: [..., 3], from `EmbeddingStatistics.compute_ood_terms`.
    """

    gallery_size: Values = 1
    reference_count: Values = 0.0
    camera_offset: Values = 0.0
    is_frontal: Values = False
    seconds: Values = 2.5
    queried_seconds: Values = 0.0
    ood_terms: np.ndarray = NO_OOD


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """The threshold model for one gait model and segmenter type.

    Attributes:
        tail: The scores of impostors on an enrolment camera that has no offset.
        coefficients: How other conditions shift `tail`.
        statistics: The distribution of the calibration walks. None in the oldest model files.
    """

    tail: ImpostorTail
    coefficients: Coefficients = field(default_factory=Coefficients)
    statistics: EmbeddingStatistics | None = None

    @classmethod
    def from_metadata(cls, entry: dict[str, Any]) -> Self:
        """Parse `entry`, the value for one segmenter type under `calibration` in a model's metadata."""
        if "tail" in entry:
            return cls(
                tail=ImpostorTail(*entry["tail"]),
                coefficients=Coefficients(**entry.get("coefficients", {})),
                statistics=EmbeddingStatistics.from_metadata(entry["space"]),
            )
        start, scale = entry["above_others"]  # In the oldest model files, the tail starts at the top 5%.
        return cls(tail=ImpostorTail(start + scale * math.log(0.05 / TAIL_FRACTION), scale))

    def remove_nuisance_components(self, embeddings: np.ndarray) -> np.ndarray:
        """Attenuate the nuisance subspace in `embeddings` [..., dimensions], if there are statistics."""
        return self.statistics.remove_nuisance_components(embeddings) if self.statistics else embeddings

    def describe_probe(self, probe: Probe) -> SearchConditions:
        """Return the conditions of a search with `probe`, for a gallery of one and an unmeasured camera."""
        return SearchConditions(
            is_frontal=probe.is_frontal,
            seconds=probe.seconds,
            queried_seconds=probe.queried_seconds,
            ood_terms=self.statistics.compute_ood_terms(probe) if self.statistics else NO_OOD,
        )

    def compute_threshold(self, false_name_rate: float, conditions: SearchConditions) -> np.ndarray:
        """Return the score that `false_name_rate` of impostors reach against anybody in the gallery.

        A camera raises everybody's scores by an offset. The measured offset replaces the allowance for an
        unknown one as the number of reference people grows. The part of the OOD score that the measured
        offset does not explain is a lower bound, because the probe may share its anomaly with one enrolled
        person only.

        Returns:
            One threshold for each search in `conditions`.
        """
        coefficients, scale = self.coefficients, self.tail.scale
        squared_count = np.square(conditions.reference_count)
        evidence = squared_count / (squared_count + coefficients.half_evidence**2)
        measured = coefficients.camera_offset * np.maximum(conditions.camera_offset, 0)
        ood_score = coefficients.compute_ood_score(conditions.ood_terms)
        allowance = coefficients.allowance + coefficients.ood_allowance * ood_score
        camera_shift = evidence * measured + (1 - evidence) * np.maximum(allowance, measured)
        gallery_shift = camera_shift + scale * np.log(conditions.gallery_size)
        anomaly_shift = ood_score - evidence * measured

        duration_doublings = np.log2(np.clip(conditions.seconds / 2.5, 1, 4))
        query_doublings = np.log2(np.maximum(conditions.queried_seconds / 10, 1))
        query_shift = scale * math.log(LIVE_QUERY_MULTIPLICITY) * (1 + query_doublings)
        return (
            self.tail.compute_upper_quantile(-math.log1p(-false_name_rate))
            + np.maximum(gallery_shift, anomaly_shift)
            + coefficients.frontal * conditions.is_frontal
            + coefficients.duration * duration_doublings
            + query_shift * (conditions.queried_seconds > 0)
        )

    def compute_minimum_threshold(self, false_name_rate: float, probe: Probe) -> float:
        """Return a lower bound on the threshold for `probe` in any gallery and on any camera.

        A measured offset raises the threshold by as much as it lowers the unexplained OOD score, so at least
        half of that score always applies.
        """
        conditions = self.describe_probe(probe)
        best_case = conditions._replace(reference_count=1e9, ood_terms=conditions.ood_terms / 2)
        return float(self.compute_threshold(false_name_rate, best_case))

    def indicates_different_people(self, score: float, probe: Probe) -> bool:
        """Return whether `score`, of `probe` against walks of the same view and scene, is an impostor's."""
        ood_score = float(self.coefficients.compute_ood_score(self.describe_probe(probe).ood_terms))
        offset = max(TYPICAL_CAMERA_OFFSET, ood_score / 2)
        return score < self.tail.compute_upper_quantile(TRACK_FALSE_MATCH_RATE) + offset
