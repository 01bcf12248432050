"""`gait reproduce`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gaitcli.cli import console
from gaitcli.cli.options import DeviceOption, JsonOption
from gaitcli.cli.train import (
    BatchOption,
    RecipeOption,
    SeedOption,
    SizeOption,
    StepsOption,
    parse_batch_shape,
)


def reproduce_table(
    table: Annotated[
        str | None, Argument(metavar="[TABLE]", help="hih-1 to hih-9, or gaitref-1 to gaitref-7.")
    ] = None,
    roots: Annotated[
        list[Path] | None,
        Option("--root", metavar="DIR", help="The data set or its store. For hih-7: Gait3D, and again GREW."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Directory of the runs. The default is runs/papers.")
    ] = None,
    size: SizeOption = None,
    recipe: RecipeOption = None,
    steps: StepsOption = None,
    batch: BatchOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Train and evaluate each row of a paper's table, and print it beside the published figures.

    Without TABLE, list the tables. Repeat a command to resume it. To use several GPUs, run
    `torchrun -m gaitcli reproduce`.
    """
    batch_shape = parse_batch_shape(batch)
    from gaitcli.api import reproduction

    if table is None:
        (console.print_json if json else _print_table_list)({"tables": reproduction.list_tables()})
        return
    with console.show_progress("Loading") as progress:
        record = reproduction.reproduce_table(
            table,
            roots or [],
            output_directory=out,
            device=device,
            progress=progress,
            size=size,
            recipe=recipe,
            steps=steps,
            batch=batch_shape,
            seed=seed,
        )
    if record:
        (console.print_json if json else _print_reproduction)(record)


def _print_table_list(record: dict[str, Any]) -> None:
    rows = [
        [
            entry["table"],
            ", ".join(entry["datasets"]),
            *(f"{entry[key]:,}" for key in ("runs", "steps", "frames")),
        ]
        for entry in record["tables"]
    ]
    console.print_table(["table", "data sets", "runs", "training steps", "training frames"], rows)


def _format_cell(row: dict[str, Any], column: str) -> str:
    figure, published = row["figures"].get(column), row["paper"].get(column)
    return ("-" if figure is None else f"{figure:.1f}") + ("" if published is None else f" ({published})")


def _print_reproduction(record: dict[str, Any]) -> None:
    row_names_by_note: dict[str, dict[str, None]] = {}
    for section in record["sections"]:
        rows, columns = section["rows"], section["columns"]
        title = f"{record['table']}: trained on {section['trained_on']}, tested on {section['dataset']}"
        cells = [[row["name"], *(_format_cell(row, column) for column in columns)] for row in rows]
        console.print_table(["", *columns], cells, f"{title}, % (the paper's in parentheses)")
        console.print_result("")
        for row in rows:
            for note in row["notes"] + row["departures"]:
                row_names_by_note.setdefault(note, {})[row["name"]] = None
    trained = {row["name"] for section in record["sections"] for row in section["rows"] if row["model"]}
    for note, names in row_names_by_note.items():
        console.print_result(f"Note{'' if names.keys() == trained else ' on ' + ', '.join(names)}: {note}")
