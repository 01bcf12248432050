"""Inference optimization of HiH: batch norm, ReLU and shortcuts are fused into the convolutions.

On a GPU, those element-wise passes over the feature maps otherwise take longer than the convolutions.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from ..layers import Shortcut
from ..temporal_ops import convolve_along_time
from .network import HiH


class FoldedConv(nn.Module):
    """Computes relu(norm(conv(features)) + residual), in one cuDNN kernel on a GPU."""

    def __init__(self, conv: Any, norm: Any) -> None:
        super().__init__()
        self.stride, self.padding = conv.stride, conv.padding
        self.weight, self.bias = _fold_weights(conv, norm)

    def forward(self, features: Tensor, residual: Any = None) -> Tensor:
        features, options = features.to(self.weight.dtype), (self.stride, self.padding, (1, 1), 1)
        if not features.is_cuda:
            output = functional.conv2d(features, self.weight, self.bias, *options)
            return (output if residual is None else output.add_(residual)).relu_()
        if residual is None:
            return torch.cudnn_convolution_relu(features, self.weight, self.bias, *options)
        return torch.cudnn_convolution_add_relu(features, self.weight, residual, 1, self.bias, *options)


class FoldedTemporalConv(FoldedConv):
    """A `TemporalConv` fused with its batch norm and ReLU."""

    def forward(self, features: Tensor, lengths: Sequence[int]) -> Tensor:  # type: ignore[override]
        return convolve_along_time(super().forward, features, lengths, self.padding[0])


class FoldedShortcut(FoldedConv):
    """A projecting `Shortcut` fused into one convolution."""

    def __init__(self, shortcut: Shortcut) -> None:
        super().__init__(*shortcut)
        self.input_stride = shortcut.stride

    def forward(self, features: Tensor, residual: Any = None) -> Tensor:
        # Slice first: cuDNN's strided 1x1 kernel is several times slower.
        subsampled = features[:, :, :: self.input_stride, :: self.input_stride]
        return super().forward(subsampled.contiguous(memory_format=torch.channels_last), residual)


def _fold_weights(conv: Any, norm: Any) -> tuple[nn.Parameter, nn.Parameter]:
    weight, bias = fuse_conv_bn_weights(
        conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return weight, bias


def _fold_block(block: Any) -> None:
    block.shortcut = shortcut = FoldedShortcut(block.shortcut)
    for layer in filter(None, [*block.branches, block.refine]):
        layer.space.convs = nn.ModuleList(FoldedConv(conv, layer.space.norm) for conv in layer.space.convs)
        if layer is block.refine:  # no ReLU follows, so its bias merges into the shortcut's
            layer.time.weight, bias = _fold_weights(layer.time, layer.norm)
            shortcut.bias.add_(bias)
        else:
            layer.time = FoldedTemporalConv(layer.time, layer.norm)
        layer.space.norm = layer.space.relu = layer.norm = layer.relu = nn.Identity()


@torch.no_grad()
def fold_batch_norm[Network: nn.Module](network: Network, precision: torch.dtype = torch.float32) -> Network:
    """Return an inference-only copy of `network` in which every `HiH` submodule is fused.

    Fused weights have the dtype `precision`. In half precision, the copy must run under autocast.
    """
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for hih in [module for module in network.modules() if isinstance(module, HiH)]:
        hih.stem = nn.Sequential(FoldedConv(hih.stem[0], hih.stem[1]).to(precision))
        for stage in hih.stage1, hih.stage2, hih.stage3, hih.stage4:
            for block in stage:
                _fold_block(block)
            stage.to(precision)
    return network
