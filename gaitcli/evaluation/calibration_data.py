"""Selects and embeds the recordings that calibration uses, grouped by camera."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gaitcli.datasets.store import Store
from gaitcli.errors import GaitError
from gaitcli.evaluation.recordings import embed_recording, list_recordings
from gaitcli.evaluation.subject_overlap import find_training_subjects
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe

MAX_PEOPLE, MAX_RECORDINGS_PER_PERSON, MAX_CAMERAS = 200, 40, 4
MIN_PEOPLE_PER_CAMERA = 6


@dataclass(frozen=True, kw_only=True, eq=False)
class CameraGroup:
    """The recordings of one camera. Impostors on the enrolment camera are the worst and the usual case.

    Attributes:
        dataset: The data set's name.
        people: The person in each recording.
        full_probes: The probe of each whole recording.
        short_probes: The probe of each recording's first second. A corrupted group may have none.
        is_corrupted: Whether one corruption was applied to all the recordings.
    """

    dataset: str
    people: list[str]
    full_probes: list[Probe]
    short_probes: list[Probe]
    is_corrupted: bool = False


def load_camera_groups(
    model: GaitModel,
    store: Store,
    segmenter_type: str,
    max_people: int = MAX_PEOPLE,
    patterns: Sequence[str] = ("*",),
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> list[CameraGroup]:
    """Embed the test people who have at least two recordings and are not among the model's training subjects.

    Args:
        model: The gait model.
        store: The prepared data set.
        segmenter_type: The segmenter type that is being calibrated.
        max_people: The maximum number of people.
        patterns: Glob patterns for the recording names.
        progress: Called with the embedded and total recording counts.

    Returns:
        One group for each camera. Cameras with fewer than `MIN_PEOPLE_PER_CAMERA` people share a group.

    Raises:
        GaitError: The model trained on all the test people.
    """
    by_person = defaultdict(list)
    for metadata in list_recordings(store, patterns):
        by_person[metadata.person].append(metadata)
    overlap = find_training_subjects(model.metadata, store.dataset, by_person)
    if overlap and len(overlap) == len(by_person):
        raise GaitError(
            "the model was trained on these people, so thresholds fitted on them would accept impostors: "
            "calibrate on other people"
        )
    eligible = [group for person, group in by_person.items() if person not in overlap and len(group) >= 2]
    eligible = eligible[:max_people]
    # Drop whole cameras first, so that each remaining camera has several recordings of a person.
    cameras = sorted({metadata.camera for group in eligible for metadata in group})
    if max(map(len, eligible), default=0) > MAX_RECORDINGS_PER_PERSON:
        cameras = cameras[:: math.ceil(len(cameras) / MAX_CAMERAS)]
    selected = []
    for group in eligible:
        selected += [metadata for metadata in group if metadata.camera in cameras][:MAX_RECORDINGS_PER_PERSON]

    by_camera = defaultdict(list)
    for completed, metadata in enumerate(selected):
        progress(completed, len(selected))
        if (recording := embed_recording(store, metadata, model, segmenter_type=segmenter_type)).walks:
            short_probe = recording.embed_first_second(model)
            by_camera[metadata.camera].append((metadata.person, recording.probe, short_probe))
    # If few people share a camera name, the file names probably do not identify the camera.
    person_counts = {camera: len({row[0] for row in rows}) for camera, rows in by_camera.items()}
    for camera in (camera for camera, count in person_counts.items() if count < MIN_PEOPLE_PER_CAMERA):
        rows = by_camera.pop(camera)
        by_camera[""] += rows
    columns = (map(list, zip(*rows, strict=True)) for rows in by_camera.values())
    return [
        CameraGroup(dataset=store.dataset, people=people, full_probes=full, short_probes=short)
        for people, full, short in columns
    ]
