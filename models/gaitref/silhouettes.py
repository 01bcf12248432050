"""Silhouette encoders. Each is a `GaitNetwork` whose output is the paper's F_S, [walks, parts, width]."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import pool_horizontal_strips
from ..network import GaitNetwork
from ..temporal_ops import VolumeConv, compute_temporal_max, group_frames, stack_adjacent_frames


def _initialize_weights(encoder: nn.Module) -> None:
    for module in encoder.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)


class GlobalLocalConv(nn.Module):
    """Global and strip convolutions, summed (type A) or, if `stacked`, concatenated in height (type B)."""

    def __init__(self, in_channels: int, channels: int, strip_count: int, stacked: bool) -> None:
        super().__init__()
        self.whole = VolumeConv(in_channels, channels)
        self.local = VolumeConv(in_channels, channels, strip_count=strip_count)
        self.stacked = stacked

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        whole, local = (functional.leaky_relu(conv(features, lengths)) for conv in (self.whole, self.local))
        return torch.cat([whole, local], 2) if self.stacked else whole + local


class GaitGL(GaitNetwork):
    """GaitGL (Lin, Zhang and Yu, 2021) for CASIA-B or, if `deep`, for OUMVLP and GREW."""

    def __init__(self, deep: bool) -> None:
        super().__init__()
        channels = (32, 64, 64, 128, 128, 256, 256) if deep else (32, 64, 128, 128)
        strip_count = 2 if deep else 8
        self.parts, self.width, self.uses_keypoints = 64, channels[-1], False
        self.pool_after = 2 if deep else 1  # blocks

        self.stem = nn.Conv2d(3, 32, 3, padding=1, bias=False)
        self.deep_stem = VolumeConv(32, 32) if deep else None
        self.aggregate = nn.Linear(3 * 32, 32, bias=False)  # LTA: a 3x1x1 convolution with stride 3
        self.blocks = nn.ModuleList(
            GlobalLocalConv(*channel_pair, strip_count, stacked=depth == len(channels) - 1)
            for depth, channel_pair in enumerate(pairwise(channels), 1)
        )
        self.exponent = nn.Parameter(torch.tensor([6.5]))
        _initialize_weights(self)

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        features = functional.leaky_relu(self.stem(stack_adjacent_frames(silhouettes, lengths)))
        if self.deep_stem is not None:
            features = functional.leaky_relu(self.deep_stem(features, lengths))

        triples, lengths = group_frames(features.permute(0, 2, 3, 1), lengths, 3)  # [groups, 3, h, w, c]
        features = self.aggregate(triples.permute(0, 2, 3, 1, 4).flatten(3)).permute(0, 3, 1, 2)
        features = functional.leaky_relu(features)

        for depth, block in enumerate(self.blocks, 1):
            features = block(features, lengths)
            if depth == self.pool_after:
                features = functional.max_pool2d(features, 2)
        features = compute_temporal_max(features, lengths)
        return compute_generalized_mean(features, self.exponent).transpose(1, 2)


def compute_generalized_mean(rows: Tensor, exponent: Tensor) -> Tensor:
    """Return the generalized mean (GeM) of `rows` over the last axis, with the power `exponent`."""
    # Dividing by the maximum prevents the powers from underflowing.
    rows = rows.float().clamp(min=1e-6)
    maximum = rows.detach().amax(-1)
    return maximum * (rows / maximum[..., None]).pow(exponent).mean(-1).pow(1 / exponent)


class Gait3DBaseline(GaitNetwork):
    """The six-layer baseline of Zheng et al. (2022), which treats a walk as an unordered set of frames."""

    PYRAMID_LEVELS = (16, 8, 4, 2, 1)

    def __init__(self) -> None:
        super().__init__()
        self.parts, self.width, self.uses_keypoints = sum(self.PYRAMID_LEVELS), 256, False
        self.layers = nn.Sequential()
        for depth, channel_pair in enumerate(pairwise((1, 64, 64, 128, 128, 256, 256)), 1):
            size = 5 if depth == 1 else 3
            self.layers.append(nn.Conv2d(*channel_pair, size, padding=size // 2, bias=False))
            self.layers.append(nn.LeakyReLU(inplace=True))
            if depth in (2, 4):
                self.layers.append(nn.MaxPool2d(2))
        _initialize_weights(self)

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        features = compute_temporal_max(self.layers(silhouettes[..., None].permute(0, 3, 1, 2)), lengths)
        return torch.cat([pool_horizontal_strips(features, parts) for parts in self.PYRAMID_LEVELS], 1)
