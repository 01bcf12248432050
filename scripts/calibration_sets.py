"""The recordings on which the shipped models' thresholds are fitted and evaluated."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from gaitcli import Gait
from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets.source import LoadedWalks, RecordingSource
from gaitcli.datasets.store import Store
from gaitcli.datasets.writer import write_store
from gaitcli.evaluation.calibration_data import MIN_PEOPLE_PER_CAMERA, CameraGroup, load_camera_groups
from gaitcli.evaluation.corruptions import TUNING_CORRUPTIONS
from gaitcli.evaluation.open_set_report import embed_corrupted
from gaitcli.evaluation.recordings import (
    EmbeddedRecording,
    RecordingMetadata,
    embed_recording,
    list_recordings,
)
from gaitcli.evaluation.subject_overlap import find_training_subjects
from gaitcli.perception.boxes import compute_iou, interpolate_boxes
from gaitcli.perception.results import Track
from gaitcli.recognition.embed import GaitModel
from gaitcli.walk import FPS, Walk

PATTERNS = {
    "casia-b": [f"nm-0[1256]/{view}" for view in ("000", "090", "180")],
    "casia-c": ["fn-0[012]/*", "f[bqs]-00/*"],
}
CORRUPTED_PATTERNS = {"casia-b": ["nm-0[15]/090"], "kth": ["d1-[12]"]}
FIRST_PERSON = {"casia-b": 75, "casia-c": 121}  # Earlier people are for training.
PASSERSBY = range(41, 61)  # Of CASIA-C.
PETS_FPS, PETS_EXCERPT_FRAMES = 10, 55
MIN_LABEL_IOU, MIN_LABEL_PURITY = 0.3, 0.9


class CachingGaitModel(GaitModel):
    """A model that caches each walk's embedding in `cache_directory`, so that a second run takes seconds."""

    def __init__(self, name: str, cache_directory: Path) -> None:
        super().__init__(name)
        cache_directory.mkdir(parents=True, exist_ok=True)
        self._cache_path = cache_directory / f"{self.hash}.npz"
        stored = np.load(self._cache_path) if self._cache_path.exists() else {"keys": [], "vectors": []}
        self._cache = dict(zip(stored["keys"], stored["vectors"], strict=True))

    def embed_walks(self, walks: Sequence[Walk]) -> np.ndarray:
        keys = [self._hash_walk(walk) for walk in walks]
        for key, walk in zip(keys, walks, strict=True):
            if key not in self._cache:
                self._cache[key] = super().embed_walks([walk])[0]
        return np.stack([self._cache[key] for key in keys])

    def _hash_walk(self, walk: Walk) -> str:
        uses_keypoints = self.metadata["uses_keypoints"] and walk.keypoints is not None
        content = walk.silhouettes.tobytes() + (walk.keypoints.tobytes() if uses_keypoints else b"")
        return hashlib.sha256(content).hexdigest()[:24]

    def save_cache(self) -> None:
        np.savez(self._cache_path, keys=list(self._cache), vectors=list(self._cache.values()))


class CalibrationSets:
    """The people whom `model` did not train on, from each data set.

    Args:
        model: The gait model.
        data: Contains casia-b, casia-c, tum-iitkgp and tracking, which has PETS09 and its labels.
        kth: Contains PERSON/d1-1.mp4 and so on, or is their store.
        pets_directory: Where to write the store of PETS09.
    """

    def __init__(self, model: GaitModel, data: Path, kth: Path, pets_directory: Path) -> None:
        self.model, self._data = model, data
        self.stores = {
            "kth": prepare_dataset("folder", kth, device="cpu"),
            "pets09": prepare_pets(data / "tracking", pets_directory),
        }
        for name in ("casia-b", "casia-c", "tum-iitkgp"):
            self.stores[name] = self._open_people(name, range(FIRST_PERSON.get(name, 0), 1000))

    def _open_people(self, name: str, numbers: range) -> Store:
        """Open the data set `name` with those of the people `numbers` who are unseen as its test split."""
        store = prepare_dataset(name, self._data / name)
        seen = find_training_subjects(self.model.metadata, name, {item.person for item in store.sequences})
        store.sequences = [
            sequence._replace(split="test")
            for sequence in store.sequences
            if int(sequence.person) in numbers and sequence.person not in seen
        ]
        return store

    def list_recordings(self, name: str, patterns: Sequence[str]) -> list[RecordingMetadata]:
        """Return the recordings of the data set `name` that match both `patterns` and its `PATTERNS`."""
        eligible = list_recordings(self.stores[name], PATTERNS.get(name, ["*"]))
        return [item for item in list_recordings(self.stores[name], patterns) if item in eligible]

    def load_groups(self, name: str, segmenter_type: str, store: Store | None = None) -> list[CameraGroup]:
        """Return the camera groups of the data set `name`, or of `store`, another version of it."""
        if not (store := store or self.stores[name]).sequences:
            return []
        groups = load_camera_groups(self.model, store, segmenter_type, patterns=PATTERNS.get(name, ["*"]))
        return [replace(group, dataset=name) for group in groups]

    @cached_property
    def corrupted_sets(self) -> dict[str, dict[str, list[EmbeddedRecording]]]:
        """The side views of `CORRUPTED_PATTERNS`, by data set and corruption."""
        return {
            name: dict(embed_corrupted(self.stores[name], self.list_recordings(name, patterns), self.model))
            for name, patterns in CORRUPTED_PATTERNS.items()
        }

    def iter_corrupted_groups(self) -> Iterator[CameraGroup]:
        """Yield a group for each of `TUNING_CORRUPTIONS` under which enough people have a usable walk."""
        for name, corruption in product(CORRUPTED_PATTERNS, TUNING_CORRUPTIONS):
            usable = [recording for recording in self.corrupted_sets[name][corruption] if recording.walks]
            people, probes = [item.metadata.person for item in usable], [item.probe for item in usable]
            if len(set(people)) >= MIN_PEOPLE_PER_CAMERA:
                yield CameraGroup(
                    dataset=name, people=people, full_probes=probes, short_probes=[], is_corrupted=True
                )

    def embed_passersby(self) -> list[EmbeddedRecording]:
        """Return one usable recording of each of `PASSERSBY`."""
        store = self._open_people("casia-c", PASSERSBY)
        recordings = (
            embed_recording(store, item, self.model) for item in list_recordings(store, ["fn-00/*"])
        )
        return [recording for recording in recordings if recording.walks]


def prepare_pets(directory: Path, store_directory: Path) -> Store:
    """Write a store of excerpts from PETS09's tracks, each attributed to a ground-truth identity.

    An actor who returns gets a new identity, so only identities that are in view together are certainly
    different people. Each such set is stored as a camera of its own: `cast1-00`, `cast1-01` and so on.
    """
    labels = np.loadtxt(directory / "pets09-s2l1.gt.txt", delimiter=",")[:, :6]
    labels[:, 4:] += labels[:, 2:4]
    extractor = Gait(device="cpu").context.walk_extractor
    tracks = extractor.extract_from_video(directory / "pets09-s2l1.avi").tracks
    excerpts = sorted(
        (item for track in tracks for item in _label_excerpts(track, labels)), key=lambda x: x[0]
    )
    sources = [
        RecordingSource(
            person=str(identity),
            condition=f"cast{number}-{index:02d}.avi",
            view="walk",
            load_walks=partial(LoadedWalks, [walk]),
            fingerprint=hashlib.sha256(walk.silhouettes.tobytes()).hexdigest(),
        )
        for number, identities in enumerate(_find_concurrent_identities(labels), 1)
        for identity in identities
        for index, walk in enumerate(walk for _, label, walk in excerpts if label == identity)
    ]
    return write_store(store_directory, "folder", sources, segmenter=extractor.segmenter_type)


def _label_excerpts(track: Track, labels: np.ndarray) -> Iterator[tuple[float, int, Walk]]:
    """Yield the start, the identity and the frames of each excerpt of `track` that shows one identity."""
    for start, walk in zip(track.walk_starts, track.walks, strict=True):
        times, identities = start + np.arange(len(walk)) / FPS, []
        for time, box in zip(times, interpolate_boxes(track.path, times), strict=True):
            present = labels[labels[:, 0] == min(int((time + 0.5 / FPS) * PETS_FPS) + 1, labels[:, 0].max())]
            overlaps = compute_iou(box, present[:, 2:])
            identities.append(int(present[overlaps.argmax(), 1]) if overlaps.max() > MIN_LABEL_IOU else 0)
        for frames in np.array_split(np.arange(len(walk)), max(round(len(walk) / PETS_EXCERPT_FRAMES), 1)):
            counts = np.bincount(np.array(identities)[frames])
            if counts.max() >= MIN_LABEL_PURITY * len(frames):
                yield times[frames[0]], int(counts.argmax()), walk.select_frames(frames)


def _find_concurrent_identities(labels: np.ndarray) -> Iterator[list[int]]:
    """Yield disjoint lists of identities that share a frame, largest first, while they are large enough."""
    while len(labels):
        frame = np.bincount(labels[:, 0].astype(int)).argmax()
        if len(identities := labels[labels[:, 0] == frame, 1].astype(int).tolist()) < MIN_PEOPLE_PER_CAMERA:
            return
        yield identities
        labels = labels[~np.isin(labels[:, 1], identities)]
