"""Reproduction of the papers' tables: each row is trained, evaluated and set beside the published figures."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from gaitcli.api.datasets import prepare_dataset
from gaitcli.api.evaluation import evaluate_closed_set, open_closed_set_model
from gaitcli.api.training import train_model
from gaitcli.errors import UsageError
from gaitcli.evaluation.published import PublishedRow, TableSection, load_tables
from gaitcli.runtime import resolve_device
from gaitcli.training.baselines import BASELINES, get_baseline_recipe
from gaitcli.training.process_group import join_process_group
from gaitcli.training.recipe import get_paper_recipe

DEFAULT_OUTPUT_DIRECTORY = Path("runs/papers")


def _list_datasets(sections: list[TableSection]) -> list[str]:
    return sorted({name for section in sections for name in (section.dataset, section.trained_on)})


def _list_runs(sections: list[TableSection]) -> dict[tuple[str, str], PublishedRow]:
    """Return the rows that can be trained, by training set and row name."""
    return {(section.trained_on, row.name): row for section in sections for row in section.rows if row.model}


def list_tables() -> list[dict[str, Any]]:
    """Return each table's name, data sets, run count, and total training steps and frames."""
    records = []
    for table, sections in load_tables().items():
        recipes = [
            (get_baseline_recipe if row.model in BASELINES else get_paper_recipe)(str(row.model), dataset)
            for (dataset, _), row in _list_runs(sections).items()
        ]
        records.append(
            {
                "table": table,
                "datasets": _list_datasets(sections),
                "runs": len(recipes),
                "steps": sum(recipe.steps for recipe in recipes),
                "frames": sum(recipe.steps * sum(recipe.clip_lengths) for recipe in recipes),
            }
        )
    return records


def reproduce_table(
    table: str,
    roots: Sequence[Path],
    *,
    output_directory: Path | None = None,
    device: str | None = None,
    progress: Callable[[float, float, str], None] = lambda completed, total, label: None,
    **training_options: Any,
) -> dict[str, Any] | None:
    """Train or resume every row of a table, then evaluate each.

    Under `torchrun`, every process must make the same call. Rank 0 evaluates after the others have returned.

    Args:
        table: A name from `list_tables`.
        roots: The directory or prepared store of each of the table's data sets, in alphabetical order.
        output_directory: Receives a directory for each run. Tables that have a run in common share it.
        device: "cpu" or a CUDA device. By default, a GPU is used if one is available.
        progress: Called with (completed, total, label).
        **training_options: `size`, `recipe`, `steps`, `batch` or `seed` of `train_model`, for every row.

    Returns:
        The record that docs/reproduction.md describes, or None in a process other than rank 0.

    Raises:
        UsageError: An argument is invalid, or a run in `output_directory` has other settings.
        GaitError: A data set is unreadable, a loss diverged, or the GPU is out of memory.
    """
    if not (sections := load_tables().get(table)):
        raise UsageError(f"table must be one of {', '.join(load_tables())}, got '{table}'")
    if len(roots) != len(datasets := _list_datasets(sections)):
        message = f"{table} needs one root for {', then one for '.join(datasets)}; got {len(roots)}"
        raise UsageError(message, parameters=("root",))
    device = resolve_device(device)

    def bind_label(label: str) -> Callable[..., None]:
        return lambda completed, total, *details: progress(completed, total, ": ".join([label, *details]))

    stores = {
        name: prepare_dataset(name, root, device=device, progress=bind_label(f"Preparing {name}"))
        for name, root in zip(datasets, roots, strict=True)
    }
    results = {}
    with join_process_group(device) as group:
        for (dataset, name), row in _list_runs(sections).items():
            torch.compiler.reset()  # frees the previous network's compiled graphs
            results[dataset, name] = train_model(
                dataset,
                stores[dataset].directory,
                model=row.model,
                output_directory=(output_directory or DEFAULT_OUTPUT_DIRECTORY) / f"{dataset}-{name}",
                recipe_overrides={"network": row.network, "anchor_as_positive": True},
                resume=True,
                device=device,
                progress=bind_label(name),
                **training_options,
            )
    if not group.is_primary:
        return None

    @cache  # several sections may show the same evaluation
    def evaluate_model(path: Path, dataset: str) -> dict[str, Any]:
        return evaluate_closed_set(
            stores[dataset],
            open_closed_set_model(str(path), device),
            output_directory=path.parent / dataset,
            progress=bind_label(f"Evaluating {path.parent.name}"),
        )

    def describe_row(section: TableSection, row: PublishedRow) -> dict[str, Any]:
        record = {"name": row.name, "paper": row.figures}
        if not (result := results.get((section.trained_on, row.name))):
            return record | {"model": None, "figures": {}, "departures": [], "notes": ["not implemented"]}
        evaluation = evaluate_model(result.model, section.dataset)
        figures = evaluation["metrics"] | evaluation["by_view"].get(section.metrics[0], {})
        return record | {
            "model": str(result.model),
            "figures": {column: figures[column] for column in section.columns if column in figures},
            "departures": result.departures,
            "notes": [*evaluation["notes"], *stores[section.dataset].notes],
        }

    return {
        "table": table,
        "sections": [
            {
                "dataset": section.dataset,
                "trained_on": section.trained_on,
                "columns": section.columns,
                "rows": [describe_row(section, row) for row in section.rows],
            }
            for section in sections
        ],
    }
