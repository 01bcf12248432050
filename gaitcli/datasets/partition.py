"""Partition files in OpenGait's format, which assign people to the training and test splits."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from gaitcli.datasets.source import RecordingSource, format_examples
from gaitcli.errors import GaitError, UsageError

DEFAULT_PARTITION_FILES = {"gait3d": "Gait3D.json", "folder": "partition.json"}


@dataclass(frozen=True)
class Partition:
    """The content of a partition file.

    Attributes:
        name: The file's name.
        splits: "train" or "test", by person.
        probes: Gait3D's probe sequences, such as "0002-camid33_videoid2-seq0".
    """

    name: str
    splits: dict[str, str]
    probes: frozenset[str]

    def assign_splits(self, sources: list[RecordingSource]) -> tuple[list[RecordingSource], list[str]]:
        """Return the `sources` of listed people with `split` and `probe` set, and notes on mismatches.

        Raises:
            GaitError: The partition lists none of the people in `sources`.
        """
        people = {source.person for source in sources}
        if not people & self.splits.keys():
            examples = format_examples(sorted(people), 2)
            raise GaitError(f"{self.name} names none of the people found, such as {examples}")
        assigned = [
            replace(source, split=self.splits[source.person], probe=_get_probe_key(source) in self.probes)
            for source in sources
            if source.person in self.splits
        ]
        mismatches = {
            f"people in {self.name} who were not found": self.splits.keys() - people,
            f"people left out, as {self.name} does not name them": people - self.splits.keys(),
            f"probes in {self.name} that were not found": self.probes - set(map(_get_probe_key, assigned)),
        }
        return assigned, [
            f"{label}: {len(names):,} ({format_examples(sorted(names))})"
            for label, names in mismatches.items()
            if names
        ]


def _get_probe_key(source: RecordingSource) -> str:
    return f"{source.person}-{source.condition}-{source.view}"


def find_partition_file(dataset: str, root: Path) -> Path | None:
    """Return the default partition file of `dataset` in `root`, or None if it has none.

    Raises:
        UsageError: `dataset` is Gait3D, which requires the file, and it is in neither `root` nor its parent.
    """
    name = DEFAULT_PARTITION_FILES.get(dataset)
    if name and (root / name).is_file():
        return root / name
    if dataset != "gait3d":
        return None
    if (path := root.parent / DEFAULT_PARTITION_FILES[dataset]).is_file():
        return path
    raise UsageError(
        f"Gait3D's split requires a partition file: put Gait3D.json in {root}, or pass it as partition. "
        "It is in datasets/Gait3D of https://github.com/ShiqiYu/OpenGait",
        parameters=("partition",),
    )


def read_partition(path: Path) -> Partition:
    """Parse the JSON file at `path`, which has `TRAIN_SET`, `TEST_SET` and optionally `PROBE_SET`.

    Raises:
        GaitError: The file is malformed, or a person is in both splits.
    """
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise GaitError(f"{path}: not JSON ({error})") from error

    def get_names(key: str, default: list[str] | None = None) -> list[str]:
        names = content.get(key, default) if isinstance(content, dict) else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise GaitError(f'{path}: {key} must be a list of strings, such as ["0002", "0007"]')
        return names

    train_people, test_people = get_names("TRAIN_SET"), get_names("TEST_SET")
    if overlap := set(train_people) & set(test_people):
        raise GaitError(f"{path}: in both TRAIN_SET and TEST_SET: {format_examples(sorted(overlap))}")
    splits = dict.fromkeys(train_people, "train") | dict.fromkeys(test_people, "test")
    return Partition(path.name, splits, frozenset(get_names("PROBE_SET", [])))
