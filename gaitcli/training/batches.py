"""PxK batch sampling. A batch depends only on the seed and the step, so a resumed run gets the same ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gaitcli.datasets.partition import read_partition
from gaitcli.datasets.store import Store
from gaitcli.errors import UsageError
from gaitcli.synthetic.population import CapturePrior
from gaitcli.synthetic.scene import Scene, sample_scene
from gaitcli.training.geometric_augmentation import WARP_SIZE, get_speed_factors, sample_warp_parameters
from gaitcli.training.recipe import Recipe, locate_partition
from gaitcli.walk import FPS, JOINT_COUNT, SILHOUETTE_SIZE


class Batch(NamedTuple):
    """Stored walks, then synthetic ones, grouped by person. All clips have the recipe's maximum length."""

    silhouettes: Tensor  # uint8 [stored walks, frames, 64, 64]
    keypoints: Tensor  # [stored walks, frames, 17, 3]; zeros where the store has none
    warps: Tensor  # [stored walks, WARP_SIZE]; zeros for an unwarped person
    scene: Scene | list[Tensor]  # empty if there are no synthetic walks
    labels: Tensor  # [walks]
    order: Tensor  # [walks]; walk `order[i]` is truncated to `BatchDataset.clip_lengths[i]`


def _sample_clip_times(length: int, count: int, wild: bool, rng: np.random.Generator) -> np.ndarray:
    """Return frame times [count, length]. `wild` randomizes the speed and repeats frames of some clips."""
    times = np.tile(np.arange(length, dtype=float), (count, 1))
    if not wild:
        return times
    repeats = np.where(rng.random((count, 1)) < 0.08, rng.uniform(1, 2.5, (count, 1)), 1)
    return np.floor(times / repeats) * repeats * np.exp(rng.normal(0, 0.04, (count, 1)))


class TrainingPerson(NamedTuple):
    """A person of a store's training split."""

    store: Store
    name: str
    spans: np.ndarray  # [sequences, 2]: first frame and length
    weight: float  # relative sampling probability


class BatchDataset(Dataset):
    """Maps a step number to its `Batch`. Class labels number real people, warped copies, synthetic people.

    Args:
        store: The main dataset.
        recipe: Batch shape, seed and composition.
        mixed: One store per entry of `recipe.mix`.
        prior: Captured people on which synthetic walkers are conditioned, or None.

    Raises:
        UsageError: The stores have fewer training people than one batch needs.
        GaitError: A partition file of `recipe.mix` is malformed.
    """

    def __init__(
        self, store: Store, recipe: Recipe, mixed: Sequence[Store] = (), prior: CapturePrior | None = None
    ) -> None:
        self.recipe, self.prior = recipe, prior
        self.people: list[TrainingPerson] = []
        if recipe.synthetic_share < 1:
            self.people += _list_training_people(store)
            for mixed_store, entry in zip(mixed, recipe.mix, strict=True):
                self.people += _list_training_people(mixed_store, entry.weight, entry.partition)
        self.stored_per_batch = recipe.people - recipe.synthetic_per_batch
        if len(self.people) < self.stored_per_batch:
            raise UsageError(
                f"a batch needs {self.stored_per_batch} people of {store.dataset}, which has "
                f"{len(self.people)} in its training split: use a smaller batch",
                parameters=("batch",),
            )
        self.stored_class_count = len(self.people) * (1 + recipe.warped_copies)
        self.class_count = self.stored_class_count + recipe.synthetic_people
        self.clip_lengths = recipe.clip_lengths
        person_weights = np.array([person.weight for person in self.people])
        self._probabilities = person_weights / person_weights.sum() if recipe.mix and self.people else None

    def __getitem__(self, step: int) -> Batch:
        recipe, rng = self.recipe, np.random.default_rng([self.recipe.seed, step])
        order = rng.permutation(len(self.clip_lengths))
        lengths = np.array(self.clip_lengths)[order.argsort()]
        times = _sample_clip_times(recipe.frames[1], len(order), recipe.augmentation == "wild", rng)

        classes = rng.choice(len(self.people), self.stored_per_batch, replace=False, p=self._probabilities)
        people = [self.people[index] for index in classes]
        spans = [
            span
            for person in people
            for span in rng.choice(person.spans, recipe.walks, len(person.spans) < recipe.walks)
        ]
        warps = np.zeros((len(spans), WARP_SIZE), np.float32)
        if recipe.warped_copies:
            copies = rng.integers(1, recipe.warped_copies + 1, len(classes))
            copies *= rng.integers(2, size=len(classes))  # half of the people stay unwarped, as copy 0
            classes = classes + copies * len(self.people)
            warps = (sample_warp_parameters(classes) * (copies > 0)[:, None]).repeat(recipe.walks, axis=0)
        first_frames, available = np.array(spans, int).reshape(-1, 2).T
        offsets = (times[: len(spans)] * get_speed_factors(warps)).round().astype(int)
        required = offsets[np.arange(len(spans)), lengths[: len(spans)] - 1] + 1
        # A sequence shorter than its clip starts at any frame and wraps around.
        start = rng.integers(np.where(available >= required, available - required + 1, available))
        frames = first_frames[:, None] + (start[:, None] + offsets) % available[:, None]
        silhouettes = np.empty((*frames.shape, SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.uint8)
        keypoints = np.empty((*frames.shape, JOINT_COUNT, 3), np.float32)
        for walk, clip in enumerate(frames):
            store = people[walk // recipe.walks].store
            silhouettes[walk], keypoints[walk] = store.silhouettes[clip], store.keypoints[clip]

        synthetic = rng.choice(recipe.synthetic_people, recipe.synthetic_per_batch, replace=False)
        walker_ids = synthetic.repeat(recipe.walks).tolist()
        seconds = times[len(spans) :] / FPS
        labels = np.concatenate([classes, self.stored_class_count + synthetic]).repeat(recipe.walks)
        return Batch(
            torch.from_numpy(silhouettes),
            torch.from_numpy(keypoints),
            torch.from_numpy(warps),
            sample_scene(walker_ids, seconds, rng, self.prior, recipe.door_view_share) if walker_ids else [],
            torch.from_numpy(labels),
            torch.from_numpy(order),
        )


def _list_training_people(store: Store, weight: float = 1.0, partition: str = "") -> list[TrainingPerson]:
    """List the training people of `store`. `partition`, as in `MixedDataset`, overrides the store's split."""
    splits = read_partition(locate_partition(partition)).splits if partition else None
    spans = defaultdict(list)
    for sequence in store.sequences:
        split = sequence.split if splits is None else splits.get(sequence.person)
        if split == "train":
            spans[sequence.person].append((sequence.first_frame, sequence.length))
    if partition and not spans:
        raise UsageError(f"[[mix]] partition '{partition}' has no person of {store.dataset} in TRAIN_SET")
    return [TrainingPerson(store, name, np.array(rows), weight) for name, rows in spans.items()]
