"""Fits the impostor tail and its coefficients jointly, by quantile regression on simulated searches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from gaitcli.recognition.calibration import Calibration, Coefficients, ImpostorTail, SearchConditions
from gaitcli.recognition.score import compute_fisher_z

GALLERY_SIZES = (1, 2, 4, 8, 16, 32)
SEARCH_COUNT = 600  # For each camera and gallery size.
# The loss uses the top tenth of the searches and every twelfth of the rest, which barely affect a quantile.
SAMPLED_RANKS = np.r_[0:60, 65:SEARCH_COUNT:12]
SAMPLE_WEIGHTS = np.where(SAMPLED_RANKS < 60, 1, 12) / SEARCH_COUNT
TARGET_RATE = 0.01
ANCHOR_RATE = 0.05  # Fitted too, because a small sample's top 1% is one pair of people.
SAFETY_FACTOR = 0.5  # The fit aims at this fraction of each rate, because an unseen data set is often harder.
# A camera and gallery size whose rate exceeds this gets more weight, so that easy ones cannot make up for it.
MAX_CELL_RATE = 0.02
REWEIGHTING_ROUNDS, REWEIGHTING_EXPONENT = 6, 1.5
# A sample of tens of people determines the scale poorly, so it is confined to the range measured so far.
TAIL_SCALE_BOUNDS = (0.066, 0.083)
MIN_HALF_EVIDENCE = 1.5  # Enrolled people do not always share a camera, although the simulated ones do.
# The largest mean impostor cosine that has been measured on an unseen camera whose walks were not OOD.
WORST_CAMERA_OFFSET = 0.45
# The weights of the simulated searches, relative to the measured ones from which they derive.
WORST_CAMERA_WEIGHT, SINGLE_ANOMALY_WEIGHT = 0.5, 0.15
SMOOTHING_WIDTH = 0.01  # Of the pinball loss, in Fisher z.


@dataclass(frozen=True, kw_only=True, eq=False)
class ImpostorScores:
    """The scores of one camera's probes against every other person on that camera.

    Attributes:
        dataset: Each data set has the same total weight in the fit. Corrupted recordings count as one set.
        is_corrupted: Whether the enrolments and the probes share a corruption.
        scores: [probes, enrolments, people - 1], in Fisher z. Each person is enrolled in several ways.
        conditions: The fields that describe a probe, each with one row for each probe.
    """

    dataset: str
    is_corrupted: bool
    scores: np.ndarray
    conditions: SearchConditions


class _Searches(NamedTuple):
    """Impostor searches: each one's top score and conditions, their total weight, and their rate limit."""

    top_scores: np.ndarray
    conditions: SearchConditions
    weight: float
    max_rate: float = MAX_CELL_RATE


def fit_threshold_model(
    cameras: Sequence[ImpostorScores], initial: Coefficients
) -> tuple[ImpostorTail, Coefficients]:
    """Fit the parameters of `Calibration.compute_threshold` to the impostors of `cameras`.

    Args:
        cameras: The impostor scores.
        initial: The values of the coefficients that `cameras` cannot determine. One data set determines only
            the tail, and the out-of-distribution (OOD) coefficients need corrupted recordings.

    Returns:
        The tail and the coefficients, rounded to four decimals.
    """
    cells = list(_simulate_searches(cameras, np.random.default_rng(0)))
    top_scores = np.stack([cell.top_scores for cell in cells])  # [cells, searches]
    sample = np.arange(len(cells))[:, None], np.argsort(-top_scores)[:, SAMPLED_RANKS]
    columns = zip(*(cell.conditions for cell in cells), strict=True)
    conditions = SearchConditions(*(np.stack(column)[sample] for column in columns))
    weights, max_rates = np.array([(cell.weight, cell.max_rate) for cell in cells]).T
    error_costs = np.ones((len(cells), 1))

    def compute_excess(parameters: np.ndarray, rate: float) -> np.ndarray:
        model = Calibration(tail=ImpostorTail(*parameters[:2]), coefficients=Coefficients(*parameters[2:]))
        return top_scores[sample] - model.compute_threshold(rate, conditions)

    def compute_loss(parameters: np.ndarray) -> float:
        loss = 0.0
        for rate in (ANCHOR_RATE, TARGET_RATE):
            excess = compute_excess(parameters, rate)
            positive_part = SMOOTHING_WIDTH * np.logaddexp(0, excess / SMOOTHING_WIDTH)
            cost = (error_costs if rate == TARGET_RATE else 1) / (SAFETY_FACTOR * rate)
            loss += np.average((cost * positive_part - excess) @ SAMPLE_WEIGHTS, weights=weights)
        return loss

    parameters, bounds = np.array([0.5, TAIL_SCALE_BOUNDS[0], *initial]), _list_bounds(cameras, initial)
    for _ in range(REWEIGHTING_ROUNDS):
        parameters = minimize(compute_loss, parameters, method="SLSQP", bounds=bounds, tol=1e-5).x
        overshoot = (compute_excess(parameters, TARGET_RATE) > 0) @ SAMPLE_WEIGHTS / max_rates
        if overshoot.max() <= 1:
            break
        error_costs *= overshoot.clip(1)[:, None] ** REWEIGHTING_EXPONENT
    start, scale, *coefficients = parameters.round(4).tolist()
    return ImpostorTail(start, scale), Coefficients(*coefficients)


def _list_bounds(cameras: Sequence[ImpostorScores], initial: Coefficients) -> list[tuple[float, float]]:
    """Return the range of each parameter: the tail's start and scale, and then the coefficients."""
    bounds = {name: (value, value) for name, value in initial._asdict().items()}
    if len({camera.dataset for camera in cameras}) > 1:
        bounds |= dict.fromkeys(("camera_offset", "allowance", "frontal", "duration"), (0, np.inf))
        bounds["half_evidence"] = (MIN_HALF_EVIDENCE, np.inf)
    if any(camera.is_corrupted for camera in cameras):
        bounds |= dict.fromkeys(("descriptor_ood", "perturbation_ood", "ood_allowance"), (0, np.inf))
        # A new data set raises this term far more than a corruption does, so it would penalize new cameras.
        bounds["embedding_ood"] = (0, 0)
    return [(0, np.inf), TAIL_SCALE_BOUNDS, *bounds.values()]


def _simulate_searches(cameras: Sequence[ImpostorScores], rng: np.random.Generator) -> Iterator[_Searches]:
    """Yield searches of random galleries on each camera, and in two situations that the data lacks."""
    camera_counts = Counter(camera.dataset for camera in cameras)
    for camera in cameras:
        sizes = [size for size in GALLERY_SIZES if size <= camera.scores.shape[-1]]
        weight = 1 / (camera_counts[camera.dataset] * len(sizes))
        for size in sizes:
            yield (searches := _search_galleries(camera, size, weight, rng))
            if not camera.is_corrupted:
                yield _move_to_worst_camera(searches, float(np.tanh(camera.scores.mean())))
            elif size == 1:  # The anomaly is shared with one person of many, so the cohort shows no offset.
                conditions = searches.conditions._replace(reference_count=np.full(SEARCH_COUNT, 32))
                yield _Searches(searches.top_scores, conditions, SINGLE_ANOMALY_WEIGHT * weight, max_rate=1)


def _search_galleries(
    camera: ImpostorScores, size: int, weight: float, rng: np.random.Generator
) -> _Searches:
    """Search `SEARCH_COUNT` random galleries of `size` people, each with a random probe of `camera`."""
    probe_count, enrolment_count, _ = camera.scores.shape
    probes = rng.integers(probe_count, size=SEARCH_COUNT)
    scores = camera.scores[probes, rng.integers(enrolment_count, size=SEARCH_COUNT)]
    scores = rng.permuted(scores, axis=1)[:, :size]
    top_scores = scores.max(axis=1)
    conditions = SearchConditions(*(np.asarray(column)[probes] for column in camera.conditions))._replace(
        gallery_size=np.full(SEARCH_COUNT, size),
        reference_count=np.full(SEARCH_COUNT, size - 1),
        camera_offset=(scores.sum(axis=1) - top_scores) / max(size - 1, 1),
    )
    return _Searches(top_scores, conditions, weight)


def _move_to_worst_camera(searches: _Searches, mean_cosine: float) -> _Searches:
    """Add a direction to all embeddings that raises `mean_cosine` to `WORST_CAMERA_OFFSET`, undetected.

    The fitted cameras are in the nuisance subspace and have little offset. Without these searches, the fit
    would find no use for an allowance, and a gallery of one would accept impostors on a new camera.
    """
    shared_fraction = max((WORST_CAMERA_OFFSET - mean_cosine) / (1 - mean_cosine), 0)

    def add_offset(scores: np.ndarray | float) -> np.ndarray:
        return compute_fisher_z(shared_fraction + (1 - shared_fraction) * np.tanh(scores))

    conditions = searches.conditions
    conditions = conditions._replace(
        camera_offset=add_offset(conditions.camera_offset) * (conditions.reference_count > 0),
        ood_terms=np.zeros_like(conditions.ood_terms),
    )
    return _Searches(add_offset(searches.top_scores), conditions, WORST_CAMERA_WEIGHT * searches.weight)
