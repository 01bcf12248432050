"""Exhaustive gallery search in blocks of probes, and the rates that are computed from its results.

A mate is a gallery sequence of the probe's own person. All rates are percentages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

DISTANCES = ("euclidean", "cosine")
MAX_BLOCK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}  # Distances in memory at once, by device type.
MAX_CMC_RANK = 20
DET_FPIRS = np.geomspace(0.01, 100, 41)  # False positive identification rates of the DET curve.


@dataclass(frozen=True)
class RetrievalResults:
    """Arrays with one value for each probe.

    Attributes:
        label: The integer label of the probe's person.
        rank: The rank of the nearest mate, from 1. Infinite if the gallery has no mate.
        average_precision: The mean of the precision at each mate (AP).
        inverse_negative_penalty: The number of mates divided by the rank of the last mate (INP).
        mate_distance: The distance to the nearest mate.
        non_mate_distance: The distance to the nearest sequence of any other person.
        nearest_label: The label of the nearest gallery sequence.
    """

    label: np.ndarray
    rank: np.ndarray
    average_precision: np.ndarray
    inverse_negative_penalty: np.ndarray
    mate_distance: np.ndarray
    non_mate_distance: np.ndarray
    nearest_label: np.ndarray

    @property
    def has_mate(self) -> np.ndarray:
        """A mask of the probes whose person is in the gallery."""
        return np.isfinite(self.rank)

    def __getitem__(self, mask: np.ndarray) -> RetrievalResults:
        return RetrievalResults(*(getattr(self, field.name)[mask] for field in fields(self)))


def concatenate_results(blocks: list[RetrievalResults]) -> RetrievalResults:
    """Join the results of several `blocks` of probes, in order."""
    names = [field.name for field in fields(RetrievalResults)]
    return RetrievalResults(*(np.concatenate([getattr(block, name) for block in blocks]) for name in names))


class RetrievalGallery:
    """Gallery embeddings on a device. The distance between two embeddings is the mean over their parts.

    Args:
        embeddings: [sequences, parts, width]. Probes have the same layout.
        labels: [sequences], the integer label of each sequence's person.
        distance: One of `DISTANCES`.
        device: The torch device that computes the distances.
    """

    def __init__(self, embeddings: np.ndarray, labels: np.ndarray, distance: str, device: str) -> None:
        self.is_cosine = distance == "cosine"
        self.device = torch.device(device)
        self.labels = torch.as_tensor(labels, device=self.device)
        parts = self._upload_parts(embeddings)
        # Euclidean distances are translation invariant, and centring reduces float32 cancellation.
        self.origin = 0 if self.is_cosine else parts.mean(1, keepdim=True)
        self.parts = parts.sub_(self.origin)
        self.squared_norms = torch.linalg.vector_norm(self.parts, dim=2).square()

    def _upload_parts(self, embeddings: np.ndarray) -> Tensor:
        """Return a float32 copy [parts, sequences, width] on the device, normalized if `is_cosine`."""
        transposed = np.array(embeddings.transpose(1, 0, 2), np.float32, order="C")
        parts = torch.from_numpy(transposed).to(self.device)
        return torch.nn.functional.normalize(parts, dim=2, out=parts) if self.is_cosine else parts

    def iter_distances(self, probes: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block of `probes` as a slice, with its distances [block, gallery]."""
        block_size = max(1, MAX_BLOCK_ELEMENTS.get(self.device.type, 2**22) // len(self.labels))
        for start in range(0, len(probes), block_size):
            block = slice(start, start + block_size)
            parts = self._upload_parts(probes[block]).sub_(self.origin)
            total = parts.new_zeros(parts.shape[1], len(self.labels))
            squared = torch.empty_like(total)
            for probe, gallery, squared_norms in zip(parts, self.parts, self.squared_norms, strict=True):
                if self.is_cosine:
                    total.addmm_(probe, gallery.T, alpha=-1)
                else:
                    torch.add(probe.square().sum(1, keepdim=True), squared_norms, out=squared)
                    total += squared.addmm_(probe, gallery.T, alpha=-2).clamp_min_(0).sqrt_()
            yield block, total.div_(len(parts)).add_(self.is_cosine)

    def find_nearest(self, probes: np.ndarray, count: int) -> np.ndarray:
        """Return the indices [probes, count] of the nearest gallery sequences, in order of distance."""
        count = min(count, len(self.labels))
        blocks = [block.topk(count, largest=False).indices.cpu() for _, block in self.iter_distances(probes)]
        return torch.cat(blocks).numpy()

    def search_probes(
        self, probes: np.ndarray, labels: np.ndarray, recording_ids: np.ndarray | None = None
    ) -> RetrievalResults:
        """Rank the mates of each probe.

        Args:
            probes: [probes, parts, width].
            labels: [probes], the integer label of each probe's person.
            recording_ids: If provided, `probes` is the gallery itself, and each probe ignores the sequences
                that have its recording ID.

        Returns:
            The results, in the order of `probes`.
        """
        results = []
        for block, distances in self.iter_distances(probes):
            is_mate = torch.as_tensor(labels[block], device=self.device)[:, None] == self.labels
            if recording_ids is not None:
                excluded = torch.as_tensor(recording_ids[block, None] == recording_ids, device=self.device)
                distances.masked_fill_(excluded, torch.inf)
                is_mate &= ~excluded
            nearest_labels = self.labels[distances.argmin(1)].cpu().numpy()
            results.append(RetrievalResults(labels[block], *_rank_mates(distances, is_mate), nearest_labels))  # type: ignore[call-arg]
        return concatenate_results(results)


def _rank_mates(distances: Tensor, is_mate: Tensor) -> list[np.ndarray]:
    """Return the `RetrievalResults` fields from `rank` to `non_mate_distance`. Overwrites `distances`.

    Counting the non-mates ahead of each mate avoids sorting the gallery. A tie counts against the mate.
    """
    rows, columns = is_mate.nonzero(as_tuple=True)
    mate_counts = torch.bincount(rows, minlength=len(is_mate))
    mate_indices = torch.arange(len(rows), device=rows.device) - (mate_counts.cumsum(0) - mate_counts)[rows]
    mate_distances = distances.new_full((len(is_mate), max(1, int(mate_counts.max()))), torch.inf)
    mate_distances[rows, mate_indices] = distances[rows, columns]
    mate_distances = mate_distances.sort().values
    distances[rows, columns] = torch.inf

    if mate_distances.shape[1] == 1:
        non_mates_ahead = (distances <= mate_distances).sum(1, keepdim=True)
    else:
        mates_ahead = torch.searchsorted(mate_distances, distances)  # for each non-mate
        histogram = mates_ahead.new_zeros(len(is_mate), mate_distances.shape[1] + 1)
        histogram.scatter_add_(1, mates_ahead, histogram.new_ones(1).expand_as(is_mate))
        non_mates_ahead = histogram.cumsum(1)[:, :-1]
    ordinals = torch.arange(1, mate_distances.shape[1] + 1, device=mate_distances.device)
    ranks = torch.where(ordinals <= mate_counts[:, None], ordinals + non_mates_ahead, torch.inf)
    average_precision = (ordinals / ranks).sum(1) / mate_counts
    inverse_penalty = mate_counts / ranks.gather(1, (mate_counts[:, None] - 1).clamp_min(0))[:, 0]
    values = (ranks[:, 0], average_precision, inverse_penalty, mate_distances[:, 0], distances.amin(1))
    return [value.cpu().numpy().copy() for value in values]


def compute_cmc(results: RetrievalResults) -> list[float]:
    """Return the cumulative match characteristic of `results`, for ranks 1 to `MAX_CMC_RANK`."""
    return [float(100 * (results.rank <= rank).mean()) for rank in range(1, MAX_CMC_RANK + 1)]


def compute_fnir(results: RetrievalResults, fpirs: np.ndarray) -> np.ndarray:
    """Return the false negative identification rate at the loosest threshold that each of `fpirs` allows.

    Each probe also serves as an impostor, by searching the gallery without its own person.
    """
    thresholds = np.append(np.sort(results.non_mate_distance), np.inf)
    allowed_counts = np.floor(fpirs / 100 * len(results.non_mate_distance) + 1e-9).astype(int)
    rank1_distances = np.sort(results.mate_distance[results.rank == 1])
    identified_counts = np.searchsorted(rank1_distances, thresholds[allowed_counts])
    return 100 * (1 - identified_counts / results.has_mate.sum())


def compute_det(results: RetrievalResults) -> dict[str, list[float]]:
    """Return the DET curve, at those `DET_FPIRS` that the number of probes in `results` can resolve."""
    fpirs = DET_FPIRS[100 / len(results.non_mate_distance) <= DET_FPIRS]
    return {"false_names": fpirs.tolist(), "misses": compute_fnir(results, fpirs).tolist()}
