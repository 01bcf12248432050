"""Locating a published data set under a root directory, and validating that it contains silhouettes."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from gaitcli.datasets import layouts
from gaitcli.datasets.layouts import LAYOUTS, SequenceLocation, list_subdirectories
from gaitcli.datasets.poses import read_gaitgraph
from gaitcli.datasets.sequence_loader import list_pickles, load_sequence
from gaitcli.datasets.source import RecordingSource, format_examples
from gaitcli.errors import InputError, UsageError
from gaitcli.perception.silhouettes.masks import is_mask
from gaitcli.video.images import read_image
from gaitcli.video.inputs import list_images
from gaitcli.walk import SILHOUETTE_SIZE

LOADER_VERSION = 2  # increment when the same files would load differently, so that stores are rebuilt

VALIDATION_SAMPLE_SIZE = 12  # sequences; real sets contain some bad ones, so a majority must fail
MIN_FOREGROUND_FRACTION, MAX_FOREGROUND_FRACTION = 0.03, 0.5  # of an aligned silhouette
HEAD_ROW_COUNT = 6
MAX_HEAD_STD = 5.5  # horizontal standard deviation in pixels; a bare head has about 2


def find_sources(dataset: str, root: Path, poses: Path | None) -> tuple[list[RecordingSource], list[str]]:
    """Find the sequences of a published data set.

    Args:
        dataset: A key of `LAYOUTS`.
        root: The data set's directory, or its parent.
        poses: A directory tree of poses, GaitGraph's CSV file for CASIA-B, or None to search near `root`.

    Returns:
        The sequences, and notes on missing people and on the poses used.

    Raises:
        UsageError: `root` does not contain exactly one copy, or `poses` is a file for another data set.
    """
    layout = LAYOUTS[dataset]
    locations = _locate_sequences(dataset, root)
    notes = []
    person_count = len({location.person for location in locations} - {layouts.GREW_PROBE})
    if person_count < layout.person_count:
        notes.append(
            f"a partial copy: {person_count:,} of {layout.person_count:,} people were found and "
            f"{layout.person_count - person_count:,} are missing, so figures are not comparable with "
            "published ones"
        )
    if poses is None:
        candidates = (parent / name for name in layout.pose_directories for parent in (root, root.parent))
        poses = next(filter(Path.is_dir, candidates), None)
    video_poses: dict[str, np.ndarray] = {}
    if poses and poses.is_file():
        if dataset != "casia-b":
            message = f"poses must be a directory for {dataset}; only casia-b has its poses in one file"
            raise UsageError(message, parameters=("poses",))
        video_poses, malformed_lines = read_gaitgraph(poses)
        if malformed_lines:
            examples = format_examples([str(line) for line in malformed_lines])
            notes.append(f"malformed lines in {poses.name}, skipped: {len(malformed_lines):,} ({examples})")
    if poses:
        notes.append(f"poses are read from {poses.name}")
    if dataset == "grew" and list_subdirectories(root, "distractors?"):
        notes.append("GREW's distractors are not used")

    sources = []
    for location in locations:
        person, condition, view, directory = location
        pose_directory = layouts.find_pose_directory(poses, location) if poses and not video_poses else None
        keypoints = video_poses.get(f"{person}-{condition}-{view}")
        fingerprints = [_compute_fingerprint(path) for path in (directory, pose_directory) if path]
        if keypoints is not None:
            fingerprints.append(hashlib.sha256(keypoints.tobytes()).hexdigest())
        source = RecordingSource(
            person=person,
            condition=condition,
            view=view,
            load_walks=partial(load_sequence, directory, pose_directory, keypoints, layout.aligned_images),
            fingerprint=" ".join([str(LOADER_VERSION), *fingerprints]),
            split=layout.get_split(person),
        )
        sources.append(source)
    return sources, notes


def _compute_fingerprint(directory: Path) -> str:
    """Return a string that changes when a frame is added or removed, or a pickle is rewritten.

    Images are too numerous to stat, so an image edited in place is not detected.
    """
    try:
        with os.scandir(directory) as entries:
            stats = [entry.stat() for entry in islice(entries, 8) if entry.name.endswith(".pkl")]
        return " ".join(sorted(f"{stat.st_size}:{stat.st_mtime_ns}" for stat in [directory.stat(), *stats]))
    except OSError:
        return ""  # loading the sequence reports the error


def _locate_sequences(dataset: str, root: Path) -> list[SequenceLocation]:
    """Search `root` and then its subdirectories, because an archive usually unpacks into one."""
    layout = LAYOUTS[dataset]
    candidates = {root: list(layout.find_sequences(root))}
    if not candidates[root]:
        nested = {path: list(layout.find_sequences(path)) for path in list_subdirectories(root)}
        candidates = {path: locations for path, locations in nested.items() if _has_images(locations)}
    defects = {path: _find_majority_defect(candidates[path], layout.aligned_images) for path in candidates}
    copies = [directory for directory, defect in defects.items() if not defect]
    if len(copies) == 1:
        return candidates[copies[0]]
    if copies:
        names = format_examples([directory.name for directory in copies])
        raise UsageError(f"{root} contains several copies ({names}); set root to one", parameters=("root",))
    if defects:
        raise UsageError(f"{root} contains no silhouettes of people: {next(iter(defects.values()))}")
    problem = f"contains no {dataset} sequences" if root.is_dir() else "is not a directory"
    raise UsageError(
        f"{root} {problem}. Expected, with all archives unpacked: {layout.example}, or OpenGait's "
        f"{layout.pickled_example}. Apply for the data at {layout.provider}"
    )


def _has_images(locations: list[SequenceLocation]) -> bool:
    """Distinguish a tree of images from a tree of poses, which has the same directory structure."""
    for location in locations[:: max(len(locations) // 4, 1)]:
        with suppress(InputError):
            if list_images(location.directory) or load_sequence(location.directory).walks:
                return True
    return False


def _find_majority_defect(locations: Sequence[SequenceLocation], aligned: bool) -> str | None:
    """Return an example defect if most sampled `locations` are not human silhouettes, otherwise None."""
    results = []
    for index in np.unique(np.linspace(0, len(locations) - 1, VALIDATION_SAMPLE_SIZE).astype(int)):
        with suppress(InputError):  # the store writer reports unreadable and empty sequences
            results.append(_find_defect(locations[index].directory, aligned))
    defects = [defect for defect in results if defect]
    return defects[0] if len(defects) > len(results) / 2 else None


def _find_defect(directory: Path, aligned: bool) -> str | None:
    images = [] if list_pickles(directory) else list_images(directory)
    if images and not is_mask(read_image(middle_image := images[len(images) // 2])):
        return f"{middle_image} is a continuous-tone image, such as a photograph or optical flow"
    if not (walks := load_sequence(directory, aligned=aligned).walks):
        raise InputError(f"{directory} has no usable frames")
    silhouettes = walks[0].silhouettes
    if not is_mask(silhouettes[len(silhouettes) // 2]):
        return f"{directory} contains continuous-tone images, not masks"
    foreground = silhouettes > 127
    head_profile, columns = foreground[:, :HEAD_ROW_COUNT].sum(axis=1), np.arange(SILHOUETTE_SIZE)
    weights = head_profile / head_profile.sum(axis=1, keepdims=True).clip(1)
    head_std = np.sqrt((weights @ columns**2 - (weights @ columns) ** 2).clip(0))
    has_body_area = MIN_FOREGROUND_FRACTION < foreground.mean() < MAX_FOREGROUND_FRACTION
    if not has_body_area or not 0 < np.median(head_std) < MAX_HEAD_STD:
        return f"the masks in {directory} do not have the shape of an upright person"
    return None
