"""Estimation of COCO-17 keypoints from aligned silhouettes, for inputs without keypoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .temporal_ops import TemporalConv, stack_adjacent_frames

JOINT_COUNT = 17
_CENTRE_X, _CENTRE_Y, _SCALE = 22.0, 32.0, 16.0  # pixels; map unit-scale outputs to coordinates


@dataclass(frozen=True, kw_only=True)
class SilhouettePoseConfig:
    """Architecture of `SilhouettePose`."""

    channels: Sequence[int] = (16, 32, 48, 64)  # each layer halves the resolution, down to 4x3
    width: int = 160
    temporal_blocks: int = 4


class _TemporalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.time = TemporalConv(width, width, kernel_size=5)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        return features + self.norm(self.time(features, lengths)).relu()


class SilhouettePose(nn.Module):
    """Encodes each frame, then applies temporal convolutions to disambiguate the two legs."""

    def __init__(self, config: SilhouettePoseConfig) -> None:
        super().__init__()
        self.config = config
        layers: list[nn.Module] = []
        for in_channels, channels in zip((3, *config.channels), config.channels, strict=False):
            conv = nn.Conv2d(in_channels, channels, 3, 2, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(channels), nn.ReLU()]
        self.frame = nn.Sequential(*layers, nn.Conv2d(config.channels[-1], config.width, (4, 3)))
        self.blocks = nn.ModuleList(_TemporalBlock(config.width) for _ in range(config.temporal_blocks))
        self.joints = nn.Linear(config.width, JOINT_COUNT * 2)

    def forward(self, silhouettes: Tensor, lengths: Sequence[int]) -> Tensor:
        """Map packed `silhouettes` [sum(lengths), 64, 44] to keypoints [sum(lengths), 17, 3].

        A keypoint is x and y in silhouette pixels, and a confidence that is always 1.
        """
        features = self.frame(stack_adjacent_frames(silhouettes, lengths))
        for block in self.blocks:
            features = block(features, lengths)
        x, y = (self.joints(features.flatten(1)).float() * _SCALE).view(-1, JOINT_COUNT, 2).unbind(2)
        return torch.stack([x + _CENTRE_X, y + _CENTRE_Y, torch.ones_like(x)], dim=2)


def mirror_joints(keypoints: Tensor) -> Tensor:
    """Swap the left and right joints of `keypoints` [..., 17, n], without changing their coordinates."""
    # After the nose, COCO's joints are (left, right) pairs.
    pairs = keypoints[..., 1:, :].unflatten(-2, (-1, 2)).flip(-2).flatten(-3, -2)
    return torch.cat([keypoints[..., :1, :], pairs], dim=-2)
