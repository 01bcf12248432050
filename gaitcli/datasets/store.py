"""A prepared data set: two flat, memory-mapped files of frames, and a JSON index of their sequences."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gaitcli.errors import GaitError
from gaitcli.walk import JOINT_COUNT, SILHOUETTE_SIZE, Walk

FORMAT_VERSION = 1
INDEX_FILE = "store.json"
SILHOUETTES_FILE = "silhouettes.u8"
KEYPOINTS_FILE = "keypoints.f32"
CONTACT_SHEET_FILE = "contact-sheet.png"
BYTES_PER_FRAME = {SILHOUETTES_FILE: SILHOUETTE_SIZE**2, KEYPOINTS_FILE: JOINT_COUNT * 3 * 4}

# A note is stored as "LABEL: DETAILS". These labels identify the notes on excluded data in existing stores,
# so they are part of the format and must not be reworded.
NO_WALKS_LABEL = "recordings with nothing usable"
UNREADABLE_RECORDINGS_LABEL = "unreadable recordings, left out"
UNREADABLE_MASKS_LABEL = "unreadable mask images, dropped"
CONCURRENT_WALKERS_LABEL = "videos left out, as several people walk in them at once"
_EXCLUSION_LABELS = (
    NO_WALKS_LABEL,
    UNREADABLE_RECORDINGS_LABEL,
    UNREADABLE_MASKS_LABEL,
    CONCURRENT_WALKERS_LABEL,
)


class StoredSequence(NamedTuple):
    """One row of the index. `person`, `condition`, `view` and `split` are as in `RecordingSource`."""

    person: str
    condition: str
    view: str
    split: str
    first_frame: int  # offset in the store's arrays
    length: int  # frames
    has_keypoints: bool
    probe: bool = False  # only Gait3D lists its probes individually


class Store:
    """A read-only view of the store in `directory`.

    Attributes:
        dataset: The data set's name.
        notes: Messages about data that was missing, dropped or estimated during preparation.
        poses_aligned: False if the poses show the same walks as the silhouettes at different instants,
            which suits GaitRef but not HiH-M.
        segmenter: The type of segmenter that processed the videos, if there were any.
        sequences: The index, sorted by name regardless of the order of the frames.
        silhouettes: Memory-mapped uint8 [frames, 64, 64], as in a `Walk`.
        keypoints: Memory-mapped float32 [frames, 17, 3]. Zero for a sequence without keypoints.

    Raises:
        GaitError: The store is incomplete, corrupt or of a newer format.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory = Path(directory)
        try:
            index = json.loads((directory / INDEX_FILE).read_text(encoding="utf-8"))
            if index["format"] > FORMAT_VERSION:
                raise GaitError(f"{directory} was prepared by a later release of gait; upgrade to read it")
            self.dataset: str = index["dataset"]
            self.notes: list[str] = index["notes"]
            self.poses_aligned: bool = index["poses_aligned"]
            self.segmenter: str | None = index.get("segmenter")
            self.sequences = [StoredSequence(*row) for row in index["sequences"]]
            frame_count = max(sequence.first_frame + sequence.length for sequence in self.sequences)
            silhouettes_shape = (frame_count, SILHOUETTE_SIZE, SILHOUETTE_SIZE)
            keypoints_shape = (frame_count, JOINT_COUNT, 3)
            self.silhouettes = np.memmap(directory / SILHOUETTES_FILE, np.uint8, "r", shape=silhouettes_shape)
            self.keypoints = np.memmap(directory / KEYPOINTS_FILE, np.float32, "r", shape=keypoints_shape)
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise GaitError(f"{directory} is not a complete store ({error})", operation="prepare") from error

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Pickle only the path, so that a loader process maps the files instead of receiving a copy."""
        return Store, (self.directory,)

    @property
    def exclusion_notes(self) -> list[str]:
        """The notes on unreadable or unusable data, which no evaluation metric includes."""
        return [note for note in self.notes if note.startswith(_EXCLUSION_LABELS)]

    def exclude_people(self, people: Collection[str]) -> Store:
        """Return another view of this store, without the sequences of `people`."""
        subset = Store(self.directory)
        subset.sequences = [sequence for sequence in self.sequences if sequence.person not in people]
        return subset

    def select_test_split(self, sequences: Collection[StoredSequence]) -> Store:
        """Return another view of this store, which has only `sequences`, all in the test split."""
        subset = Store(self.directory)
        subset.sequences = [entry._replace(split="test") for entry in self.sequences if entry in sequences]
        return subset

    def hold_out_people(self, people: Collection[str]) -> Store:
        """Return another view of this store, in which `people` are in the test split."""
        view = Store(self.directory)
        view.sequences = [
            entry._replace(split="test") if entry.person in people else entry for entry in self.sequences
        ]
        return view

    def load_walk(self, index: int) -> Walk:
        """Return an in-memory copy of `sequences[index]`."""
        sequence = self.sequences[index]
        frames = slice(sequence.first_frame, sequence.first_frame + sequence.length)
        keypoints = np.array(self.keypoints[frames]) if sequence.has_keypoints else None
        return Walk(np.array(self.silhouettes[frames]), keypoints)

    def count_by_split(self) -> dict[str, dict[str, int]]:
        """Return the numbers of people, sequences, frames and sequences with poses, for each split."""
        counts = {}
        for split in ("train", "test"):
            sequences = [sequence for sequence in self.sequences if sequence.split == split]
            counts[split] = {
                "people": len({sequence.person for sequence in sequences}),
                "sequences": len(sequences),
                "frames": sum(sequence.length for sequence in sequences),
                "sequences_with_poses": sum(sequence.has_keypoints for sequence in sequences),
            }
        return counts
