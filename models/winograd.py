"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for CPUs that have only float32.

A 4x4 output tile takes 36 multiplications per pair of channels instead of 144. The result differs from a
direct convolution by about 1e-5 of its maximum.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MIN_CHANNELS, MIN_TILES = 64, 128  # below either, the transforms cost more than they save
TILES_PER_THREAD = 256  # transformed at once, so that they stay in the cache

# The paper's one-dimensional matrices B^T, G and A^T. Their Kronecker squares act on flattened tiles.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
INPUT_TRANSFORM, KERNEL_TRANSFORM, OUTPUT_TRANSFORM = (
    torch.kron(torch.tensor(matrix), torch.tensor(matrix)) / divisor
    for matrix, divisor in ((_INPUT, 1), (_KERNEL, 24**2), (_OUTPUT, 1))
)


def _count_tiles(images: Tensor) -> int:
    """Return the number of output tiles in one of `images` [n, channels, height, width]."""
    return math.ceil(images.shape[2] / 4) * math.ceil(images.shape[3] / 4)


def _iter_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split `tensors` [n, channels, height, width] into matching views [images, height, width, channels]."""
    image_count = math.ceil(TILES_PER_THREAD * torch.get_num_threads() / _count_tiles(tensors[0]))
    return zip(*(tensor.permute(0, 2, 3, 1).split(image_count) for tensor in tensors), strict=True)


def _transform_tiles(images: Tensor, transform: Tensor, overlap: int) -> Tensor:
    """Map `images` [n, height, width, channels] to [36, tiles, channels]. Tiles extend `overlap` pixels."""
    _, height, width, channels = images.shape
    padded = functional.pad(images, (0, 0, overlap, -width % 4 + overlap, overlap, -height % 4 + overlap))
    tiles = padded.unfold(1, 4 + 2 * overlap, 4).unfold(2, 4 + 2 * overlap, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(transform.shape[1], -1)).view(36, -1, channels)


def _convolve(images: Tensor, weight: Tensor) -> Tensor:
    image_count, in_channels, height, width = images.shape
    kernels = (KERNEL_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, in_channels, -1)
    row_count, column_count = math.ceil(height / 4), math.ceil(width / 4)
    output = torch.empty(image_count, len(weight), height, width, memory_format=torch.channels_last)
    for chunk, target in _iter_chunks(images, output):
        tiles = OUTPUT_TRANSFORM @ (_transform_tiles(chunk, INPUT_TRANSFORM, 1) @ kernels).flatten(1)
        tiles = tiles.view(4, 4, len(chunk), row_count, column_count, -1).permute(2, 3, 0, 4, 1, 5)
        target.copy_(tiles.flatten(3, 4).flatten(1, 2)[:, :height, :width])
    return output


class WinogradConvolution(torch.autograd.Function):
    """`apply(images, weight)` equals `conv2d(images, weight, padding=1)` for float32 3x3 kernels."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(images, weight)
        return _convolve(images, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        images, weight = context.saved_tensors
        products = weight.new_zeros(36, *weight.shape[:2])
        for chunk, gradient_chunk in _iter_chunks(images, gradient):
            gradient_tiles = _transform_tiles(gradient_chunk, OUTPUT_TRANSFORM.T, 0)
            products.baddbmm_(gradient_tiles.mT, _transform_tiles(chunk, INPUT_TRANSFORM, 1))
        weight_gradient = (products.flatten(1).T @ KERNEL_TRANSFORM).view(weight.shape)
        return _convolve(gradient, weight.transpose(0, 1).flip(2, 3)), weight_gradient


def _is_eligible(images: Tensor, weight: Tensor, options: tuple[Any, ...]) -> bool:
    """Return whether Winograd is applicable and faster. `options` are stride, padding, dilation, groups."""
    return (
        options == ((1, 1), (1, 1), (1, 1), 1)
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and (images.ndim, images.dtype) == (4, torch.float32)
        and not torch.is_autocast_enabled("cpu")
        and min(images.shape[2:]) >= 4
        and len(images) * _count_tiles(images) >= MIN_TILES
    )


class WinogradMode(TorchFunctionMode):
    """A context in which the eligible `nn.Conv2d` layers of any network use `WinogradConvolution`."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.conv2d and len(args) == 7 and _is_eligible(args[0], args[1], args[3:]):
            images, weight, bias = args[:3]
            output = WinogradConvolution.apply(images, weight)
            return output if bias is None else output.add_(bias[:, None, None])
        return function(*args, **(kwargs or {}))


def accelerate_convolutions(device: torch.device | str) -> AbstractContextManager[Any]:
    """Return a `WinogradMode` if `device` is an AVX2 CPU, the only kind on which its speed was measured."""
    is_avx2 = torch.device(device).type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return WinogradMode() if is_avx2 else nullcontext()
