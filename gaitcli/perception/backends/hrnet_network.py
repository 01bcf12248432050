"""HRNet-W32 from timm, with the head and the parameter names of mmpose's checkpoint."""

from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn

from gaitcli.errors import GaitError
from gaitcli.perception.backends.crops import normalize_imagenet
from gaitcli.perception.backends.mmpose import read_checkpoint
from gaitcli.walk import JOINT_COUNT


class HRNetNetwork(nn.Module):
    """The HRNet-W32 backbone with a 1x1 convolution that outputs one heatmap per joint."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model(
            "hrnet_w32", features_only=True, feature_location="", out_indices=(1,)
        )
        last_block: Any = self.backbone.get_submodule("stage4.2")
        last_block.fuse_layers = last_block.fuse_layers[:1]  # The head uses only the finest branch.
        self.head = nn.ModuleDict({"final_layer": nn.Conv2d(32, JOINT_COUNT, 1)})

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 RGB `images` [n, 256, 192, 3] to heatmaps [n, 17, 64, 48]."""
        return self.head["final_layer"](self.backbone(normalize_imagenet(images))[0])


def load_hrnet(path: Path) -> HRNetNetwork:
    """Load the mmpose checkpoint at `path` in evaluation mode. Raises `GaitError` if it is not HRNet-W32."""
    network = HRNetNetwork()
    try:
        network.load_state_dict(read_checkpoint(path))
    except RuntimeError as error:
        message = f"{path}: not HRNet-W32; for another mmpose model, set pose to CONFIG.py,CHECKPOINT"
        raise GaitError(message, parameters=("pose",)) from error
    return network.eval()
