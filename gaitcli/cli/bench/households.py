"""The table of `gait bench --households`."""

from typing import Any

from gaitcli.cli import console


def print_household_report(record: dict[str, Any]) -> None:
    """Print the `record` that `evaluate_households` returned."""
    rows = []
    for group, result in record["groups"].items():
        percent = result["percent"]
        values = [
            percent["identified"],
            percent["identified"] + percent["right candidate"],
            percent["no candidate"],
            percent["misidentified"],
        ]
        rows.append([group, result["passes"], result["unusable"], *(f"{value:.1f}" for value in values)])
    columns = [
        "",
        "usable",
        "unusable",
        "identified %",
        "name or candidate %",
        "no candidate %",
        "wrong name %",
    ]
    title = f"{record['households']:,} households from {record['people']:,} people, {record['model']}"
    console.print_table(columns, rows, title)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(record["confirmations"].items()))
    console.print_result(f"Confirmations: {counts or 'none'}")
