"""The closed-set protocol of each data set: its gallery, its probes and its metrics.

Each `run_*_protocol` function maps an `EmbeddedTestSet` to a `ProtocolResult`, and raises `GaitError` if the
test set lacks the gallery or the probes that the protocol needs.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from gaitcli.datasets.store import StoredSequence
from gaitcli.errors import GaitError
from gaitcli.evaluation.intervals import PersonScores
from gaitcli.evaluation.retrieval import RetrievalGallery, RetrievalResults, concatenate_results

CASIA_GALLERY_CONDITIONS = ("nm-01", "nm-02", "nm-03", "nm-04")
CASIA_PROBE_CONDITIONS = {"nm": ("nm-05", "nm-06"), "bg": ("bg-01", "bg-02"), "cl": ("cl-01", "cl-02")}
GREW_SUBMISSION_RANKS = 20
PROBE_BLOCK_SIZE = 4096  # Probe embeddings that are loaded from disk at once.

# Maps each probe view to its results against the gallery of every other view.
CrossViewResults = dict[str, list[RetrievalResults]]


@dataclass
class ProtocolResult:
    """The outcome of a protocol.

    Attributes:
        metrics: Percentages, by metric name.
        person_scores: Each metric's scores by person, from which its interval is computed.
        by_view: Percentages, by metric name and then by probe view.
        by_condition: The metrics of each probe condition of a protocol file.
        view_matrices: A protocol file's rank-1, by metric name, probe view and gallery view.
        retrievals: The per-probe results behind each rank-1 metric.
        submission: The rows of GREW's submission file, including the header.
        notes: Caveats about the metrics.
        person_count: The number of labelled test people.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    person_scores: dict[str, PersonScores] = field(default_factory=dict)
    by_view: dict[str, dict[str, float]] = field(default_factory=dict)
    by_condition: dict[str, dict[str, float]] = field(default_factory=dict)
    view_matrices: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    retrievals: dict[str, RetrievalResults] = field(default_factory=dict)
    submission: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    person_count: int = 0


class EmbeddedTestSet:
    """Test sequences with their embeddings.

    Args:
        sequences: The test sequences.
        embeddings: [sequences, parts, width], possibly memory-mapped.
        distance: One of `retrieval.DISTANCES`.
        device: The torch device that computes the distances.

    Attributes:
        search_log: The gallery name, probe indices and results of each search so far.
    """

    def __init__(
        self, sequences: list[StoredSequence], embeddings: np.ndarray, distance: str, device: str
    ) -> None:
        self.sequences, self.embeddings, self.distance, self.device = sequences, embeddings, distance, device
        self.names, self.labels = np.unique([sequence.person for sequence in sequences], return_inverse=True)
        self.conditions = np.array([sequence.condition for sequence in sequences])
        self.views = np.array([sequence.view for sequence in sequences])
        self.search_log: list[tuple[str, np.ndarray, RetrievalResults]] = []

    def select_conditions(self, conditions: Collection[str]) -> np.ndarray:
        """Return a mask of the sequences that have one of `conditions`."""
        return np.isin(self.conditions, list(conditions))

    def create_gallery(self, mask: np.ndarray | slice = slice(None)) -> RetrievalGallery:
        """Return a gallery of the sequences that `mask` selects, by default all."""
        return RetrievalGallery(self.embeddings[mask], self.labels[mask], self.distance, self.device)

    def search_gallery(
        self, gallery: RetrievalGallery, probe_mask: np.ndarray, gallery_name: str = "all"
    ) -> RetrievalResults:
        """Search `gallery` with the sequences in `probe_mask`, and log the results under `gallery_name`."""
        indices = np.flatnonzero(probe_mask)
        blocks = np.array_split(indices, len(indices) // PROBE_BLOCK_SIZE + 1)
        results = concatenate_results(
            [gallery.search_probes(self.embeddings[block], self.labels[block]) for block in blocks]
        )
        self.search_log.append((gallery_name, indices, results))
        return results


def _compute_percentage(values: np.ndarray) -> float:
    return float(100 * values.mean(dtype=np.float64))


def _search_cross_view(
    test_set: EmbeddedTestSet,
    gallery_conditions: Collection[str],
    probe_conditions: Mapping[str, Collection[str]],
) -> dict[str, CrossViewResults]:
    """Search each view's gallery with the probes of every other view, for each key of `probe_conditions`."""
    gallery_mask = test_set.select_conditions(gallery_conditions)
    masks = {metric: test_set.select_conditions(names) for metric, names in probe_conditions.items()}
    results: dict[str, CrossViewResults] = {metric: {} for metric in masks}
    views = np.unique(test_set.views).tolist()
    for gallery_view in np.unique(test_set.views[gallery_mask]):
        gallery = test_set.create_gallery(gallery_mask & (test_set.views == gallery_view))
        for metric, condition_mask in masks.items():
            for view in views:
                if view != gallery_view and (probe_mask := condition_mask & (test_set.views == view)).any():
                    pair_results = test_set.search_gallery(gallery, probe_mask, str(gallery_view))
                    results[metric].setdefault(view, []).append(pair_results)
    return {metric: dict(sorted(rows.items())) for metric, rows in results.items() if rows}


def add_cross_view_rank1(result: ProtocolResult, metric: str, rows: CrossViewResults) -> None:
    """Average rank-1 over gallery views and then over probe views, with equal weights."""
    cells = {
        view: [_compute_percentage(pair.rank == 1) for pair in row if len(pair.rank)]
        for view, row in rows.items()
    }
    if view_means := {view: float(np.mean(row)) for view, row in cells.items() if row}:
        result.by_view[metric] = view_means
        result.metrics[metric] = float(np.mean(list(view_means.values())))
        pairs = [(view, pair) for view, row in rows.items() for pair in row if len(pair.rank)]
        weights = [np.full(len(pair.rank), 1 / len(pair.rank) / len(cells[view])) for view, pair in pairs]
        pooled = _pool_views(rows)
        result.person_scores[metric] = PersonScores.from_probes(
            pooled.label, pooled.rank == 1, np.concatenate(weights)
        )


def _pool_views(rows: CrossViewResults) -> RetrievalResults:
    return concatenate_results([pair for row in rows.values() for pair in row])


def compute_retrieval_metrics(results: RetrievalResults, ranks: Collection[int]) -> ProtocolResult:
    """Compute rank-k for each of `ranks`, mAP and mINP, over the probes that have a mate."""
    mated = results[results.has_mate]
    if not len(mated.rank):
        raise GaitError("nothing to evaluate: no probe's person has another recording in the gallery")
    scores = {f"rank{rank}": mated.rank <= rank for rank in ranks}
    scores |= {"map": mated.average_precision, "minp": mated.inverse_negative_penalty}
    metrics = {metric: _compute_percentage(values) for metric, values in scores.items()}
    by_person = {metric: PersonScores.from_probes(mated.label, values) for metric, values in scores.items()}
    skipped = len(results.rank) - len(mated.rank)
    notes = [f"probes skipped because their person is not in the gallery: {skipped:,}"] if skipped else []
    return ProtocolResult(metrics, by_person, retrievals={"rank1": mated}, notes=notes)


def run_casia_b_protocol(test_set: EmbeddedTestSet) -> ProtocolResult:
    """Compute cross-view rank-1 for normal walks, walks with a bag and walks in a coat."""
    result = ProtocolResult()
    cross_view = _search_cross_view(test_set, CASIA_GALLERY_CONDITIONS, CASIA_PROBE_CONDITIONS)
    for metric, rows in cross_view.items():
        add_cross_view_rank1(result, metric, rows)
        result.retrievals[metric] = _pool_views(rows)
    if not result.metrics:
        raise GaitError(
            "nothing to evaluate: CASIA-B needs a gallery (nm-01 to 04) and probes in another view"
        )
    return result


def run_oumvlp_protocol(test_set: EmbeddedTestSet) -> ProtocolResult:
    """Compute cross-view rank-1. `rank1` counts a probe without a mate as wrong; `rank1_valid` skips it."""
    rows = _search_cross_view(test_set, ["01"], {"rank1": ("00",)}).get("rank1")
    if not rows:
        raise GaitError("nothing to evaluate: OUMVLP needs a gallery (01) and probes (00) in another view")
    result = ProtocolResult(retrievals={"rank1": _pool_views(rows)})
    mated_rows = {view: [pair[pair.has_mate] for pair in row] for view, row in rows.items()}
    add_cross_view_rank1(result, "rank1", rows)
    add_cross_view_rank1(result, "rank1_valid", mated_rows)
    return result


def run_gait3d_protocol(test_set: EmbeddedTestSet) -> ProtocolResult:
    """Search all other test sequences with those in the partition's `PROBE_SET`."""
    probe_mask = np.array([sequence.probe for sequence in test_set.sequences])
    if probe_mask.all() or not probe_mask.any():
        raise GaitError("nothing to evaluate: Gait3D needs sequences both in and outside its PROBE_SET")
    results = test_set.search_gallery(test_set.create_gallery(~probe_mask), probe_mask)
    return compute_retrieval_metrics(results, (1, 5, 10))


def run_grew_protocol(test_set: EmbeddedTestSet) -> ProtocolResult:
    """Compute unofficial metrics within GREW's gallery, and build a submission for its unlabelled probes."""
    first, second, unlabelled = (test_set.select_conditions([name]) for name in ("01", "02", "03"))
    if not first.any() or not second.any():
        raise GaitError("nothing to evaluate: GREW needs two gallery sequences of its test people")
    results = test_set.search_gallery(test_set.create_gallery(first), second)
    result = compute_retrieval_metrics(results, (1, 5, 10, 20))
    result.notes.append(
        "unofficial: GREW's probes are unlabelled, so each person's second gallery sequence was the probe "
        "and the first ones were the gallery. The result is not comparable with published figures. "
        "GREW's scoring server was reported closed in January 2026"
    )
    if unlabelled.any():
        gallery = test_set.create_gallery(first | second)
        nearest = gallery.find_nearest(test_set.embeddings[unlabelled], GREW_SUBMISSION_RANKS)
        people = test_set.names[test_set.labels[first | second]]
        result.submission = [["videoId", *(f"rank{rank + 1}" for rank in range(nearest.shape[1]))]]
        for video_id, row in zip(test_set.views[unlabelled].tolist(), people[nearest].tolist(), strict=True):
            result.submission.append([video_id, *(str(int(person)) for person in row)])
    return result


def run_leave_one_out_protocol(test_set: EmbeddedTestSet) -> ProtocolResult:
    """Use every walk as a probe against the walks of all other recordings."""
    recording_names = [f"{sequence.person}/{sequence.condition}" for sequence in test_set.sequences]
    _, recording_ids = np.unique(recording_names, return_inverse=True)
    results = test_set.create_gallery().search_probes(test_set.embeddings, test_set.labels, recording_ids)
    test_set.search_log.append(("all", np.arange(len(recording_ids)), results))
    return compute_retrieval_metrics(results, (1, 5))


PROTOCOLS: dict[str, Callable[[EmbeddedTestSet], ProtocolResult]] = {
    "casia-b": run_casia_b_protocol,
    "casia-b-star": run_casia_b_protocol,
    "gait3d": run_gait3d_protocol,
    "grew": run_grew_protocol,
    "oumvlp": run_oumvlp_protocol,
    "folder": run_leave_one_out_protocol,
}
