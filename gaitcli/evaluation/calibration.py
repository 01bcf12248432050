"""Fits the embedding statistics and the impostor score distribution from which thresholds are computed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gaitcli.cores import limit_blas_threads
from gaitcli.errors import GaitError
from gaitcli.evaluation.calibration_data import CameraGroup
from gaitcli.evaluation.threshold_fitting import ImpostorScores, fit_threshold_model
from gaitcli.recognition.calibration import Calibration, Coefficients, ImpostorTail, SearchConditions
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.embedding_statistics import EmbeddingStatistics, MahalanobisModel
from gaitcli.recognition.score import Probe, compute_cumulative_scores, pool_embeddings
from gaitcli.recognition.windows import WINDOW_FRAMES
from gaitcli.synthetic.silhouettes import generate_synthetic_walks

MIN_PEOPLE, MIN_RECORDINGS_PER_PERSON = 10, 4  # Fewer give too few samples of the impostor tail.
ENROLMENT_SIZE = 2  # Recordings in each simulated enrolment.
FOLD_COUNT = 4  # Cross-validation: statistics are never fitted on the people that they score.
NUISANCE_STRENGTH = 500  # A nuisance direction is scaled by (1 + NUISANCE_STRENGTH * variance) ** -0.5.
MAX_NUISANCE_DIRECTIONS, MAX_PRINCIPAL_DIRECTIONS = 24, 96
INLIER_FRACTION = 0.85  # The quantile of in-distribution walks at which each OOD term starts to rise.
MIN_VIEW_PROBES = 8  # A camera's frontal and other views have separate means if both have this many.
JOINED_RECORDING_COUNT = 4  # Recordings that are joined into each person's long probe.
SYNTHETIC_WALK_COUNT = 192


def create_synthetic_probes(model: GaitModel) -> list[Probe]:
    """Embed synthetic walks with `model`. They add camera heights, turns and clothes that real data lacks."""
    walks = generate_synthetic_walks(range(SYNTHETIC_WALK_COUNT), WINDOW_FRAMES)
    return [
        Probe.from_walks([walk], embedding[None], "", None)
        for walk, embedding in zip(walks, model.embed_walks(walks), strict=True)
    ]


def _fit_statistics(groups: Sequence[Sequence[Probe]], synthetic: Sequence[Probe]) -> EmbeddingStatistics:
    """Fit the nuisance subspace and both Mahalanobis models, with equal weight for each camera's probes."""
    embeddings = [np.stack([probe.embedding for probe in group]) for group in groups]
    camera_means = np.stack([mean for group in groups for mean in _compute_view_means(group)])
    variances, directions = _compute_pca(camera_means / np.sqrt(len(camera_means)), MAX_NUISANCE_DIRECTIONS)
    descriptors = [np.stack([probe.energy_descriptor for probe in group]) for group in groups]
    if synthetic:  # Synthetic descriptors are more realistic than synthetic embeddings, so they weigh more.
        embeddings.append(np.stack([probe.embedding for probe in synthetic]))
        descriptors += [np.stack([probe.energy_descriptor for probe in synthetic])] * (len(groups) // 3 + 1)
    descriptor_mean = np.mean([group.mean(axis=0) for group in descriptors], axis=0)
    return EmbeddingStatistics(
        nuisance_directions=directions * np.sqrt(1 - (1 + NUISANCE_STRENGTH * variances) ** -0.5)[:, None],
        embedding_model=_fit_mahalanobis(embeddings, np.zeros_like(embeddings[0][0]), ridge=1 / 512),
        descriptor_model=_fit_mahalanobis(descriptors, descriptor_mean, ridge=1 / 1024),
    )


def _compute_view_means(probes: Sequence[Probe]) -> list[np.ndarray]:
    """Return the mean embedding of each class of view in one camera's `probes`, or else of them all."""
    embeddings = np.stack([probe.embedding for probe in probes])
    is_frontal = np.array([probe.is_frontal for probe in probes])
    views = [embeddings[is_frontal], embeddings[~is_frontal]]
    return [
        view.mean(axis=0) for view in (views if min(map(len, views)) >= MIN_VIEW_PROBES else [embeddings])
    ]


def _fit_mahalanobis(groups: list[np.ndarray], mean: np.ndarray, ridge: float) -> MahalanobisModel:
    """Fit a low-rank model. `ridge` is the variance of an unobserved direction, relative to the total."""
    rows = np.concatenate([(group - mean) / np.sqrt(len(group) * len(groups)) for group in groups])
    variances, directions = _compute_pca(rows, MAX_PRINCIPAL_DIRECTIONS)
    shrinkage = variances / (variances + ridge * np.square(rows).sum())
    return MahalanobisModel(mean=mean, directions=directions * np.sqrt(shrinkage)[:, None])


def _compute_pca(rows: np.ndarray, max_components: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest squared singular values of `rows` and their directions, without centring."""
    _, singular_values, directions = np.linalg.svd(rows.astype(np.float32), full_matrices=False)
    return singular_values[:max_components] ** 2, directions[:max_components]


def _score_impostors(
    group: CameraGroup, statistics_by_person: dict[str, EmbeddingStatistics]
) -> ImpostorScores:
    """Score each person's whole, short and joined recordings against two enrolments of every other person.

    `statistics_by_person` has the statistics that were fitted without each person.
    """
    people = np.array(group.people)
    indices_by_person = {str(person): np.flatnonzero(people == person) for person in np.unique(people)}
    embeddings = np.stack([probe.embedding for probe in group.full_probes])
    seconds = np.array([probe.seconds for probe in group.full_probes])
    scores = []
    conditions: list[SearchConditions] = []
    for person, indices in indices_by_person.items():
        model = Calibration(tail=ImpostorTail(0, 0), statistics=statistics_by_person[person])
        joined = indices[:JOINED_RECORDING_COUNT]
        long_probe = replace(
            group.full_probes[joined[0]],
            embedding=pool_embeddings(embeddings[joined], seconds[joined]),
            seconds=float(seconds[joined].sum()),
        )
        probes = [long_probe, *(group.full_probes[index] for index in indices)]
        probes += [group.short_probes[index] for index in indices if group.short_probes]
        conditions += map(model.describe_probe, probes)
        queries = model.remove_nuisance_components(np.stack([probe.embedding for probe in probes]))
        enrolled = model.remove_nuisance_components(embeddings)
        others = [other for name, other in indices_by_person.items() if name != person]
        by_enrolment = [
            [
                compute_cumulative_scores(queries, enrolled[other[part]], seconds[other[part]])[:, -1]
                for other in others
            ]
            for part in (slice(ENROLMENT_SIZE), slice(-ENROLMENT_SIZE, None))
        ]
        scores.append(np.moveaxis(np.array(by_enrolment), -1, 0))
    return ImpostorScores(
        dataset="corruptions" if group.is_corrupted else group.dataset,
        is_corrupted=group.is_corrupted,
        scores=np.concatenate(scores),
        conditions=SearchConditions(*map(np.array, zip(*conditions, strict=True))),
    )


@limit_blas_threads()
def fit_calibration(
    groups: Sequence[CameraGroup],
    segmenter_type: str,
    synthetic: Sequence[Probe] = (),
    initial: Coefficients | None = None,
) -> Calibration:
    """Fit a calibration by cross-validation over people.

    Args:
        groups: The recordings, from one or more data sets. Corrupted ones do not enter the statistics.
        segmenter_type: The type to calibrate. The data sets of this type, or all if there are none, set the
            OOD baselines.
        synthetic: The result of `create_synthetic_probes`.
        initial: The coefficients to keep where `groups` cannot determine them; by default, conservative ones.

    Returns:
        The impostor tail, its coefficients and the embedding statistics.

    Raises:
        GaitError: `groups` has too few people or recordings.
    """
    clean_groups = [group for group in groups if not group.is_corrupted]
    subjects = sorted({(group.dataset, person) for group in groups for person in group.people})
    recording_count = sum(len(group.people) for group in clean_groups)
    if len(subjects) < MIN_PEOPLE or recording_count < MIN_PEOPLE * MIN_RECORDINGS_PER_PERSON:
        raise GaitError(
            f"calibration needs {MIN_PEOPLE} people and {MIN_PEOPLE * MIN_RECORDINGS_PER_PERSON} recordings, "
            f"at least two of each person; got {len(subjects)} such people and {recording_count} recordings"
        )
    subject_folds = {subject: index % FOLD_COUNT for index, subject in enumerate(subjects)}
    group_folds = [
        np.array([subject_folds[group.dataset, name] for name in group.people]) for group in clean_groups
    ]
    target_datasets = {
        group.dataset
        for group in clean_groups
        for probe in group.full_probes
        if probe.segmenter_type == segmenter_type
    } or {group.dataset for group in clean_groups}

    fold_statistics, distances = [], []
    for fold in range(FOLD_COUNT):
        training_probes = [
            [group.full_probes[index] for index in np.flatnonzero(folds != fold)]
            for group, folds in zip(clean_groups, group_folds, strict=True)
        ]
        statistics = _fit_statistics([probes for probes in training_probes if probes], synthetic)
        fold_statistics.append(statistics)
        for group, folds in zip(clean_groups, group_folds, strict=True):
            for index in np.flatnonzero(folds == fold) if group.dataset in target_datasets else []:
                probes = group.full_probes[index], group.short_probes[index]
                distances.append([_compute_log_distances(statistics, probe) for probe in probes])

    statistics = _fit_statistics([group.full_probes for group in clean_groups], synthetic)
    similarities = [
        statistics.compute_perturbation_similarity(probe.perturbed_embeddings)
        for group in clean_groups
        for probe in group.full_probes
        if probe.perturbed_embeddings is not None
    ]
    statistics, *fold_statistics = (
        _fit_baselines(fitted, np.array(distances), similarities) for fitted in (statistics, *fold_statistics)
    )
    cameras = [
        _score_impostors(
            group, {name: fold_statistics[subject_folds[group.dataset, name]] for name in group.people}
        )
        for group in groups
        if len(set(group.people)) > 1
    ]
    tail, coefficients = fit_threshold_model(cameras, initial or Coefficients())
    return Calibration(tail=tail, coefficients=coefficients, statistics=statistics)


def _fit_baselines(
    statistics: EmbeddingStatistics, distances: np.ndarray, similarities: list[float]
) -> EmbeddingStatistics:
    """Return `statistics` with the baselines of in-distribution walks.

    `distances` [recordings, 2, 3] has `_compute_log_distances` of each whole recording and its first second.
    """
    (full_embedding, full_descriptor, seconds), (short_embedding, short_descriptor, _) = np.transpose(
        distances, (1, 2, 0)
    )
    baseline_similarity = float(np.quantile(similarities or [np.inf], INLIER_FRACTION, method="higher"))
    return replace(
        statistics,
        baseline_similarity=round(baseline_similarity, 4),
        embedding_model=_fit_baseline(statistics.embedding_model, full_embedding, short_embedding, seconds),
        descriptor_model=_fit_baseline(
            statistics.descriptor_model, full_descriptor, short_descriptor, seconds
        ),
    )


def _compute_log_distances(statistics: EmbeddingStatistics, probe: Probe) -> tuple[float, float, float]:
    """Return the log distances of the embedding and the descriptor of `probe`, and its duration."""
    embedding_distance = statistics.embedding_model.compute_log_distance(probe.embedding)
    descriptor_distance = statistics.descriptor_model.compute_log_distance(probe.energy_descriptor)
    return embedding_distance, descriptor_distance, probe.seconds


def _fit_baseline(
    model: MahalanobisModel, full_distances: np.ndarray, short_distances: np.ndarray, seconds: np.ndarray
) -> MahalanobisModel:
    """Return `model` with the baseline distance and the duration-dependent noise of in-distribution walks."""
    excess = (short_distances - full_distances).sum()
    noise = max(float(excess / max((1 - 1 / seconds.clip(1)).sum(), 1e-6)), 0)
    baseline = float(np.quantile(full_distances - noise / seconds, INLIER_FRACTION))
    return replace(model, baseline_distance=round(baseline, 4), noise=round(noise, 4))


def create_calibration_entry(
    groups: Sequence[CameraGroup],
    segmenter_type: str,
    synthetic: Sequence[Probe],
    initial: Coefficients | None = None,
) -> dict[str, Any]:
    """Call `fit_calibration`, and return the result and its provenance as an entry of the model metadata."""
    calibration = fit_calibration(groups, segmenter_type, synthetic, initial)
    return {
        "dataset": ", ".join(dict.fromkeys(group.dataset for group in groups)),
        "people": len({(group.dataset, person) for group in groups for person in group.people}),
        "recordings": sum(len(group.people) for group in groups if not group.is_corrupted),
        "tail": calibration.tail,
        "coefficients": calibration.coefficients._asdict(),
        "space": calibration.statistics and calibration.statistics.to_metadata(),
    }
