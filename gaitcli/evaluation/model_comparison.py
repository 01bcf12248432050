"""Closed-set results of several models on the same probes, with paired differences."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from gaitcli.evaluation.closed_set_report import FORMAT_VERSION, write_results
from gaitcli.evaluation.intervals import compute_difference_interval
from gaitcli.evaluation.protocols import ProtocolResult


def create_comparison_report(reports: Sequence[tuple[dict[str, Any], ProtocolResult]]) -> dict[str, Any]:
    """Combine `reports`, which `create_closed_set_report` made for the same probes, into one record."""
    differences = [
        {
            "model": record["model"],
            "reference": reference_record["model"],
            "metrics": {
                metric: value - reference.metrics[metric] for metric, value in result.metrics.items()
            },
            "intervals": {
                metric: compute_difference_interval(scores, reference.person_scores[metric])
                for metric, scores in result.person_scores.items()
            },
        }
        for (record, result), (reference_record, reference) in combinations(reports, 2)
    ]
    runs = [record for record, _ in reports]
    shared = {key: runs[0][key] for key in ("dataset", "protocol", "people")}
    return {"format": FORMAT_VERSION, **shared, "runs": runs, "differences": differences}


def save_comparison_report(directory: Path, record: dict[str, Any]) -> list[Path]:
    """Write `record` and the plots of all its runs to `directory`, and return the paths."""
    from gaitcli.evaluation import plots

    figures = {"cmc.png": plots.plot_cmc(record["runs"]), "det.png": plots.plot_det(record["runs"])}
    return write_results(directory, record, figures)
