"""Seeded random sampling for augmentation, on the device that holds the batch."""

import torch
from torch import Tensor
from torch.nn import functional


class ClipGenerator:
    """Samples random tensors that broadcast over clips [walks, frames, height, width].

    A sample is [walks, 1, height, width], or with `per_frame` [walks, frames, height, width]. `height` and
    `width` default to 1. Each method is named after its distribution, as in NumPy.

    Args:
        seed: Seed of the generator.
        clips: Provides the device, walk count and frame count.
    """

    def __init__(self, seed: int, clips: Tensor) -> None:
        self.device = clips.device
        self.walk_count, self.frame_count = clips.shape[:2]
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def _allocate(self, per_frame: bool, height: int = 1, width: int = 1) -> Tensor:
        frame_count = self.frame_count if per_frame else 1
        return torch.empty(self.walk_count, frame_count, height, width, device=self.device)

    def uniform(self, low: float, high: float, per_frame: bool = False) -> Tensor:
        """Sample uniformly from `low` to `high`."""
        return self._allocate(per_frame).uniform_(low, high, generator=self.generator)

    def normal(self, std: float, per_frame: bool = False, height: int = 1, width: int = 1) -> Tensor:
        """Sample from a normal distribution with mean 0 and standard deviation `std`."""
        return self._allocate(per_frame, height, width).normal_(0, std, generator=self.generator)

    def bernoulli(self, probability: float, per_frame: bool = False, height: int = 1) -> Tensor:
        """Sample 1 with `probability`, else 0."""
        return self._allocate(per_frame, height).bernoulli_(probability, generator=self.generator)

    def smooth_noise(self, cells: tuple[int, int], size: tuple[int, ...], per_frame: bool = False) -> Tensor:
        """Sample noise of about unit variance on the grid `cells`, upsampled bilinearly to `size`."""
        # Two matrix products, because `interpolate` on a GPU processes the images sequentially.
        vertical, horizontal = (
            functional.interpolate(torch.eye(source, device=self.device)[None], target, mode="linear")[0]
            for source, target in zip(cells, size, strict=True)
        )
        return (self.normal(1.3, per_frame, *cells).mT @ vertical).mT @ horizontal
