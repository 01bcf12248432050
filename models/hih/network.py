"""The HiH network: figure 2."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import PartFC, PartNormalization, pool_horizontal_strips
from ..network import GaitNetwork
from ..temporal_ops import compute_temporal_max, pad_walks, pool_temporal_max, stack_adjacent_frames
from .config import HiHConfig
from .decomposer import Decomposer
from .guidance import MAX_TIME_OFFSET, OffsetConv, SpatialEnhancement, TemporalAlignment, draw_heatmaps

TEMPORAL_STRIDE = 3


class Stage(nn.ModuleList):
    """Stage `index` of `config`. Only its first block has the stride and the strip hierarchy."""

    def __init__(self, config: HiHConfig, index: int) -> None:
        in_channels, channels = config.channels[max(index - 1, 0)], config.channels[index]
        levels = [2**level for level in range(config.levels[index])]
        strips = levels if config.width_hierarchy else levels[-1:]
        options = config.shared_strips, config.refine
        super().__init__([Decomposer(in_channels, channels, config.strides[index], strips, *options)])
        self.extend(Decomposer(channels, channels, 1, [1], *options) for _ in range(config.blocks[index] - 1))

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:
        for block in self:
            features = block(features, lengths)
        return features


class HiH(GaitNetwork):
    """HiH-S, or HiH-M if `config.dse` and `config.dta` are set. A walk needs at least three frames."""

    def __init__(self, config: HiHConfig) -> None:
        super().__init__()
        self.config = config
        self.parts, self.width = config.parts, config.width
        self.uses_keypoints = self.requires_aligned_keypoints = config.dse or config.dta

        self.stem = nn.Sequential(
            nn.Conv2d(3, config.channels[0], 3, config.stem_stride, 1, bias=False),
            nn.BatchNorm2d(config.channels[0]),
            nn.ReLU(inplace=True),
        )
        self.dse = SpatialEnhancement() if config.dse else None
        self.stage1, self.stage2, self.stage3, self.stage4 = (Stage(config, index) for index in range(4))
        self.dta = TemporalAlignment() if config.dta else None
        self.fc = PartFC(config.parts, config.channels[-1], config.width)
        self.unit = PartNormalization(config.parts, config.width) if config.unit_parts else nn.Identity()

        for module in self.modules():
            if isinstance(module, nn.Conv2d) and not isinstance(module, OffsetConv):
                nn.init.xavier_uniform_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.normal_(module.weight, 1, 0.02)

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        if not self.training and not torch.is_grad_enabled():
            inputs, lengths = pad_walks([silhouettes, keypoints], lengths, MAX_TIME_OFFSET, TEMPORAL_STRIDE)
            silhouettes, keypoints = inputs
        if self.uses_keypoints:
            heatmaps = draw_heatmaps(keypoints, *silhouettes.shape[1:])

        features = self.stem(stack_adjacent_frames(silhouettes, lengths))
        if self.dse is not None:
            features = self.dse(features, heatmaps)
        features = self.stage1(features, lengths)
        features = self.stage2(features, lengths)

        if self.dta is not None:
            features = self.dta(features, heatmaps, lengths)
        features, lengths = pool_temporal_max(features, lengths, TEMPORAL_STRIDE)
        features = self.stage3(features, lengths)
        features = self.stage4(features, lengths)

        return self.unit(self.fc(pool_horizontal_strips(compute_temporal_max(features, lengths), self.parts)))
