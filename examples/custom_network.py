"""A new gait network and a new loss. docs/custom-networks.md shows how to train and use them."""

from dataclasses import dataclass

from torch import nn

from gaitcli.models.layers import PartFC, pool_horizontal_strips
from gaitcli.models.network import GaitNetwork
from gaitcli.models.temporal_ops import compute_temporal_max


@dataclass(frozen=True, kw_only=True)
class StripConfig:
    channels: int = 32


class StripNet(GaitNetwork):
    config_class = StripConfig
    parts, width, uses_keypoints = 8, 32, False

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.conv = nn.Conv2d(1, config.channels, 7, stride=4, padding=3)
        self.fc = PartFC(self.parts, config.channels, self.width)

    def forward(self, silhouettes, keypoints, lengths):
        features = self.conv(silhouettes[:, None]).relu()  # [frames, channels, 16, 11]
        return self.fc(pool_horizontal_strips(compute_temporal_max(features, lengths), self.parts))


class CentreLoss(nn.Module):
    def __init__(self, parts, width, class_count):
        super().__init__()
        self.centres = nn.Embedding(class_count, parts * width)

    def forward(self, embeddings, labels):
        return nn.functional.mse_loss(embeddings.flatten(1), self.centres(labels))
