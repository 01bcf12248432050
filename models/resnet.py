"""GaitBase and DeepGaitV2 (Fan et al., 2023), the architectures of imported OpenGait checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from .layers import PartFC, Shortcut, pool_horizontal_strips
from .network import GaitNetwork
from .temporal_ops import TemporalConv, VolumeConv, compute_temporal_max

MODES = ("2d", "p3d", "3d")
STRIDES = (1, 2, 2, 1)


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """Defaults are GaitBase. DeepGaitV2 has `mode` "p3d" and, on outdoor datasets, `blocks` (1, 4, 4, 1)."""

    mode: str = "2d"  # convolution type of stages 2 to 4; stage 1 is always 2D
    channels: Sequence[int] = (64, 128, 256, 512)
    blocks: Sequence[int] = (1, 1, 1, 1)
    parts: int = 16
    width: int = 256

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {self.mode!r}")


class FrameConv(nn.Conv2d):
    """Per-frame 3x3 convolution with the call signature of `VolumeConv`."""

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__(in_channels, channels, 3, stride, 1, bias=False)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:  # type: ignore[override]
        return super().forward(features)


class BasicBlock(nn.Module):
    """ResNet basic block. `mode` "p3d" adds a residual temporal convolution between its two convolutions."""

    def __init__(self, in_channels: int, channels: int, stride: int, mode: str) -> None:
        super().__init__()
        conv = VolumeConv if mode == "3d" else FrameConv
        self.conv1, self.norm1 = conv(in_channels, channels, stride), nn.BatchNorm2d(channels)
        self.time = TemporalConv(channels, channels) if mode == "p3d" else None
        self.time_norm = nn.BatchNorm2d(channels) if mode == "p3d" else nn.Identity()
        self.conv2, self.norm2 = conv(channels, channels), nn.BatchNorm2d(channels)
        self.shortcut = Shortcut(in_channels, channels, stride, stride > 1 or in_channels != channels)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        output = self.norm1(self.conv1(features, lengths)).relu_()
        if self.time is not None:
            output = (output + self.time_norm(self.time(output, lengths))).relu_()
        return self.shortcut(features, self.norm2(self.conv2(output, lengths)))


class GaitResNet(GaitNetwork):
    """Silhouette-only ResNet with the architecture that `config` describes."""

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.config = config
        self.parts, self.width, self.uses_keypoints = config.parts, config.width, False
        width = config.channels[0]
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        self.blocks = nn.ModuleList()
        for stage, (channels, block_count) in enumerate(zip(config.channels, config.blocks, strict=True)):
            for index in range(block_count):
                stride = 1 if index else STRIDES[stage]
                self.blocks.append(BasicBlock(width, channels, stride, config.mode if stage else "2d"))
                width = channels
        self.fc = PartFC(config.parts, width, config.width)

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        features = self.stem(silhouettes[..., None].permute(0, 3, 1, 2))
        for block in self.blocks:
            features = block(features, lengths)
        return self.fc(pool_horizontal_strips(compute_temporal_max(features, lengths), self.parts))
