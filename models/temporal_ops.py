"""Temporal operations on packed walks. No operation mixes frames of different walks.

Packed walks are concatenated to [sum(lengths), ...], where `lengths` holds the frame count of each walk.
Feature maps are [frames, channels, height, width] in channels-last memory format, so that regrouping them by
walk or by strip needs no copy.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from .packed_convolution import convolve_packed_walks


class PaddedLengths(list[int]):
    """Lengths of walks that are each followed by padding frames.

    Isolating such walks only requires zeroing the padding, whereas packed walks must be copied. This layout
    is for inference only, because batch norm would include the padding in its training statistics.

    Args:
        lengths: Frame count of each walk.
        padded_lengths: Frame count of each walk, including its padding.
        device: Device of `padding_indices`.
    """

    def __init__(self, lengths: Sequence[int], padded_lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths)
        self.padded_lengths = padded_lengths
        spans = zip([0, *accumulate(padded_lengths[:-1])], lengths, padded_lengths, strict=True)
        indices = [start + frame for start, length, padded in spans for frame in range(length, padded)]
        self.padding_indices = torch.tensor(indices).to(device, non_blocking=True)


def pad_walks(
    inputs: Sequence[Tensor], lengths: Sequence[int], gap: int, stride: int
) -> tuple[Sequence[Tensor], Sequence[int]]:
    """Insert padding frames between packed walks of unequal lengths.

    Args:
        inputs: Tensors of shape [sum(lengths), ...].
        lengths: Frame count of each walk.
        gap: Minimum number of padding frames after each walk.
        stride: Each walk starts at a multiple of this index.

    Returns:
        The padded tensors and their `PaddedLengths`, or `inputs` and `lengths` if all lengths are equal.
    """
    if _are_all_equal(lengths):
        return inputs, lengths
    padded = [-(-(length + gap) // stride) * stride for length in lengths]
    # Round the total up to one of four values per power of two, so that cached convolution plans are reused.
    padded[-1] += -sum(padded) % (stride << max((sum(padded) // stride - 1).bit_length() - 3, 0))
    spans = zip([0, *accumulate(lengths[:-1])], lengths, padded, strict=True)
    indices = torch.cat([start + torch.arange(size).clamp(max=length - 1) for start, length, size in spans])
    indices = indices.to(inputs[0].device, non_blocking=True)
    return [tensor[indices] for tensor in inputs], PaddedLengths(lengths, padded, indices.device)


def _are_all_equal(lengths: Sequence[int]) -> bool:
    # The first length is symbolic during export, so it must not be compared with itself.
    return all(length == lengths[0] for length in lengths[1:])


def _compute_indices(count: int, lengths: Sequence[int], gaps: Sequence[int], device: torch.device) -> Tensor:
    """Return the indices of `count` packed frames after `gaps[i]` frames are inserted behind walk i."""
    shifts = torch.tensor([0, *accumulate(gaps[:-1])], device=device)
    repeats = torch.tensor(lengths, device=device)
    return torch.arange(count, device=device) + shifts.repeat_interleave(repeats, output_size=count)


def unpack_walks(frames: Tensor, lengths: Sequence[int], gap: int) -> Tensor:
    """Regroup packed `frames` as [sequences, time, ...].

    Equal `lengths` give one sequence per walk. Unequal ones give a single sequence, with `gap` zero frames
    after each walk. With `PaddedLengths`, the padding of `frames` is zeroed in place.
    """
    if isinstance(lengths, PaddedLengths):
        return frames.index_fill_(0, lengths.padding_indices, 0)[None]
    if _are_all_equal(lengths):
        return frames.reshape(len(lengths), -1, *frames.shape[1:])
    sequence = frames.new_zeros(len(frames) + gap * len(lengths), *frames.shape[1:])
    indices = _compute_indices(len(frames), lengths, [gap] * len(lengths), frames.device)
    return sequence.index_copy_(0, indices, frames)[None]


def pack_walks(sequences: Tensor, lengths: Sequence[int], gap: int) -> Tensor:
    """Invert `unpack_walks` on `sequences`, given the same `lengths` and `gap`."""
    frames = sequences.flatten(0, 1)
    if isinstance(lengths, PaddedLengths) or _are_all_equal(lengths):
        return frames
    indices = _compute_indices(sum(lengths), lengths, [gap] * len(lengths), frames.device)
    return frames.index_select(0, indices)


def convolve_along_time(
    convolve: Callable[[Tensor], Tensor], features: Tensor, lengths: Sequence[int], radius: int
) -> Tensor:
    """Apply a 2D convolution over the (time, pixel) axes of packed walks.

    Args:
        convolve: Maps [sequences, channels, time, pixels] to the same time and pixel extents.
        features: [frames, channels, height, width].
        lengths: Frame count of each walk.
        radius: Temporal radius of the kernel, in frames.

    Returns:
        [frames, output channels, height, width].
    """
    height, width = features.shape[2:]
    sequences = unpack_walks(features.permute(0, 2, 3, 1).flatten(1, 2), lengths, radius)  # [n, t, hw, c]
    sequences = convolve(sequences.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    frames = pack_walks(sequences, lengths, radius)
    return frames.reshape(-1, height, width, frames.shape[2]).permute(0, 3, 1, 2)


class TemporalConv(nn.Conv2d):
    """Bias-free `kernel_size`x1x1 convolution on packed feature maps."""

    def __init__(self, in_channels: int, channels: int, kernel_size: int = 3) -> None:
        super().__init__(in_channels, channels, (kernel_size, 1), padding=(kernel_size // 2, 0), bias=False)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:  # type: ignore[override]
        if self.training and self.kernel_size[0] == 3 and not _are_all_equal(lengths):
            return convolve_packed_walks(features, self.weight, lengths)
        return convolve_along_time(super().forward, features, lengths, self.kernel_size[0] // 2)


class VolumeConv(nn.Conv3d):
    """Bias-free 3x3x3 convolution on `strip_count` separately padded horizontal strips, sharing weights."""

    def __init__(self, in_channels: int, channels: int, stride: int = 1, strip_count: int = 1) -> None:
        super().__init__(in_channels, channels, 3, (1, stride, stride), padding=1, bias=False)
        self.strip_count = strip_count

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:  # type: ignore[override]
        volume = unpack_walks(features.permute(0, 2, 3, 1), lengths, 1)  # [n, t, h, w, c]
        strips = volume.unflatten(2, (self.strip_count, -1)).transpose(1, 2).flatten(0, 1)
        strips = super().forward(strips.permute(0, 4, 1, 2, 3)).permute(0, 2, 3, 4, 1)
        volume = strips.unflatten(0, (-1, self.strip_count)).transpose(1, 2).flatten(2, 3)
        return pack_walks(volume, lengths, 1).permute(0, 3, 1, 2)


def stack_adjacent_frames(images: Tensor, lengths: Sequence[int]) -> Tensor:
    """Stack the previous, current and next of `images` [frames, h, w] as channels: [frames, 3, h, w].

    A 3x3 convolution of the result equals a 3x3x3 convolution of each walk in `lengths`.
    """
    padded = functional.pad(unpack_walks(images, lengths, 1), (0, 0, 0, 0, 1, 1))
    # Stack whole images: OpenVINO would interleave a last axis one element at a time.
    stacked = torch.stack([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], dim=2)
    return pack_walks(stacked, lengths, 1).contiguous(memory_format=torch.channels_last)


def extract_windows(frames: Tensor, lengths: Sequence[int], size: int, dilation: int = 1) -> Tensor:
    """Return a centred window of `size` frames, `dilation` apart, for each of `frames` [frames, a, b].

    The result is [frames, size, a, b], and zero beyond the ends of each walk in `lengths`.
    """
    radius = size // 2 * dilation
    padded = functional.pad(unpack_walks(frames, lengths, radius), (0, 0, 0, 0, radius, radius))
    shifted = [padded[:, start : start - 2 * radius or None] for start in range(0, 2 * radius + 1, dilation)]
    return pack_walks(torch.stack(shifted, dim=2), lengths, radius)


def group_frames(frames: Tensor, lengths: Sequence[int], size: int) -> tuple[Tensor, list[int]]:
    """Split each walk in `frames` into groups of `size` frames, dropping the remainder of its length.

    Returns:
        The groups, [groups, size, ...], and the group count of each walk.
    """
    counts = [length // size for length in lengths]
    if isinstance(lengths, PaddedLengths):
        counts = PaddedLengths(counts, [padded // size for padded in lengths.padded_lengths], frames.device)
        selected = frames
    elif _are_all_equal(lengths):
        selected = unpack_walks(frames, lengths, 0)[:, : counts[0] * size]
    else:
        truncated, remainders = [count * size for count in counts], [length % size for length in lengths]
        indices = _compute_indices(sum(truncated), truncated, remainders, frames.device)
        selected = frames.index_select(0, indices)
    return selected.reshape(-1, size, *frames.shape[1:]), counts


def reduce_max(values: Tensor, axis: int) -> Tensor:
    """Return the maximum of `values` along `axis`, with a gradient that is safe under `torch.compile`.

    The gradient of `amax` is divided among the elements that equal the result. If the compiler recomputes
    them with different rounding, none is equal, and the gradient is 0 / 0.
    """
    return values.max(axis).values if values.requires_grad else values.amax(axis)


def pool_temporal_max(features: Tensor, lengths: Sequence[int], stride: int) -> tuple[Tensor, list[int]]:
    """Max-pool every `stride` frames of `features`, and return them with the pooled lengths.

    Each of `lengths` must be at least `stride`.
    """
    groups, pooled_lengths = group_frames(features.permute(0, 2, 3, 1), lengths, stride)
    return reduce_max(groups, 1).permute(0, 3, 1, 2), pooled_lengths


def compute_temporal_max(features: Tensor, lengths: Sequence[int]) -> Tensor:
    """Return the maximum of `features` over each walk in `lengths`: [walks, channels, height, width]."""
    frames = features.movedim(1, -1)  # makes the gradient channels-last too
    if isinstance(lengths, PaddedLengths):
        pairs = zip(lengths, lengths.padded_lengths, strict=True)
        segments = [count for length, padded in pairs for count in (length, padded - length)]
        segment_lengths = torch.tensor(segments).to(features.device, non_blocking=True)
        maxima = torch.segment_reduce(frames, "max", lengths=segment_lengths, unsafe=True)
        return maxima[::2].permute(0, 3, 1, 2)
    if _are_all_equal(lengths):
        return reduce_max(unpack_walks(frames, lengths, 0), 1).movedim(-1, 1)
    return torch.stack([reduce_max(walk, 0) for walk in frames.split(list(lengths))]).movedim(-1, 1)


def compute_temporal_mean(frames: Tensor, lengths: Sequence[int]) -> Tensor:
    """Return the mean of `frames` over each walk in `lengths`: [walks, ...]."""
    sequences = unpack_walks(frames, lengths, 0)
    if len(sequences) == len(lengths):
        return sequences.mean(1)
    return torch.stack([walk.mean(0) for walk in frames.split(list(lengths))])


def add_walk_features(frames: Tensor, walk_features: Tensor, lengths: Sequence[int]) -> Tensor:
    """Add each row of `walk_features` [walks, ...] to all `frames` of the matching walk in `lengths`."""
    sequences = unpack_walks(frames, lengths, 0)
    if len(sequences) == len(lengths):
        return (sequences + walk_features[:, None]).flatten(0, 1)
    repeats = torch.tensor(lengths, device=frames.device)
    return frames + walk_features.repeat_interleave(repeats, dim=0, output_size=len(frames))
