"""An ultralytics network as a plain torch module."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gaitcli.errors import GaitError
from gaitcli.perception.backends.yolo import validate_task
from gaitcli.telemetry import disable_ultralytics_telemetry


class YoloNetwork(nn.Module):
    """Wraps an ultralytics `model` to accept uint8 images and return candidates before suppression."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        head.end2end = False
        head.export = head.dynamic = True  # Return only tensors, and compute anchors for any input size.
        self.strides = head.stride.tolist()
        self.class_count = head.nc
        self.model = model.eval().fuse(verbose=False).requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map uint8 RGB `images` [n, h, w, 3] to the outputs that `Yolo` expects, with person scores only."""
        head = self.model.model[-1]
        # Indexing a stride tensor would synchronize with the GPU, but `Module.to` requires the tensor.
        stride_tensor, head.stride = head.stride, self.strides
        # The head creates its anchors on the default device, and a CUDA graph cannot copy from the host.
        with nullcontext() if images.is_cpu else images.device:
            outputs = self.model(images.permute(0, 3, 1, 2).float() / 255)
        head.stride = stride_tensor
        candidates, *prototypes = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.cat([candidates[:, :5], candidates[:, 4 + self.class_count :]], dim=1), *prototypes


def load_yolo(path: Path, task: str) -> YoloNetwork:
    """Load the checkpoint at `path`. Raises `GaitError` if it is invalid or does not support `task`."""
    disable_ultralytics_telemetry()
    from ultralytics.nn.tasks import guess_model_task, torch_safe_load

    try:
        checkpoint = torch_safe_load(str(path.absolute()), safe_only=True)[0]
        model = (checkpoint.get("ema") or checkpoint["model"]).float()
    except Exception as error:  # Unpickling can raise any exception type.
        raise GaitError(f"{path}: damaged, or not a safely loadable ultralytics checkpoint") from error
    validate_task(path, task, guess_model_task(model), model.names[0])
    return YoloNetwork(model)
