"""The result tables of the papers, which `published.toml` holds."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class PublishedRow:
    """One model's results.

    Attributes:
        name: A model's name, or that of an ablation.
        model: The model to train, or None if it is not implemented.
        network: Overrides fields of that model's configuration.
        figures: Percentages, by the section's columns. The paper may omit some.
    """

    name: str
    model: str | None
    network: dict[str, Any]
    figures: dict[str, float]


@dataclass(frozen=True)
class TableSection:
    """The `rows` of a table that are trained on the data set `trained_on` and tested on `dataset`.

    Each of `columns` is one of `metrics` or, after a single metric, a probe view.
    """

    dataset: str
    trained_on: str
    metrics: list[str]
    columns: list[str]
    rows: list[PublishedRow]


@cache
def load_tables() -> dict[str, list[TableSection]]:
    """Return the sections of each table, by a name such as "hih-1"."""
    content = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

    def parse_section(entry: dict[str, Any]) -> TableSection:
        dataset, metrics, rows = entry["dataset"], entry["metrics"], []
        columns = metrics + (content["views"][dataset] if entry.get("by_view") else [])
        for name, values in entry["rows"].items():
            variant = content["variants"].get(name, {"model": name})
            figures = dict(zip(columns, values, strict=False))
            rows.append(PublishedRow(name, variant.get("model"), variant.get("network", {}), figures))
        return TableSection(dataset, entry.get("trained_on", dataset), metrics, columns, rows)

    return {name: list(map(parse_section, entries)) for name, entries in content["tables"].items()}


def get_published_metrics(model: str, dataset: str, trained_on: str | None) -> tuple[dict[str, float], str]:
    """Look up the paper's result for an architecture.

    Args:
        model: The architecture's name, such as "hih-s".
        dataset: The test set.
        trained_on: The training set. It selects a cross-dataset result where the paper has one.

    Returns:
        The metrics, empty if none are published, and the data set that the paper's model trained on.
    """
    by_training_set: dict[str, dict[str, float]] = {}
    for section in (section for table in load_tables().values() for section in table):
        for row in section.rows:
            if (row.name, section.dataset) == (model, dataset):
                figures = {name: value for name, value in row.figures.items() if name in section.metrics}
                by_training_set.setdefault(section.trained_on, {}).update(figures)
    training_set = trained_on if trained_on in by_training_set else dataset
    return by_training_set.get(training_set, {}), training_set
