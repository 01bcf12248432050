"""Layers shared by the gait networks: the residual shortcut and the part-based embedding head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .temporal_ops import reduce_max


class Shortcut(nn.Sequential):
    """Residual connection followed by ReLU.

    Args:
        in_channels: Channels of the block's input.
        channels: Channels of the block's output.
        stride: Spatial stride of the block.
        projection: Whether the input passes through a 1x1 convolution and batch norm.
    """

    def __init__(self, in_channels: int, channels: int, stride: int, projection: bool = True) -> None:
        super().__init__()
        self.stride = stride
        if projection:
            self.extend([nn.Conv2d(in_channels, channels, 1, bias=False), nn.BatchNorm2d(channels)])

    def forward(self, features: Tensor, output: Tensor) -> Tensor:  # type: ignore[override]
        """Add the block's input `features` to its `output` and apply ReLU."""
        # oneDNN's strided 1x1 convolution corrupts memory in training when the channel count is small,
        # and the gradient of a slice is not channels-last. Pooling has neither problem.
        subsampled = functional.avg_pool2d(features, 1, self.stride) if self.stride > 1 else features
        return (output + super().forward(subsampled)).relu_()


def pool_horizontal_strips(features: Tensor, part_count: int) -> Tensor:
    """Return mean plus maximum of each strip of `features` [walks, channels, height, width].

    The result is float32 [walks, part_count, channels].
    """
    strips = features.float().flatten(2).unflatten(2, (part_count, -1))
    return (strips.mean(3) + reduce_max(strips, 3)).transpose(1, 2)


class PartFC(nn.Module):
    """One bias-free linear layer per part: [walks, part_count, in_features] to [..., out_features]."""

    def __init__(self, part_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(part_count, in_features, out_features))
        nn.init.xavier_uniform_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        # Features differ between walks by a few percent of their magnitude, which half precision loses.
        with torch.autocast(features.device.type, enabled=False):
            return (features.to(self.weight.dtype).transpose(0, 1) @ self.weight).transpose(0, 1)


class PartNormalization(nn.Module):
    """Standardizes embeddings [walks, part_count, width] and L2-normalizes each part.

    Without a norm constraint, the triplet loss decreases fastest by shrinking all pairwise distances, until
    they fall below the resolution of half precision.
    """

    def __init__(self, part_count: int, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(part_count * width, affine=False)

    def forward(self, parts: Tensor) -> Tensor:
        return functional.normalize(self.norm(parts.flatten(1)).view_as(parts), dim=2)
