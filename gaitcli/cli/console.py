"""Terminal output. Results go to stdout; status, logs and errors go to stderr. Text is never markup."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from gaitcli.errors import GaitError
from gaitcli.outputs import get_stderr_console, sanitize_line, sanitize_text, write_csv

if TYPE_CHECKING:
    from rich.console import Console

MAX_WRAPPED_ROWS = 1000  # rich takes 0.5 s to wrap a table of this many rows to the terminal's width

# Python parameters whose option is not the parameter's name with dashes.
OPTION_BY_PARAMETER = {
    "cache": "--no-cache",
    "kind": "--for",
    "name": "--id",
    "names": "--track",
    "output_directory": "--out",
    "store_directory": "--store",
    "tracks": "--track",
    "workers": "--jobs",
    "zones": "--config",
}
# Placeholders for the arguments that a suggested command requires.
REQUIRED_ARGUMENTS = {
    "enroll": "VIDEO --id NAME",
    "forget": "NAME",
    "models calibrate": "--model PATH --dataset NAME --root DIR",
    "move": "NAME --walk N --to NAME",
    "prepare": "--dataset NAME --root DIR",
    "watch": "SOURCE",
}


@cache
def get_stdout_console() -> Console:
    """Return the shared rich console for standard output."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun, as in "2 walks". `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_time_range(start: float, end: float) -> str:
    """Format `start` and `end`, in seconds, as in "0.4-2.9 s"."""
    return f"{start:.1f}-{end:.1f} s"


def format_score_and_threshold(score: float, threshold: float) -> tuple[str, str]:
    """Format `score` and `threshold` with the fewest decimals, from 2 to 4, that distinguish them."""
    decimals = next((count for count in (2, 3) if f"{score:.{count}f}" != f"{threshold:.{count}f}"), 4)
    return f"{score:.{decimals}f}", f"{threshold:.{decimals}f}"


def format_size(byte_count: int) -> str:
    """Format `byte_count` in decimal megabytes."""
    return f"{byte_count / 1e6:,.1f} MB"


def format_option(parameter: str) -> str:
    """Return the command-line option that sets the Python parameter named `parameter`."""
    return OPTION_BY_PARAMETER.get(parameter, "--" + parameter.replace("_", "-"))


def format_hints(parameters: Sequence[str] = (), operation: str | None = None) -> list[str]:
    """Translate the `parameters` and `operation` of a `GaitError` into command-line syntax.

    Returns:
        Up to two hints, such as "see --fps" and "run `gait doctor`".
    """
    hints = []
    if parameters:
        hints.append(f"see {', '.join(map(format_option, parameters))}")
    if operation:
        command = f"gait {operation} {REQUIRED_ARGUMENTS.get(operation, '')}".rstrip()
        hints.append(f"run `{command}`")
    return hints


def append_hints(message: str, parameters: Sequence[str] = (), operation: str | None = None) -> str:
    """Return `message` followed, on the same line, by the hints for `parameters` and `operation`."""
    hints = format_hints(parameters, operation)
    return f"{message} (hint: {'; '.join(hints)})" if hints else message


def format_error(error: GaitError) -> str:
    """Return the message of `error` with its command-line hints."""
    return append_hints(str(error), error.parameters, error.operation)


def print_result(line: str) -> None:
    """Print `line` to standard output."""
    get_stdout_console().print(sanitize_text(line), soft_wrap=True)


def print_status(line: str, style: str | None = None) -> None:
    """Print `line` to standard error, in the rich style named `style`."""
    get_stderr_console().print(sanitize_text(line), style=style, soft_wrap=True)


def print_warning(message: str) -> None:
    """Print `message` to standard error as a warning."""
    print_status(f"warning: {message}", "yellow")


def print_error(message: str) -> None:
    """Print each line of `message` to standard error as an error."""
    for line in message.split("\n"):
        print_status(f"error: {line}", "red")


def print_json(record: Any) -> None:
    """Print `record` to standard output as one line of JSON."""
    print(json.dumps(record), flush=True)


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` to standard output as CSV."""
    write_csv(sys.stdout, rows)
    sys.stdout.flush()


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    title: str | None = None,
    to_stderr: bool = False,
) -> None:
    """Print a table, and wrap its cells if it is wider than the terminal.

    Args:
        headings: The column headings.
        rows: The cells of each row. None is an empty cell.
        title: A line to print above the table.
        to_stderr: Print to standard error instead of standard output.
    """
    from rich.cells import cell_len, set_cell_size

    console = get_stderr_console() if to_stderr else get_stdout_console()
    cells = [["" if cell is None else sanitize_line(cell) for cell in row] for row in [headings, *rows]]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    table_width = sum(widths) + 3 * (len(widths) - 1)
    if title:
        console.print(sanitize_line(title), style="bold", soft_wrap=True)
    if console.is_terminal and table_width > console.width and len(cells) < MAX_WRAPPED_ROWS:
        from rich.box import SIMPLE_HEAD
        from rich.table import Column, Table

        columns = (Column(heading, overflow="fold") for heading in cells[0])
        table = Table(*columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in cells[1:]:
            table.add_row(*row)
        console.print(table)
        return
    header, *lines = ("   ".join(map(set_cell_size, row, widths, strict=False)).rstrip() for row in cells)
    console.print(header, style="bold", soft_wrap=True)
    print("\N{BOX DRAWINGS LIGHT HORIZONTAL}" * table_width, *lines, sep="\n", file=console.file, flush=True)


@contextmanager
def show_progress(label: str, prefix: str = "") -> Iterator[Callable[..., None]]:
    """Show a progress bar for the duration of the context, if standard error is a terminal.

    Args:
        label: The initial description.
        prefix: Constant text before the description.

    Yields:
        A callback `update(completed, total=None, label=None)`.
    """
    if not sys.stderr.isatty():
        yield lambda completed, total=None, label=None: None
        return

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    description = TextColumn(prefix + "{task.description}", markup=False)
    columns = (description, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=get_stderr_console(), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(sanitize_text(label), total=None)

        def update(completed: float, total: float | None = None, label: str | None = None) -> None:
            text = label and sanitize_text(label)
            progress.update(task, completed=completed, total=total, description=text)

        yield update


class _ConsoleHandler(logging.Handler):
    """Writes log records through the stderr console, so that they do not overwrite a progress bar.

    A record may carry `parameters` and `operation` attributes, which mean the same as in `GaitError`.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record.level = record.levelname.lower()
            hints = getattr(record, "parameters", ()), getattr(record, "operation", None)
            style = "yellow" if record.levelno >= logging.WARNING else None
            print_status(append_hints(self.format(record), *hints), style)
        except Exception:  # by logging's contract, a handler never raises into the caller
            self.handleError(record)


_LOG_HANDLER = _ConsoleHandler()


def configure_logging(*, verbose: bool) -> None:
    """Send the package's warnings to standard error. With `verbose`, add info, debug and timestamps."""
    pattern = "{asctime} {level}: {name}: {message}" if verbose else "{level}: {message}"
    _LOG_HANDLER.setFormatter(logging.Formatter(pattern, style="{"))
    _LOG_HANDLER.setLevel(logging.DEBUG if verbose else logging.WARNING)
    logger = logging.getLogger("gaitcli")
    logger.setLevel(logging.DEBUG if verbose else logging.NOTSET)
    logger.addHandler(_LOG_HANDLER)
