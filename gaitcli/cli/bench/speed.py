"""The tables of `gait bench` without a data set."""

from typing import Any

from gaitcli.cli import console

SECTION_TITLES = {
    "stages": "Stages, uncached, in one process. Frames counts the images or person crops of each stage",
    "commands": "Whole commands",
    "networks": "Gait networks alone, one pass. The baseline is eager float32, one walk at a time",
    "training": "One training step. The baseline is eager float32",
    "search": "Gallery search, on synthetic embeddings",
    "evaluation": "Evaluation, on random embeddings",
}
COLUMNS = {  # The heading and format of each key of a measurement.
    "seconds": ("seconds", "{:,.3f}"),
    "frames": ("frames", "{:,}"),
    "frames_per_second": ("frames/s", "{:,.1f}"),
    "real_time": ("real time", "{:.2f}x"),
    "peak_mb": ("peak MB", "{:,.0f}"),
    "added_mb": ("MB added", "{:,.0f}"),
    "top1_equals_exact": ("top-1 equals exact search", "{:.1f}%"),
    "plain_seconds": ("baseline seconds", "{:,.3f}"),
    "gain": ("speedup", "{:.2f}x"),
}


def print_speed_report(record: dict[str, Any]) -> None:
    """Print the `record` that `run_benchmarks` returned, as one table for each section."""
    hardware = record["hardware"]
    components = [hardware["gpu"], hardware["processor"], f"{hardware['cores']} cores"]
    console.print_result(", ".join(filter(None, components)))
    for section, measurements in record["sections"].items():
        keys = [key for key in COLUMNS if any(row.get(key) is not None for row in measurements)]
        rows = [[row["name"], *(_format_cell(key, row.get(key)) for key in keys)] for row in measurements]
        console.print_result("")
        console.print_table(["", *(COLUMNS[key][0] for key in keys)], rows, SECTION_TITLES[section])


def _format_cell(key: str, value: float | None) -> str | None:
    return None if value is None else COLUMNS[key][1].format(value)
