"""The pose branch: keypoint heatmaps, and two modules that warp features by offsets predicted from them."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..temporal_ops import pack_walks, stack_adjacent_frames, unpack_walks

SIGMA = 2.0  # pixels
MIN_CONFIDENCE = 0.1
MAX_TIME_OFFSET = 2  # frames; the bound prevents sampling from an adjacent walk in a packed batch


def draw_heatmaps(keypoints: Tensor, height: int, width: int) -> Tensor:
    """Map `keypoints` [frames, joints, 3] to heatmaps [frames, height, width].

    A heatmap is the sum of one Gaussian per joint, clipped to 1. Confidence is thresholded at
    `MIN_CONFIDENCE` and not used as a weight, because its scale differs between pose models.
    """
    x, y, confidence = keypoints.float().unsqueeze(-1).unbind(2)
    columns, rows = (torch.arange(size, device=keypoints.device) for size in (width, height))
    horizontal = torch.exp(-((columns - x) ** 2) / (2 * SIGMA**2)) * (confidence > MIN_CONFIDENCE)
    vertical = torch.exp(-((rows - y) ** 2) / (2 * SIGMA**2))
    return (vertical.transpose(1, 2) @ horizontal).clamp(max=1)


def warp_volume(volume: Tensor, offsets: dict[int, Tensor]) -> Tensor:
    """Sample each cell of `volume` at its own position plus an offset, with zero padding.

    Unlike `grid_sample`, this is exact in half precision on long walks and exports to every runtime.

    Args:
        volume: [n, t, h, w, c].
        offsets: Maps an axis (1, 2 or 3) to offsets [n, t, h, w] in cells. Each is interpolated linearly.

    Returns:
        A tensor with the shape and dtype of `volume`.
    """
    cells = volume.flatten(0, 3)
    if volume.requires_grad:
        cells = cells.float()  # gradients are accumulated in this dtype
    indices = torch.arange(cells.shape[0], device=volume.device, dtype=torch.int32).view(volume.shape[:4])

    taps = []  # per axis, the (index offset in `cells`, weight) of the lower and the upper neighbour
    for axis, offset in offsets.items():
        size = volume.shape[axis]
        stride = {1: volume.shape[2] * volume.shape[3], 2: volume.shape[3], 3: 1}[axis]
        position = torch.arange(size, device=volume.device, dtype=torch.int32).view(-1, *[1] * (3 - axis))
        floor = offset.detach().floor()
        neighbours = []
        for step, weight in (floor.int(), 1 - (offset - floor)), (floor.int() + 1, offset - floor):
            valid = (position + step >= 0) & (position + step < size)
            neighbours.append((step * valid * stride, weight * valid))
        taps.append(neighbours)

    sources, weights = [], []
    for (step, weight), *others in product(*taps):
        for other_step, other_weight in others:
            step, weight = step + other_step, weight * other_weight
        sources.append((indices + step).flatten())
        weights.append(weight.flatten())
    return _sum_weighted_rows(cells, sources, weights).view(volume.shape).to(volume.dtype)


def _sum_weighted_rows(cells: Tensor, sources: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Return the sum over i of `cells[sources[i]] * weights[i]`."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting():
        pairs = zip(sources, weights, strict=True)
        terms = [cells.index_select(0, rows) * weight[:, None] for rows, weight in pairs]
        return sum(terms[1:], terms[0])
    # `embedding_bag` needs one pass instead of a dozen, but its gradient sorts all indices and it exports as
    # a loop.
    stacked = torch.stack(weights, 1).to(cells.dtype)
    return functional.embedding_bag(torch.stack(sources, 1), cells, mode="sum", per_sample_weights=stacked)


class OffsetConv(nn.Conv2d):
    """Predicts `axis_count` offset channels, then `scale_count` scale channels.

    It is initialized close to the identity warp, with scales of 1 so that the gradient is non-zero.
    """

    def __init__(self, in_channels: int, axis_count: int, scale_count: int) -> None:
        super().__init__(in_channels, axis_count + scale_count, 3, padding=1)
        nn.init.normal_(self.weight, std=0.02)
        self.bias = nn.Parameter(torch.tensor([0.0] * axis_count + [1.0] * scale_count))


def _downsample_heatmaps(heatmaps: Tensor, features: Tensor) -> Tensor:
    return functional.max_pool2d(heatmaps[:, None], int(heatmaps.shape[1]) // int(features.shape[2]))[:, 0]


class SpatialEnhancement(nn.Module):
    """Deformable spatial enhancement (DSE): figure 4, equation 4."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = OffsetConv(1, axis_count=2, scale_count=1)

    def forward(self, features: Tensor, heatmaps: Tensor) -> Tensor:
        x, y, scale = self.offsets(_downsample_heatmaps(heatmaps, features)[:, None])[None].unbind(2)
        volume = features.permute(0, 2, 3, 1)[None]
        warped = warp_volume(volume, {2: y.tanh() * scale.relu(), 3: x.tanh() * scale.relu()})
        return warped[0].permute(0, 3, 1, 2)


class TemporalAlignment(nn.Module):
    """Deformable temporal alignment (DTA), without its pooling: figure 5, equations 5 and 6."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = OffsetConv(3, axis_count=3, scale_count=2)

    def forward(self, features: Tensor, heatmaps: Tensor, lengths: Sequence[int]) -> Tensor:
        offsets = self.offsets(stack_adjacent_frames(_downsample_heatmaps(heatmaps, features), lengths))
        x, y, t, scale, time_scale = unpack_walks(offsets, lengths, MAX_TIME_OFFSET).unbind(2)
        volume = unpack_walks(features.permute(0, 2, 3, 1), lengths, MAX_TIME_OFFSET)
        t = t.tanh() * time_scale.clamp(0, MAX_TIME_OFFSET)
        warped = warp_volume(volume, {1: t, 2: y.tanh() * scale.relu(), 3: x.tanh() * scale.relu()})
        return pack_walks(warped, lengths, MAX_TIME_OFFSET).permute(0, 3, 1, 2)
