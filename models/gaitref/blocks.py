"""Skeleton network blocks: ST-GCN, MS-G3D and a temporal convolutional network (TCN).

Features are [frames, joints, channels]. `skeleton` names the graph, and `lengths` holds the frame count of
each packed walk. `pass_count` and `pass_index` select batch norm statistics: see `SharedNorm`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..temporal_ops import TemporalConv, convolve_along_time, extract_windows, reduce_max
from .graph import JOINT_COUNTS, build_multiscale_adjacency, build_spatial_partitions

STGCN_KERNEL_SIZE, TCN_KERNEL_SIZE = 9, 5  # frames
MSG3D_GRAPH_SCALES = 8  # hops; few joint pairs of these skeletons are farther apart
MSG3D_WINDOW_SCALES = 6
MSG3D_WINDOWS = (3, 5)  # frames
MSG3D_DILATIONS = (1, 2, 3, 4)


class SharedNorm(nn.Module):
    """Batch norm with shared affine parameters and separate running statistics for `pass_count` passes.

    GaitRef's encoder reads raw skeletons in pass 0 and refined ones in pass 1. Training normalizes each pass
    by its own batch statistics, so a single running average would match neither at inference.
    """

    def __init__(self, channels: int, pass_count: int) -> None:
        super().__init__()
        self.channels = channels
        self.statistics = nn.ModuleList(nn.BatchNorm1d(channels, affine=False) for _ in range(pass_count))
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, features: Tensor, pass_index: int) -> Tensor:
        rows, norm = features.reshape(-1, self.channels), self.statistics[pass_index]
        if not self.training:  # a single operation, which runtimes fuse and ONNX supports
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            return functional.batch_norm(rows, mean, variance, self.weight, self.bias).reshape(features.shape)
        normalized = norm(rows).reshape(features.shape)
        return normalized * self.weight.to(normalized.dtype) + self.bias.to(normalized.dtype)


class GraphConv(nn.Module):
    """Graph convolution with learned edge weights and one linear map per matrix of `adjacency` [k, n, n]."""

    adjacency: Tensor

    def __init__(self, in_channels: int, channels: int, adjacency: Tensor) -> None:
        super().__init__()
        self.channels = channels
        self.maps = nn.Linear(in_channels, len(adjacency) * channels, bias=False)
        self.register_buffer("adjacency", adjacency.permute(1, 2, 0).flatten(1), persistent=False)
        self.importance = nn.Parameter(torch.ones(self.adjacency.shape))

    def forward(self, features: Tensor) -> Tensor:
        messages = self.maps(features).reshape(-1, self.adjacency.shape[1], self.channels)
        return (self.adjacency * self.importance) @ messages


class Projection(nn.Module):
    """Per-joint linear map followed by batch norm."""

    def __init__(self, in_channels: int, channels: int, pass_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, channels, bias=False)
        self.norm = SharedNorm(channels, pass_count)

    def forward(self, features: Tensor, pass_index: int) -> Tensor:
        return self.norm(self.linear(features), pass_index)


class GraphTemporalConv(nn.Module):
    """Graph convolution to `channels`, batch norm and ReLU, then temporal convolution to `out_channels`."""

    def __init__(
        self, in_channels: int, channels: int, out_channels: int, skeleton: str, pass_count: int
    ) -> None:
        super().__init__()
        self.space = GraphConv(in_channels, channels, build_spatial_partitions(skeleton))
        self.norm = SharedNorm(channels, pass_count)
        self.time = TemporalConv(channels, out_channels, STGCN_KERNEL_SIZE)

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        features = self.norm(self.space(features), pass_index).relu()
        return self.time(features[:, :, None].permute(0, 3, 1, 2), lengths).permute(0, 2, 3, 1).flatten(2)


class STGCNBlock(nn.Module):
    """ST-GCN block (Yan, Xiong and Lin, 2018). The first block, which reads (x, y), has no residual."""

    def __init__(self, in_channels: int, channels: int, skeleton: str, pass_count: int) -> None:
        super().__init__()
        self.body = GraphTemporalConv(in_channels, channels, channels, skeleton, pass_count)
        self.norm = SharedNorm(channels, pass_count)
        self.residual = in_channels > 2
        changes_width = self.residual and in_channels != channels
        self.shortcut = Projection(in_channels, channels, pass_count) if changes_width else None

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        output = self.norm(self.body(features, lengths, pass_index), pass_index)
        if self.residual:
            output = output + (features if self.shortcut is None else self.shortcut(features, pass_index))
        return output.relu()


def _merge_window_axis(stacked: Tensor) -> Tensor:
    """Map `stacked` [frames, window, joints, channels] to [frames, joints, window * channels]."""
    return stacked.transpose(1, 2).flatten(2)


class MultiScaleTCN(nn.Module):
    """MS-TCN: parallel branches (four dilated convolutions, max pooling, pointwise) and a residual."""

    def __init__(self, channels: int, pass_count: int) -> None:
        super().__init__()
        self.branch_width = width = channels // (len(MSG3D_DILATIONS) + 2)
        self.narrow = Projection(channels, channels, pass_count)
        self.dilated = nn.ModuleList(Projection(3 * width, width, pass_count) for _ in MSG3D_DILATIONS)

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        narrowed = self.narrow(features, pass_index)
        split_index = self.branch_width * (len(MSG3D_DILATIONS) + 1)
        *convolved, pooled = narrowed[..., :split_index].relu().split(self.branch_width, dim=2)
        branches = [
            conv(_merge_window_axis(extract_windows(branch, lengths, 3, dilation)), pass_index)
            for conv, branch, dilation in zip(self.dilated, convolved, MSG3D_DILATIONS, strict=True)
        ]
        maxima = reduce_max(extract_windows(pooled, lengths, 3), 1)
        return features + torch.cat([*branches, maxima, narrowed[..., split_index:]], 2)


class WindowGraphConv(nn.Module):
    """G3D: graph convolution over all joints of `window` frames, projected back to the centre frame."""

    def __init__(self, in_channels: int, channels: int, skeleton: str, window: int, pass_count: int) -> None:
        super().__init__()
        self.window, self.joint_count = window, JOINT_COUNTS[skeleton]
        adjacency = build_multiscale_adjacency(skeleton, MSG3D_WINDOW_SCALES, window)
        self.space = GraphConv(in_channels, channels, adjacency)
        self.norm = SharedNorm(channels, pass_count)
        self.collapse = Projection(window * channels, channels, pass_count)

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        nodes = extract_windows(features, lengths, self.window).flatten(1, 2)
        nodes = self.norm(self.space(nodes), pass_index).relu()
        frames = nodes.reshape(-1, self.window, self.joint_count, self.space.channels)
        return self.collapse(_merge_window_axis(frames), pass_index)


class MSG3DBlock(nn.Module):
    """MS-G3D block (Liu et al., 2020), for table 6: the sum of the G3D pathways and the factorized one."""

    def __init__(self, in_channels: int, channels: int, skeleton: str, pass_count: int) -> None:
        super().__init__()
        self.unified = nn.ModuleList(
            WindowGraphConv(in_channels, channels, skeleton, size, pass_count) for size in MSG3D_WINDOWS
        )
        adjacency = build_multiscale_adjacency(skeleton, MSG3D_GRAPH_SCALES)
        self.space = GraphConv(in_channels, channels, adjacency)
        self.norm = SharedNorm(channels, pass_count)
        self.time1, self.time2, self.time3 = (MultiScaleTCN(channels, pass_count) for _ in range(3))

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        factorized = self.norm(self.space(features), pass_index).relu()
        factorized = self.time2(self.time1(factorized, lengths, pass_index).relu(), lengths, pass_index)
        merged = sum((pathway(features, lengths, pass_index) for pathway in self.unified), factorized)
        return self.time3(merged.relu(), lengths, pass_index).relu()


class TCNBlock(nn.Module):
    """Temporal convolution that is fully connected across joints. It is fast on a CPU, and not in a paper."""

    def __init__(self, in_channels: int, channels: int, skeleton: str, pass_count: int) -> None:
        super().__init__()
        self.joint_count, self.residual = JOINT_COUNTS[skeleton], in_channels == channels
        in_width, width = self.joint_count * in_channels, self.joint_count * channels
        padding = 0, TCN_KERNEL_SIZE // 2
        self.time = nn.Conv2d(in_width, width, (1, TCN_KERNEL_SIZE), padding=padding, bias=False)
        self.norm = SharedNorm(width, pass_count)

    def forward(self, features: Tensor, lengths: Sequence[int], pass_index: int) -> Tensor:
        frames = features.flatten(1)[:, None, None].permute(0, 3, 1, 2)
        output = convolve_along_time(self._convolve_transposed, frames, lengths, TCN_KERNEL_SIZE // 2)
        output = self.norm(output.flatten(1), pass_index).relu().unflatten(1, (self.joint_count, -1))
        return features + output if self.residual else output

    def _convolve_transposed(self, sequences: Tensor) -> Tensor:
        """Convolve with time as the width axis: a CPU is several times slower on an image of width 1."""
        return self.time(sequences.transpose(2, 3)).transpose(2, 3)
