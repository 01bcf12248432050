"""Per-part triplet and identity losses, and the distillation loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import PartFC


def compute_triplet_loss(
    embeddings: Tensor, walks_per_person: int, margin: float, anchor_as_positive: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute the batch-all triplet loss (HiH, equation 7).

    Args:
        embeddings: [walks, parts, width], with the walks of each person adjacent.
        walks_per_person: K of the PxK batch.
        margin: Hinge margin on Euclidean distances.
        anchor_as_positive: Whether an anchor is its own positive, as in OpenGait but not in the equation.

    Returns:
        The mean loss of the active (non-zero) triplets, and the fraction of triplets that are active.
    """
    by_part = embeddings.float().transpose(0, 1)
    part_count, walk_count, _ = by_part.shape
    person_count = walk_count // walks_per_person
    squared_norms = by_part.square().sum(2)
    squared_distances = squared_norms[:, :, None] + squared_norms[:, None] - 2 * by_part @ by_part.mT
    batch_shape = person_count, walks_per_person
    distances = squared_distances.clamp(min=1e-8).sqrt().view(part_count, *batch_shape, *batch_shape)

    positives = distances.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)  # [part, person, anchor, positive]
    is_positive = 1 - torch.eye(walks_per_person, device=embeddings.device)
    if anchor_as_positive:  # an anchor's distance to itself is 0, not the clamped minimum
        positives, is_positive = positives * is_positive, torch.ones_like(is_positive)
    hinges = (margin + positives[..., None, None] - distances[:, :, :, None]).relu()
    is_negative = 1 - torch.eye(person_count, device=embeddings.device)
    hinges = (hinges * (is_positive[None, :, :, None, None] * is_negative[:, None, None, :, None])).flatten(1)

    active_counts = (hinges > 0).sum(1)
    triplet_count = walk_count * (walks_per_person - 1 + anchor_as_positive) * (walk_count - walks_per_person)
    return (hinges.sum(1) / active_counts.clamp(min=1)).mean(), active_counts.float().mean() / triplet_count


def _compute_cosine_matrix(embeddings: Tensor) -> Tensor:
    flattened = functional.normalize(embeddings.float(), dim=2).flatten(1)
    return flattened @ flattened.T / embeddings.shape[1]


def compute_distillation_loss(embeddings: Tensor, teacher_embeddings: Sequence[Tensor]) -> Tensor:
    """Return the mean squared error between the student's and the teachers' mean pairwise cosines.

    Args:
        embeddings: The student's, [walks, parts, width].
        teacher_embeddings: One tensor per teacher, for the same walks. Part counts and widths may differ.
    """
    target = torch.stack(list(map(_compute_cosine_matrix, teacher_embeddings))).mean(0)
    return functional.mse_loss(_compute_cosine_matrix(embeddings), target)


class IdentityLoss(nn.Module):
    """Per-part cross-entropy over the training identities.

    Args:
        part_count: Parts of an embedding.
        width: Dimensions of a part.
        person_count: Number of identities.
        bn_neck: Whether logits are cosines after batch norm (BNNeck) instead of dot products.
        scale: Multiplier of the logits.
        smoothing: Label smoothing, from 0 to 1.
    """

    def __init__(
        self, part_count: int, width: int, person_count: int, *, bn_neck: bool, scale: float, smoothing: float
    ) -> None:
        super().__init__()
        self.neck = nn.BatchNorm1d(part_count * width) if bn_neck else None
        self.classes = PartFC(part_count, width, person_count)
        self.scale, self.smoothing = scale, smoothing

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss of `embeddings` [walks, parts, width] with class `labels` [walks]."""
        features = embeddings.float()
        classes: Tensor = self.classes.weight
        if self.neck is not None:
            features = functional.normalize(self.neck(features.flatten(1)).view_as(features), dim=2)
            classes = functional.normalize(classes, dim=1)
        logits = (self.scale * features).transpose(0, 1) @ classes  # [parts, walks, people]
        targets = labels.repeat(len(logits))
        return functional.cross_entropy(logits.flatten(0, 1), targets, label_smoothing=self.smoothing)

    @torch.no_grad()
    def imprint_weights(self, embeddings: Tensor, labels: Tensor) -> None:
        """Set the weight of each class in `labels` to its centred mean of `embeddings`, keeping its norm."""
        classes = self.classes.weight.permute(2, 0, 1)  # [people, parts, width]
        sums = torch.zeros_like(classes).index_add_(0, labels, embeddings - embeddings.mean(0))
        rows = labels.unique()
        classes[rows] = functional.normalize(sums[rows], dim=2) * classes[rows].norm(dim=2, keepdim=True)
