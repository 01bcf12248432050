"""Holds people of a user's directory out of fine-tuning, so that the model can be calibrated on them."""

from collections import Counter

from gaitcli.datasets.store import Store
from gaitcli.errors import GaitError
from gaitcli.evaluation.calibration import MIN_PEOPLE, MIN_RECORDINGS_PER_PERSON
from gaitcli.evaluation.calibration_data import MAX_RECORDINGS_PER_PERSON
from gaitcli.evaluation.recordings import list_recordings
from gaitcli.evaluation.subject_overlap import find_store_subjects, has_unlisted_subjects
from gaitcli.zoo.modelfile import Metadata

MIN_RECORDINGS = MIN_PEOPLE * MIN_RECORDINGS_PER_PERSON


def select_holdout_people(store: Store, source_models: list[Metadata], people_per_batch: int) -> list[str]:
    """Return the fewest people of `store` that calibration needs. The result is deterministic.

    Args:
        store: A directory's store without a test split.
        source_models: The metadata of the initial model and the teachers, whose subjects are not eligible.
        people_per_batch: The number of people of `store` in a batch.

    Raises:
        GaitError: Too few people are eligible, or fewer would remain than are held out or than a batch needs.
    """
    subjects: set[str] = set()
    for metadata in source_models:
        if not (overlap := find_store_subjects(metadata, store)) and has_unlisted_subjects(metadata):
            raise GaitError(
                "the initial model or a teacher trained on a directory that may have these people"
            )
        subjects |= overlap
    recording_counts = Counter(recording.person for recording in list_recordings(store))
    people, recording_count = [], 0
    for person, count in recording_counts.most_common():
        if count >= 2 and person not in subjects:
            people.append(person)
            recording_count += min(count, MAX_RECORDINGS_PER_PERSON)
        if len(people) >= MIN_PEOPLE and recording_count >= MIN_RECORDINGS:
            break
    else:
        raise GaitError(
            f"calibration needs {MIN_PEOPLE} unseen people with {MIN_RECORDINGS} recordings, at least two of "
            f"each; got {len(people)} such people with {recording_count}"
        )
    remaining_count, required_count = len(recording_counts) - len(people), max(len(people), people_per_batch)
    if remaining_count < required_count:
        raise GaitError(
            f"holding out {len(people)} people would leave {remaining_count} for training, "
            f"which needs {required_count}"
        )
    return sorted(people)
