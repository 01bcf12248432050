"""The Hierarchical Gait Decomposer (HGD): figure 3, equations 2 and 3."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import Shortcut
from ..temporal_ops import TemporalConv


class StripConv(nn.Module):
    """3x3 convolution, batch norm and ReLU on `strip_count` separately padded horizontal strips.

    If `shared`, all strips use the same weights.
    """

    def __init__(
        self, in_channels: int, channels: int, stride: int = 1, strip_count: int = 1, shared: bool = True
    ) -> None:
        super().__init__()
        self.strip_count = strip_count
        self.convs = nn.ModuleList(
            nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
            for _ in range(1 if shared else strip_count)
        )
        self.norm: nn.Module = nn.BatchNorm2d(channels)
        self.relu: nn.Module = nn.ReLU(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        if self.strip_count == len(self.convs):
            strips = features.chunk(self.strip_count, 2)
            outputs = [conv(strip) for conv, strip in zip(self.convs, strips, strict=True)]
            return self.relu(self.norm(torch.cat(outputs, 2) if self.strip_count > 1 else outputs[0]))
        _, channels, height, width = features.shape
        batch = features.permute(0, 2, 3, 1).reshape(-1, height // self.strip_count, width, channels)
        batch = self.relu(self.norm(self.convs[0](batch.permute(0, 3, 1, 2)))).permute(0, 2, 3, 1)
        return batch.reshape(-1, batch.shape[1] * self.strip_count, *batch.shape[2:]).permute(0, 3, 1, 2)


class FactorizedConv(nn.Module):
    """The 1x3x3 convolution `space`, then a 3x1x1 convolution, batch norm and, if `activation`, ReLU."""

    def __init__(self, space: StripConv, channels: int, activation: bool) -> None:
        super().__init__()
        self.space = space
        self.time: nn.Module = TemporalConv(channels, channels)
        self.norm: nn.Module = nn.BatchNorm2d(channels)
        self.relu: nn.Module = nn.ReLU(inplace=True) if activation else nn.Identity()

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        return self.relu(self.norm(self.time(self.space(features), lengths)))


class Decomposer(nn.Module):
    """Sum of parallel strip branches, optionally refined, plus a shortcut.

    Args:
        in_channels: Input channels.
        channels: Output channels.
        stride: Spatial stride.
        strips: Strip count of each branch.
        shared: Whether the strips of a branch share weights.
        refine: Whether a second factorized convolution follows the sum (equation 3).
    """

    def __init__(
        self, in_channels: int, channels: int, stride: int, strips: Sequence[int], shared: bool, refine: bool
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            FactorizedConv(StripConv(in_channels, channels, stride, count, shared), channels, activation=True)
            for count in strips
        )
        self.refine = (
            FactorizedConv(StripConv(channels, channels), channels, activation=False) if refine else None
        )
        self.shortcut: nn.Module = Shortcut(in_channels, channels, stride)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        first, *others = (branch(features, lengths) for branch in self.branches)
        merged = sum(others, first)
        if self.refine is not None:
            merged = self.refine(merged, lengths)
        return self.shortcut(features, merged)
