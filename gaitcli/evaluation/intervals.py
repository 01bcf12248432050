"""Confidence intervals of accuracy metrics. People are the sampling unit, as their probes are correlated."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

TAIL_PROBABILITY = 0.025  # Of each side of a 95% interval.


@dataclass(frozen=True)
class PersonScores:
    """A metric as a weighted mean over people.

    Attributes:
        means: [people], the mean score of each person's probes, from 0 to 1.
        weights: [people], each person's positive weight in the metric.
    """

    means: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_probes(
        cls, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
    ) -> PersonScores:
        """Aggregate the probes' `scores` by their person `labels`. `weights` are equal by default."""
        weights = np.ones(len(labels)) if weights is None else weights
        _, indices = np.unique(labels, return_inverse=True)
        person_weights = np.bincount(indices, weights)
        return cls(np.bincount(indices, weights * scores) / person_weights, person_weights)


def compute_interval(scores: PersonScores) -> list[float]:
    """Return the lower and upper 95% confidence bounds of the metric, as percentages.

    Each bound is a quantile of the Bayesian bootstrap over people, with one additional person who has the
    extreme score. The interval therefore has a positive width when all scores are equal. It is the
    Clopper-Pearson interval if the scores are binary and the weights are equal.
    """
    lower = _compute_lower_bound(scores.means, scores.weights)
    return [100 * lower, 100 * (1 - _compute_lower_bound(1 - scores.means, scores.weights))]


def compute_difference_interval(scores: PersonScores, reference: PersonScores) -> list[float]:
    """Return the paired 95% interval of `scores` minus `reference`, in percentage points.

    Both must come from the same probes.
    """
    rescaled = PersonScores((1 + scores.means - reference.means) / 2, scores.weights)
    return [2 * bound - 100 for bound in compute_interval(rescaled)]


def _compute_lower_bound(means: np.ndarray, weights: np.ndarray) -> float:
    """Approximate the bootstrap distribution by the beta distribution with the same mean and variance."""
    means, weights = np.append(means, 0), np.append(weights, weights.mean())
    weights = weights / weights.sum()
    if (mean := weights @ means) < 1e-12:
        return 0.0
    variance = np.square(weights * (means - mean)).sum() * len(means) / (len(means) + 1)
    concentration = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * concentration, (1 - mean) * concentration, TAIL_PROBABILITY))
