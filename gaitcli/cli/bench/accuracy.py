"""The tables of `gait bench --dataset`."""

from collections.abc import Iterable
from typing import Any

from gaitcli.cli import console


def print_closed_set_report(record: dict[str, Any]) -> None:
    """Print the `record` that `evaluate_closed_set` returned."""
    metrics, open_set = record["metrics"], record["open_set"]
    for metric, matrix in record["view_matrices"].items():
        gallery_views, view_means = list(next(iter(matrix.values()))), record["by_view"].get(metric, {})
        rows = [
            [view, *_format_cells(cells, gallery_views), *_format_cells(view_means, [view])]
            for view, cells in matrix.items()
        ]
        title = f"{metric}: rank-1 by gallery view, %"
        console.print_table(["probe view", *gallery_views, "mean of other views"], rows, title)
        console.print_result("")
    for metric, views in record["by_view"].items():
        if metric not in record["view_matrices"]:
            row = [metric, *_format_cells(views | {"mean": metrics[metric]}, [*views, "mean"])]
            console.print_table(["probe view", *views, "mean"], [row])
            console.print_result("")

    rows = [[record["model"], *_format_cells(metrics, metrics)]]
    rows.append(["95% interval", *(_format_interval(record["intervals"][metric]) for metric in metrics)])
    references = {f"probes: {name}": values for name, values in record["by_condition"].items()} | {
        "paper": record["paper"],
        "mean silhouette": record.get("baseline", {}),
        f"missed, with {100 * open_set['false_name_rate']:g}% of impostors identified": open_set["misses"],
    }
    for label, values in references.items():
        if any(cells := _format_cells(values, metrics)):
            rows.append([label, *cells])
    title = f"{record['dataset']}, {record['people']:,} people, {record['distance']} distance, %"
    console.print_table(["", *metrics], rows, title)
    for note in record["notes"]:
        console.print_result(f"Note: {note}")
    if record["departures"]:
        console.print_result("Departures from the paper's recipe: " + "; ".join(record["departures"]))
    if "files" in record:
        console.print_result("Wrote " + ", ".join(record["files"]))


def print_comparison_report(record: dict[str, Any]) -> None:
    """Print the `record` that `compare_models` returned."""
    runs = record["runs"]
    metrics = list(runs[0]["metrics"])
    entries = [(run["model"], run, "") for run in runs]
    entries += [(f"{pair['model']} minus {pair['reference']}", pair, "+") for pair in record["differences"]]
    rows = []
    for label, entry, sign in entries:
        values, intervals = entry["metrics"], entry["intervals"]
        cells = (f"{values[metric]:{sign}.1f} ({_format_interval(intervals[metric])})" for metric in metrics)
        rows.append([label, *cells])
    title = f"{record['dataset']}, {record['people']:,} people, {runs[0]['distance']} distance"
    console.print_table(["", *metrics], rows, f"{title}, % with 95% intervals")
    for note in dict.fromkeys(note for run in runs for note in run["notes"]):
        names = [run["model"] for run in runs if note in run["notes"]]
        console.print_result(
            f"Note: {note}" if len(names) == len(runs) else f"Note on {', '.join(names)}: {note}"
        )
    if "files" in record:
        console.print_result("Wrote " + ", ".join(record["files"]))


def print_open_set_report(record: dict[str, Any]) -> None:
    """Print the `record` that `evaluate_open_set` returned."""
    title = f"{record['dataset']}, {record['people']:,} people enrolled, {record['model']}, %"
    labels = {"same": "on the enrolment's cameras", "changed": "on other cameras"}
    rows = [[label, *_format_cells(record[key], record[key])] for key, label in labels.items() if record[key]]
    console.print_table(["probes of enrolled people", "rank-1", "identified", "misidentified"], rows, title)
    console.print_result("")
    counts, target = record["impostor_counts"], record["false_name_rate"]
    fpirs = {
        name: _select_resolved(rates, counts[name], target) for name, rates in record["strangers"].items()
    }
    _print_fpir_table("impostors identified, by gallery size", fpirs)
    if corruptions := record.get("oddities"):
        fpirs = {
            name: _select_resolved(result["strangers"], counts["whole walks"], target)
            for name, result in corruptions.items()
        }
        _print_fpir_table("with a shared corruption", fpirs, corruptions)
    if small_rows := [f"{name}: {count:,}" for name, count in counts.items() if count * target < 1]:
        console.print_result(
            f"Too few impostors to resolve an FPIR of {100 * target:g}% ({'; '.join(small_rows)}). "
            "Rates below one impostor are left blank."
        )
    rejected = ", ".join(f"{count:,} {reason}" for reason, count in record["refused"].items())
    console.print_result(f"Rejected, of {record['recordings']:,} recordings: {rejected or 'none'}")
    for note in record["notes"]:
        console.print_result(f"Note: {note}")


def _select_resolved(fpirs: dict[int, float], impostor_count: int, target: float) -> dict[int, float | None]:
    """Replace `fpirs` below one impostor with None, if `impostor_count` cannot resolve the FPIR `target`."""
    resolution = 0 if impostor_count * target >= 1 else 100 / impostor_count
    return {size: rate if rate >= resolution else None for size, rate in fpirs.items()}


def _format_interval(bounds: list[float]) -> str:
    return "{:.1f} to {:.1f}".format(*bounds)


def _format_cells(values: dict[Any, Any], keys: Iterable[Any], decimals: int = 1) -> list[str | None]:
    return [None if values.get(key) is None else f"{values[key]:.{decimals}f}" for key in keys]


def _print_fpir_table(
    heading: str, fpirs: dict[str, dict[int, float | None]], corruptions: dict[str, Any] | None = None
) -> None:
    """Print a column for each gallery size and, with `corruptions`, their rejection and held-out columns."""
    sizes = sorted(max(fpirs.values(), key=lambda rates: max(rates, default=0), default={}))
    rows = []
    for name, rates in fpirs.items():
        rows.append([name, *_format_cells(rates, sizes, decimals=2)])
        if corruptions:
            rows[-1] += [
                f"{corruptions[name]['refused']:.0f}",
                "yes" if corruptions[name]["held_out"] else "",
            ]
    console.print_table([heading, *map(str, sizes), *(["rejected", "held out"] if corruptions else [])], rows)
    console.print_result("")
