"""Protocol files: CSV tables that assign a data set's recordings to the gallery and the probes."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gaitcli.datasets.source import format_examples
from gaitcli.datasets.store import Store, StoredSequence
from gaitcli.errors import GaitError, UsageError

REQUIRED_COLUMNS = ("person", "recording", "role")
OPTIONAL_COLUMNS = ("view", "condition")
ROLES = ("gallery", "probe")


class ProtocolRow(NamedTuple):
    """One recording of a protocol file. `view` and `condition` are empty if the file has no such column."""

    line_number: int
    person: str
    recording: str
    role: str
    view: str
    condition: str


@dataclass(frozen=True)
class ProtocolFile:
    """The `rows` of the protocol file at `path`."""

    path: Path
    rows: list[ProtocolRow]

    def match_sequences(self, store: Store) -> dict[StoredSequence, ProtocolRow]:
        """Return the row of each listed sequence of `store`. A recording may consist of several sequences.

        Raises:
            UsageError: A row matches no recording or several, or two rows match the same recording.
        """
        recordings: dict[tuple[str, str], list[StoredSequence]] = defaultdict(list)
        names_by_stem = defaultdict(set)
        for sequence in store.sequences:
            name = sequence.condition
            if store.dataset == "folder":
                names_by_stem[sequence.person, Path(name).stem].add(name)
            else:
                name += f"/{sequence.view}"
            recordings[sequence.person, name].append(sequence)

        matches: dict[StoredSequence, ProtocolRow] = {}
        for row in self.rows:
            key = row.person, row.recording
            names = [row.recording] if key in recordings else sorted(names_by_stem[key])
            if len(names) != 1:
                examples = names or sorted(name for person, name in recordings if person == row.person)
                people = sorted({person for person, _ in recordings})
                raise _create_error(
                    self.path,
                    f"line {row.line_number}: {len(names)} usable recordings of person '{row.person}' match "
                    f"'{row.recording}'; expected one of the "
                    f"{'recordings' if examples else 'people'} {format_examples(examples or people)}",
                )
            for sequence in recordings[row.person, names[0]]:
                if (first_row := matches.setdefault(sequence, row)) is not row:
                    message = f"line {row.line_number} repeats the recording of line {first_row.line_number}"
                    raise _create_error(self.path, message)
        return matches


def read_protocol_file(path: Path) -> ProtocolFile:
    """Parse the CSV file at `path`. Blank rows and unknown columns are ignored.

    Raises:
        UsageError: The file is malformed, a cell is empty or invalid, or one of `ROLES` has no row.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise _create_error(path, f"not a UTF-8 CSV file ({error})") from error
    records = [(line_number, cells) for line_number, cells in records if any(cells)]
    header = [name.lower() for name in records[0][1]] if records else []
    columns = [*REQUIRED_COLUMNS, *(name for name in OPTIONAL_COLUMNS if name in header)]
    if any(header.count(name) != 1 for name in columns):
        expected = f"the columns {', '.join(columns)} once each"
        raise _create_error(path, f"the first row must name {expected}, got {format_examples(header)!r}")

    rows = []
    for line_number, cells in records[1:]:
        values = dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]):
            raise _create_error(path, f"line {line_number} has {len(cells)} cells, expected {len(header)}")
        if empty_columns := [name for name in columns if not values.get(name)]:
            raise _create_error(path, f"line {line_number} has no {' or '.join(empty_columns)}")
        if (role := values["role"].lower()) not in ROLES:
            raise _create_error(path, f"line {line_number}: role must be gallery or probe, got '{role}'")
        view, condition = (values.get(name, "").lower() for name in OPTIONAL_COLUMNS)
        rows.append(ProtocolRow(line_number, values["person"], values["recording"], role, view, condition))
    for role in ROLES:
        if not any(row.role == role for row in rows):
            raise _create_error(path, f"no row has the role {role}")
    return ProtocolFile(path, rows)


def _create_error(path: Path, message: str) -> GaitError:
    return UsageError(f"{path}: {message}", parameters=("protocol",))
