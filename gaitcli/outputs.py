"""Safe output to the terminal and to user-requested files such as exports, reports and annotated videos."""

import csv
import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from gaitcli.errors import GaitError, UsageError
from gaitcli.files import write_atomically

if TYPE_CHECKING:
    from rich.console import Console

# Control characters, which a terminal interprets, and lone surrogates from undecodable file names.
UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
LINE_BREAK_PATTERN = re.compile(r"[\n\u2028\u2029]")


@cache
def get_stderr_console() -> Console:
    """Return the shared console for standard error. Sharing it lets concurrent progress bars stack."""
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def sanitize_text(text: object) -> str:
    """Return `str(text)` with each unprintable character replaced by U+FFFD. Newlines are kept."""
    return UNPRINTABLE_PATTERN.sub("\N{REPLACEMENT CHARACTER}", str(text))


def sanitize_line(text: object) -> str:
    """Return `sanitize_text(text)` with line breaks replaced too, so that it cannot imitate another row."""
    return LINE_BREAK_PATTERN.sub("\N{REPLACEMENT CHARACTER}", sanitize_text(text))


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to `file`, with an apostrophe before text that a spreadsheet treats as a formula."""

    def escape_cell(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        prefix = "'" if cell.lstrip().startswith(("=", "+", "-", "@")) else ""
        return prefix + sanitize_text(cell)

    csv.writer(file, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)


def check_replaceable(target: Path, signature: str, description: str | None = None) -> None:
    """Raise `UsageError` unless `target` is absent, is empty or contains `signature`.

    Only a previous output of the same type may be overwritten, so a mistyped command cannot destroy footage.
    The message calls that type `description`, which defaults to `signature`.
    """
    if not target.exists():
        return
    if target.is_file():
        if not target.stat().st_size:
            return
        with target.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(signature.encode()) >= 0:
                return
    raise UsageError(
        f"{target} exists and is not a {description or signature}; remove it or choose another name"
    )


@contextmanager
def write_output(target: Path, signature: str) -> Iterator[Path]:
    """Yield a temporary file that atomically replaces `target` if the block succeeds.

    Args:
        target: The output file.
        signature: Text that identifies the output type. The caller must include it in the file's content.

    Raises:
        UsageError: `target` exists and is not an output of this type.
        GaitError: The file cannot be written.
    """
    check_replaceable(target, signature)
    try:
        with write_atomically(target) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise GaitError(f"{target} could not be written: {error.strerror}") from error
