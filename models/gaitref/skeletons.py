"""The skeleton branch: input normalization, the encoder, and the correction network of figure 3."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..temporal_ops import add_walk_features, compute_temporal_mean, extract_windows
from .blocks import GraphTemporalConv, MSG3DBlock, SharedNorm, STGCNBlock, TCNBlock
from .config import GaitRefConfig
from .graph import JOINT_COUNTS

BLOCKS = {"st-gcn": STGCNBlock, "ms-g3d": MSG3DBlock, "tcn": TCNBlock}

# Centre and half height of a 64x44 silhouette. A normalized body spans -1 to 1, as in the paper.
CENTRE_X, CENTRE_Y, HALF_HEIGHT = 21.5, 31.5, 32.0
NEIGHBOUR_WEIGHTS = {"average": 1.0, "gaussian": 0.6065}  # the centre frame has 1; sigma is one frame


def normalize_joints(keypoints: Tensor, skeleton: str) -> Tensor:
    """Map `keypoints` [frames, 17, 3] in pixels to normalized joints [frames, joints, 2].

    For the `skeleton` "openpose", the midpoint of the shoulders is appended as the neck.
    """
    joints = torch.stack([keypoints[..., 0] - CENTRE_X, keypoints[..., 1] - CENTRE_Y], 2) / HALF_HEIGHT
    return torch.cat([joints, joints[:, 5:7].mean(1, keepdim=True)], 1) if skeleton == "openpose" else joints


def denormalize_joints(joints: Tensor) -> Tensor:
    """Map normalized `joints` [frames, joints, 2] to COCO keypoints [frames, 17, 2] in pixels."""
    return joints[:, :17] * HALF_HEIGHT + joints.new_tensor([CENTRE_X, CENTRE_Y])


def smooth_joints(joints: Tensor, lengths: Sequence[int], method: str) -> Tensor:
    """Return a three-frame moving average of `joints`, over two frames at the ends of each walk in `lengths`.

    `method` is a key of `NEIGHBOUR_WEIGHTS`.
    """
    before, current, after = extract_windows(functional.pad(joints, (0, 1), value=1), lengths, 3).unbind(1)
    total = current + NEIGHBOUR_WEIGHTS[method] * (before + after)
    return total[..., :2] / total[..., 2:]


class GraphNetwork(nn.ModuleList):
    """One block per entry of `channels`. MS-G3D, whose blocks are much larger, has one per distinct entry."""

    def __init__(
        self, block_type: str, in_channels: int, channels: Sequence[int], skeleton: str, pass_count: int
    ) -> None:
        block = BLOCKS[block_type]
        widths = list(dict.fromkeys(channels)) if block_type == "ms-g3d" else channels
        super().__init__(block(*pair, skeleton, pass_count) for pair in pairwise([in_channels, *widths]))
        self.channels = widths[-1]

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        for block in self:
            features = block(features, lengths, pass_index)
        return features


class SkeletonEncoder(nn.Module):
    """Encodes normalized joints with the blocks that `config.skeleton_encoder` selects."""

    def __init__(self, config: GaitRefConfig) -> None:
        super().__init__()
        pass_count = 2 if config.refine else 1
        self.norm = SharedNorm(2 * JOINT_COUNTS[config.skeleton], pass_count)
        self.blocks = GraphNetwork(
            config.skeleton_encoder, 2, config.encoder_channels, config.skeleton, pass_count
        )
        # TCN joints share no weights, so their features are concatenated instead of averaged.
        self.flatten_joints = config.skeleton_encoder == "tcn"
        self.width = self.blocks.channels * (JOINT_COUNTS[config.skeleton] if self.flatten_joints else 1)

    def forward(self, joints: Tensor, lengths: Sequence[int], pass_index: int) -> tuple[Tensor, Tensor]:
        """Return F_J [frames, joints, channels] and its mean F_J^P [walks, width] for packed `joints`."""
        normalized = self.norm(joints.flatten(1), pass_index).reshape(joints.shape)
        features = self.blocks(normalized, lengths, pass_index)
        frames = features.float().flatten(1) if self.flatten_joints else features.float().mean(1)
        return features, compute_temporal_mean(frames, lengths)


class CorrectionNetwork(nn.Module):
    """Predicts the offset of each joint: equation 1.

    The paper tiles the per-walk features over all joints and frames and concatenates them. A linear map of a
    concatenation is a sum of linear maps, so this module maps the per-walk features once and adds them.
    """

    def __init__(self, config: GaitRefConfig, encoder: SkeletonEncoder, silhouette_size: int) -> None:
        super().__init__()
        self.config = config
        width = config.decoder_channels[0]
        self.from_joints = nn.Linear(2 + encoder.blocks.channels * config.correct_with_joints, width)
        self.from_pooled = nn.Linear(encoder.width, width, False) if config.correct_with_pooled else None
        self.from_silhouettes = (
            nn.Linear(silhouette_size, width, False) if config.correct_with_silhouettes else None
        )
        self.blocks = GraphNetwork(
            config.skeleton_decoder, width, config.decoder_channels, config.skeleton, 1
        )
        # No batch norm or ReLU follows: offsets are signed, and initialized close to zero.
        self.offsets = GraphTemporalConv(self.blocks.channels, self.blocks.channels, 2, config.skeleton, 1)
        nn.init.normal_(self.offsets.time.weight, std=1e-4)

    def forward(
        self, joints: Tensor, per_joint: Tensor, pooled: Tensor, silhouettes: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        inputs = torch.cat([joints, per_joint], 2) if self.config.correct_with_joints else joints
        features = self.from_joints(inputs)
        if self.from_pooled is not None:
            features = add_walk_features(features, self.from_pooled(pooled)[:, None], lengths)
        if self.from_silhouettes is not None:
            # Feature magnitudes differ by a factor of 100 between silhouette encoders.
            scaled = functional.layer_norm(silhouettes.flatten(1), [self.from_silhouettes.in_features])
            features = add_walk_features(features, self.from_silhouettes(scaled)[:, None], lengths)
        return self.offsets(self.blocks(features, lengths, 0), lengths, 0)
