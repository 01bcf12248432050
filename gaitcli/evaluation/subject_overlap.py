"""Records a model's training subjects, so that evaluation and calibration can exclude them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gaitcli.cache import compute_digest
from gaitcli.datasets.store import Store

_SOURCE_DATASETS = {"casia-b-star": "casia-b"}  # Derived data sets have the same subjects as their source.


def describe_training_subjects(people: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return entries for a model's `training` metadata, from `people` as (data set, person) pairs.

    Published data sets use anonymous numbers, which are listed. A user's directories have real names, so
    only one digest of all of them is stored.
    """
    by_dataset = defaultdict(list)
    for dataset, person in people:
        by_dataset[_SOURCE_DATASETS.get(dataset, dataset)].append(person)
    names = by_dataset.pop("folder", [])
    return {"seen": dict(by_dataset), "people_digest": compute_digest(sorted(set(names))) if names else None}


def describe_directory_split(store: Store, subjects: Collection[str]) -> dict[str, Any]:
    """Return a `training` entry that identifies `subjects` among all people of a user's directory.

    It has a digest of the sorted names and indices into them, so it contains no name.
    """
    people = sorted({sequence.person for sequence in store.sequences})
    indices = [index for index, person in enumerate(people) if person in subjects]
    return {"directory_split": {"digest": compute_digest(people), "subject_indices": indices}}


def find_training_subjects(metadata: dict[str, Any], dataset: str, people: Iterable[str]) -> list[str]:
    """Return, sorted, those `people` of `dataset` that the model with `metadata` trained on.

    The training subjects of its initial weights and of its distillation teachers count too.
    """
    people = sorted(set(people))
    subjects: set[str] = set()
    for training in _iter_training_runs(metadata):
        if training.get("people_digest") == compute_digest(people):
            return people
        if (split := training.get("directory_split", {})).get("digest") == compute_digest(people):
            subjects.update(people[index] for index in split["subject_indices"])
        subjects.update(training.get("seen", {}).get(_SOURCE_DATASETS.get(dataset, dataset), []))
    return [person for person in people if person in subjects]


def find_store_subjects(metadata: dict[str, Any], store: Store) -> set[str]:
    """Return the people of `store`, in either split, that the model with `metadata` trained on."""
    groups = (
        [sequence.person for sequence in store.sequences if sequence.split in splits]
        for splits in (["train"], ["test"], ["train", "test"])
    )
    return {person for group in groups for person in find_training_subjects(metadata, store.dataset, group)}


def has_unlisted_subjects(metadata: dict[str, Any]) -> bool:
    """Return whether the model with `metadata` trained on a user's directory, whose names it omits."""
    return any(training.get("people_digest") for training in _iter_training_runs(metadata))


def _iter_training_runs(metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending_runs = [metadata.get("training")]
    while pending_runs:
        training = pending_runs.pop() or {}
        yield training
        pending_runs += filter(None, [training.get("started_from"), *training.get("taught_by", [])])
