"""Converts a store's recordings to probes, with the quality checks and pooling that identification uses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from gaitcli.datasets.store import Store
from gaitcli.perception.silhouettes.mask_directory import build_track, iter_mask_samples
from gaitcli.perception.silhouettes.quality import SilhouetteSample
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe
from gaitcli.walk import FPS, USER_MASK_TYPE, Walk

Corruption = Callable[[np.ndarray], Iterable[np.ndarray]]  # Maps aligned silhouettes to unaligned masks.


@dataclass(frozen=True, kw_only=True)
class RecordingMetadata:
    """One video file or data set sequence, which perception may have split into several walks.

    Attributes:
        person: The person's name.
        name: The stem of a user's file, such as `d1-3`, or `CONDITION/VIEW`, such as `nm-01/090`.
        camera: The view, or the stem without its trailing number.
        sequence_indices: The indices of its walks in the store.
    """

    person: str
    name: str
    camera: str
    sequence_indices: list[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddedRecording:
    """A recording's usable walks and their embeddings.

    Attributes:
        metadata: Identifies the recording.
        walks: The walks that passed the quality checks.
        embeddings: [walks, dimensions].
        segmenter_type: Selects the calibration.
        perturbed_embeddings: As in `Probe`. They are reused for probes that are made from part of a walk.
        rejection_reason: Why `walks` is empty, or None.
    """

    metadata: RecordingMetadata
    walks: list[Walk]
    embeddings: np.ndarray
    segmenter_type: str
    perturbed_embeddings: np.ndarray | None
    rejection_reason: str | None = None

    @cached_property
    def probe(self) -> Probe:
        """The probe of all the walks."""
        return Probe.from_walks(self.walks, self.embeddings, self.segmenter_type, self.perturbed_embeddings)

    def embed_excerpt(self, excerpt: Walk, model: GaitModel, queried_seconds: float = 0.0) -> Probe:
        """Return the probe of `excerpt`, a part of this recording. `queried_seconds` is as in `Probe`."""
        embeddings = model.embed_walks([excerpt])
        return Probe.from_walks(
            [excerpt], embeddings, self.segmenter_type, self.perturbed_embeddings, queried_seconds
        )

    def embed_first_second(self, model: GaitModel) -> Probe:
        """Return the probe of the first second of the first walk."""
        return self.embed_excerpt(self.walks[0].select_frames(slice(FPS)), model)


def list_recordings(store: Store, patterns: Sequence[str] = ("*",)) -> list[RecordingMetadata]:
    """List the test recordings whose names match `patterns`. A store without a test split is used whole."""
    split = "test" if any(sequence.split == "test" for sequence in store.sequences) else "train"
    indices_by_recording = defaultdict(list)
    for index, sequence in enumerate(store.sequences):
        view = sequence.view.partition("#")[0]
        if store.dataset == "folder" and view == "walk":
            name = re.sub(r"\.\w{2,5}$", "", sequence.condition)
            camera = re.sub(r"[-_ ]*\d+$", "", name)
        else:
            name = f"{sequence.condition}/{view}"
            camera = view if view.isdigit() else sequence.condition.partition("_")[0]
        if sequence.split == split and matches_any_pattern(name, patterns):
            indices_by_recording[sequence.person, sequence.condition, name, camera].append(index)
    return [
        RecordingMetadata(person=person, name=name, camera=camera, sequence_indices=indices)
        for (person, _, name, camera), indices in indices_by_recording.items()
    ]


def matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` matches one of the case-sensitive glob `patterns`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def embed_recording(
    store: Store,
    metadata: RecordingMetadata,
    model: GaitModel,
    corruption: Corruption | None = None,
    segmenter_type: str | None = None,
) -> EmbeddedRecording:
    """Load a recording, apply the quality checks and embed the walks that pass.

    Args:
        store: The store that contains the recording.
        metadata: The recording.
        model: The gait model.
        corruption: Applied to the silhouettes before the quality checks.
        segmenter_type: The type to assume if the store does not name one. `USER_MASK_TYPE` always applies,
            and discards the keypoints.

    Returns:
        The embedded recording, which has no walks if all were rejected.
    """
    walks, rejection_reason = [store.load_walk(index) for index in metadata.sequence_indices], None
    if segmenter_type == USER_MASK_TYPE or store.dataset != "folder" or walks[0].keypoints is None:
        walks, segmenter_type = [Walk(walk.silhouettes) for walk in walks], USER_MASK_TYPE
    else:
        segmenter_type = store.segmenter or segmenter_type or USER_MASK_TYPE
    if corruption or store.dataset != "folder":  # A user's recordings were checked during preparation.
        tracks = [build_track(_iter_samples(walk, corruption)) for walk in walks]
        walks, rejection_reason = [walk for track in tracks for walk in track.walks], tracks[0].reason
    return EmbeddedRecording(
        metadata=metadata,
        walks=walks,
        embeddings=model.embed_walks(walks) if walks else np.empty((0, 0), np.float32),
        segmenter_type=segmenter_type,
        perturbed_embeddings=model.embed_perturbed_walks(walks) if walks else None,
        rejection_reason=None if walks else str(rejection_reason),
    )


def _iter_samples(walk: Walk, corruption: Corruption | None) -> Iterable[SilhouetteSample]:
    if corruption:
        return iter_mask_samples(corruption(walk.silhouettes), FPS, cropped=True)
    return (
        SilhouetteSample(time=index / FPS, box=np.zeros(4), silhouette=silhouette, has_position=False)
        for index, silhouette in enumerate(walk.silhouettes)
    )
