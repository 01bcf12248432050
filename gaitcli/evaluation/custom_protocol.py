"""The closed-set protocol that a user's protocol file defines."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from gaitcli.datasets.protocol_file import ProtocolRow
from gaitcli.datasets.store import StoredSequence
from gaitcli.errors import GaitError
from gaitcli.evaluation.protocols import (
    CrossViewResults,
    EmbeddedTestSet,
    ProtocolResult,
    add_cross_view_rank1,
    compute_retrieval_metrics,
)

RANKS = (1, 5, 10, 20)


def run_custom_protocol(
    rows: Mapping[StoredSequence, ProtocolRow], test_set: EmbeddedTestSet
) -> ProtocolResult:
    """Search the whole gallery with every probe and, if there are several views, each view's gallery too.

    Args:
        rows: The role, view and condition of each sequence of `test_set`.
        test_set: The embedded sequences.

    Raises:
        GaitError: `test_set` has no gallery, no probes, or no probe with a mate.
    """
    roles, views, conditions = (
        np.array([getattr(rows[sequence], column) for sequence in test_set.sequences])
        for column in ("role", "view", "condition")
    )
    is_probe = roles == "probe"
    if is_probe.all() or not is_probe.any():
        raise GaitError("nothing to evaluate: the tested people need both gallery and probe recordings")
    results = test_set.search_gallery(test_set.create_gallery(~is_probe), is_probe)
    result = compute_retrieval_metrics(results, RANKS)
    for condition in filter(None, np.unique(conditions[is_probe]).tolist()):
        if (subset := results[conditions[is_probe] == condition]).has_mate.any():
            result.by_condition[condition] = compute_retrieval_metrics(subset, RANKS).metrics
    if len(set(views)) > 1:
        _add_view_matrices(result, test_set, is_probe, views, conditions)
    return result


def _add_view_matrices(
    result: ProtocolResult,
    test_set: EmbeddedTestSet,
    is_probe: np.ndarray,
    views: np.ndarray,
    conditions: np.ndarray,
) -> None:
    """Add each probe condition's rank-1 matrix to `result`, and its mean without the diagonal as a metric."""
    probe_views, probe_conditions = views[is_probe], conditions[is_probe]
    probe_groups = sorted(set(zip(probe_conditions.tolist(), probe_views.tolist(), strict=True)))
    off_diagonal: dict[str, CrossViewResults] = defaultdict(dict)
    for gallery_view in np.unique(views[~is_probe]).tolist():
        gallery = test_set.create_gallery(~is_probe & (views == gallery_view))
        results = test_set.search_gallery(gallery, is_probe, gallery_view)
        for condition, view in probe_groups:
            metric = f"cross_view/{condition}" if condition else "cross_view"
            cell = results[(probe_conditions == condition) & (probe_views == view)]
            matrix_row = result.view_matrices.setdefault(metric, {}).setdefault(view, {})
            matrix_row[gallery_view] = float(100 * (cell.rank == 1).mean())
            if view != gallery_view:
                off_diagonal[metric].setdefault(view, []).append(cell)
    for metric, cells in sorted(off_diagonal.items()):
        add_cross_view_rank1(result, metric, dict(sorted(cells.items())))
