"""Cropping in torch, so that a frame is converted and transferred to a GPU once for all networks."""

from collections.abc import Sequence
from itertools import batched, groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import roi_align

from gaitcli.runtime.gpu import to_device
from gaitcli.video.frame import Frame, Image, Size, to_rgb
from gaitcli.workers import map_in_threads

MAX_CACHED_FRAMES = 64  # of 6 MB each at 1080p; enough for one source's batches in progress
MAX_FLOAT_PIXELS = 2**24  # converted to float32 at once, which takes 200 MB

_cached_pixels: WeakKeyDictionary[Frame, tuple[str, Tensor]] = WeakKeyDictionary()  # with their device


def crop_batch_on_device(
    regions: Sequence[tuple[Image, np.ndarray]], size: Size, device: str, smooth: bool
) -> Tensor:
    """Implement `crop_batch` on the torch `device`, without waiting for it."""
    groups = [list(group) for _, group in groupby(regions, key=lambda region: id(region[0]))]
    pairs = zip(_upload_images([group[0][0] for group in groups], device), groups, strict=True)
    crops = []
    for (height, width, _), same_size_pairs in groupby(pairs, key=lambda pair: pair[0].shape):
        for chunk in batched(same_size_pairs, max(MAX_FLOAT_PIXELS // (height * width), 1), strict=False):
            # Without a black border, roi_align would replicate the edge.
            pixels = torch.nn.functional.pad(torch.stack([image for image, _ in chunk]), (0, 0, 1, 1, 1, 1))
            pixels = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
            indices = [index for index, (_, group) in enumerate(chunk) for _ in group]
            windows = np.array([window for _, group in chunk for _, window in group]) + 1
            rois = to_device(np.column_stack([indices, windows]).astype(np.float32), device)
            # A ratio of -1 averages as many samples as an output pixel covers.
            crops.append(
                roi_align(pixels, rois, size[::-1], sampling_ratio=-1 if smooth else 1, aligned=True)
            )
    return torch.cat(crops).round().permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def _upload_images(images: Sequence[Image], device: str) -> list[Tensor]:
    """Return `images` as uint8 [height, width, 3] on `device`. Arrays are mutable, so they are not cached."""
    entries = [_cached_pixels.get(image) if isinstance(image, Frame) else None for image in images]
    tensors = {index: entry[1] for index, entry in enumerate(entries) if entry and entry[0] == device}
    missing = [index for index in range(len(images)) if index not in tensors]
    # The colour conversion and the copy to pinned memory release the GIL.
    uploads = map_in_threads(lambda index: to_device(to_rgb(images[index]), device), missing)
    for index, tensor in zip(missing, uploads, strict=True):
        tensors[index] = tensor
        if isinstance(image := images[index], Frame):
            _cached_pixels[image] = device, tensor
    for frame in list(_cached_pixels)[:-MAX_CACHED_FRAMES]:
        _cached_pixels.pop(frame, None)
    return [tensors[index] for index in range(len(images))]
