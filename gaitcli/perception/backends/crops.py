"""Input preprocessing: cropping, resampling and normalization."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitcli.video.frame import Image, crop_window

if TYPE_CHECKING:
    from torch import Tensor

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

ImageRegion = tuple[Image, np.ndarray]  # a frame or an RGB array, and a box in it


def crop_batch(
    regions: Sequence[ImageRegion], size: tuple[int, int], device: str, smooth: bool = True
) -> Any:
    """Crop each of `regions` to `size` (width, height). `smooth` is as in `crop_window`.

    Returns:
        uint8 [regions, height, width, 3]: an array if `device` is "cpu", otherwise a tensor on `device`.
    """
    if device == "cpu":
        return np.stack([crop_window(image, window, size, smooth=smooth) for image, window in regions])
    from gaitcli.perception.backends.device_crops import crop_batch_on_device

    return crop_batch_on_device(regions, size, device, smooth)


def normalize_imagenet(images: Tensor) -> Tensor:
    """Convert RGB `images` [n, h, w, 3] in 0..255 to standardized float32 [n, 3, h, w].

    The memory layout is channels-last.
    DETR and HRNet call this inside their graphs, so that frames are transferred as uint8.
    """
    import torch

    channels = [(images[..., i].float() - IMAGENET_MEAN[i]) / IMAGENET_STD[i] for i in range(3)]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)
