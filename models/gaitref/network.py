"""The GaitRef network: figure 2."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..hih import HiH, HiHConfig
from ..layers import PartFC, PartNormalization
from ..network import GaitNetwork
from .config import GaitRefConfig
from .silhouettes import Gait3DBaseline, GaitGL
from .skeletons import CorrectionNetwork, SkeletonEncoder, denormalize_joints, normalize_joints, smooth_joints


def _build_silhouette_encoder(config: GaitRefConfig) -> GaitNetwork:
    if config.hih is not None:
        return HiH(HiHConfig(**config.hih))
    return Gait3DBaseline() if config.encoder == "baseline" else GaitGL(deep=config.encoder == "gaitgl-deep")


class GaitRef(GaitNetwork):
    """GaitRef, or GaitMix if `config.refine` is False. A walk needs at least three frames."""

    def __init__(self, config: GaitRefConfig) -> None:
        super().__init__()
        self.config = config
        self.uses_keypoints = config.fusion != "none"
        self.silhouette_encoder = _build_silhouette_encoder(config)
        if self.uses_keypoints:
            self.skeleton_encoder = SkeletonEncoder(config)
        parts, self.width = self.silhouette_encoder.parts, self.silhouette_encoder.width
        channels = self.skeleton_encoder.width if self.uses_keypoints else 0
        self.correction = (
            CorrectionNetwork(config, self.skeleton_encoder, parts * self.width) if config.refine else None
        )

        self.skeleton_parts = skeleton_parts = 2 if config.refine and config.raw_part else 1
        self.silhouette_fc: nn.Module
        if config.fusion != "concatenation":
            self.parts = parts
            self.silhouette_fc = PartFC(parts, self.width + skeleton_parts * channels, self.width)
        else:
            self.parts = parts + skeleton_parts
            # HiH already ends in a PartFC. Without a second one, a pretrained HiH keeps its embedding.
            self.silhouette_fc = nn.Identity() if config.hih else PartFC(parts, self.width, self.width)
            self.skeleton_fc = PartFC(skeleton_parts, channels, self.width)
            self.unit = PartNormalization(skeleton_parts, self.width) if config.unit_parts else nn.Identity()
        # GaitGL's embedding includes batch norm. The other encoders rely on the BNNeck of the loss.
        self.norm = nn.BatchNorm1d(self.width) if config.encoder.startswith("gaitgl") else nn.Identity()

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        silhouette_parts = self.silhouette_encoder(silhouettes, keypoints, lengths)
        if self.uses_keypoints:
            skeletons, _ = self.encode_skeletons(keypoints, silhouette_parts, lengths)
        if self.config.fusion == "none":
            parts = self.silhouette_fc(silhouette_parts)
        elif self.config.fusion == "padding":
            padding = skeletons.flatten(1)[:, None].expand(-1, self.parts, -1)
            parts = self.silhouette_fc(torch.cat([silhouette_parts, padding], 2))
        else:
            skeleton_parts = self.unit(self.skeleton_fc(skeletons))
            parts = torch.cat([self.silhouette_fc(silhouette_parts), skeleton_parts], 1)
        return self.norm(parts.transpose(1, 2)).transpose(1, 2)

    def encode_skeletons(
        self, keypoints: Tensor, silhouette_parts: Tensor, lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Run the skeleton branch.

        Args:
            keypoints: [frames, 17, 3], in silhouette pixels.
            silhouette_parts: F_S, [walks, parts, width].
            lengths: Frame count of each walk.

        Returns:
            Skeleton features [walks, 1 or 2, channels], and the normalized joints after any correction.
        """
        joints = normalize_joints(keypoints, self.config.skeleton)
        if self.config.smoothing != "none":
            joints = smooth_joints(joints, lengths, self.config.smoothing)
        per_joint, raw = self.skeleton_encoder(joints, lengths, 0)
        if self.correction is None:
            return raw[:, None], joints

        joints = joints + self.correction(joints, per_joint, raw, silhouette_parts, lengths)
        _, refined = self.skeleton_encoder(joints, lengths, 1)
        return torch.stack([raw, refined] if self.config.raw_part else [refined], 1), joints

    def refine_keypoints(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return the corrected keypoints [frames, 17, 2] in silhouette pixels. See `forward` for inputs."""
        silhouette_parts = self.silhouette_encoder(silhouettes, keypoints, lengths)
        return denormalize_joints(self.encode_skeletons(keypoints, silhouette_parts, lengths)[1])


class SkeletonBranch(GaitNetwork):
    """The skeleton branch of `network`, sharing its weights. It freezes and skips the silhouette encoder.

    Raises:
        ValueError: The skeleton branch of `network` depends on silhouette features.
    """

    def __init__(self, network: GaitRef) -> None:
        super().__init__()
        config = network.config
        if config.fusion != "concatenation" or (config.refine and config.correct_with_silhouettes):
            raise ValueError('SkeletonBranch requires fusion="concatenation" and no correct_with_silhouettes')
        self.whole, self.config = network, config
        network.silhouette_encoder.requires_grad_(False)
        self.parts, self.width, self.uses_keypoints = network.skeleton_parts, network.width, True

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        return self.embed_and_refine(keypoints, lengths)[0]

    def embed_and_refine(self, keypoints: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the embeddings [walks, parts, width] and the corrected joints [frames, 17, 2] in pixels."""
        skeletons, joints = self.whole.encode_skeletons(keypoints, keypoints.new_empty(0), lengths)
        return self.whole.unit(self.whole.skeleton_fc(skeletons)), denormalize_joints(joints)
