"""Wrappers for inference runtimes: they take fixed-length windows, and every argument is a tensor."""

import torch
from torch import Tensor, nn

from .network import GaitNetwork
from .silhouette_pose import mirror_joints
from .template import Template


class WindowEncoder(nn.Module):
    """Embeds windows, or their mirror images, with `network` and `template`."""

    def __init__(self, network: GaitNetwork, template: Template) -> None:
        super().__init__()
        self.network, self.template = network, template

    def forward(self, silhouettes: Tensor, keypoints: Tensor, is_mirrored: Tensor) -> Tensor:
        """Return the embedding of each window, [windows, dimensions].

        Args:
            silhouettes: uint8 [windows, frames, 64, 44].
            keypoints: float32 [windows, frames, 17, 3].
            is_mirrored: bool [windows, 1, 1, 1], whether to flip each window horizontally.
        """
        window_count, frame_count, _, width = map(int, silhouettes.shape)
        x, y, confidence = mirror_joints(keypoints).unbind(3)
        keypoints = torch.where(is_mirrored, torch.stack([width - 1 - x, y, confidence], dim=3), keypoints)
        silhouettes = silhouettes.float() / 255
        silhouettes = torch.where(is_mirrored, silhouettes.flip(3), silhouettes)
        lengths = [frame_count] * window_count
        embeddings = self.network(silhouettes.flatten(0, 1), keypoints.flatten(0, 1), lengths)
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.template(embeddings)


class WindowPoseEstimator(nn.Module):
    """Applies `estimator`, a `SilhouettePose`, to windows."""

    def __init__(self, estimator: nn.Module) -> None:
        super().__init__()
        self.estimator = estimator

    def forward(self, silhouettes: Tensor) -> Tensor:
        """Map `silhouettes`, uint8 [windows, frames, 64, 44], to keypoints [windows, frames, 17, 3]."""
        window_count, frame_count = map(int, silhouettes.shape[:2])
        keypoints = self.estimator(silhouettes.flatten(0, 1).float() / 255, [frame_count] * window_count)
        return keypoints.unflatten(0, (window_count, frame_count))
