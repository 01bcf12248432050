"""A 3x1x1 convolution for training on packed walks of unequal lengths, without copying feature maps.

It convolves all walks as one sequence, then subtracts the terms that crossed a boundary between two walks.
As a custom operator with its own gradient, it also prevents the compiler from fusing indexed reads into the
reductions of batch norm, which makes those dozens of times slower.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def convolve_packed_walks(features: Tensor, weight: Tensor, lengths: Sequence[int]) -> Tensor:
    """Convolve each walk along time, with zero padding.

    Args:
        features: [frames, channels, height, width].
        weight: [output channels, channels, 3, 1].
        lengths: Frame count of each walk.

    Returns:
        [frames, output channels, height, width].
    """
    device_type = features.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    starts = torch.tensor(list(accumulate(lengths[:-1])), device=features.device)
    frames = features.permute(0, 2, 3, 1).flatten(1, 2)
    output = _convolve_frames(frames.to(dtype), weight.to(dtype), starts)
    return output.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)


def _to_image(frames: Tensor) -> Tensor:
    """View `frames` [frames, pixels, channels] as one image with a row per frame."""
    return frames.contiguous()[None].permute(0, 3, 1, 2)


@torch.library.custom_op("gait::convolve_packed_walks", mutates_args=())
def _convolve_frames(frames: Tensor, weight: Tensor, starts: Tensor) -> Tensor:
    """`starts` holds the index of the first frame of every walk except the first."""
    output = functional.conv2d(_to_image(frames), weight, padding=(1, 0))[0].permute(1, 2, 0).contiguous()
    output[starts] -= frames[starts - 1] @ weight[:, :, 0, 0].T
    output[starts - 1] -= frames[starts] @ weight[:, :, 2, 0].T
    return output


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    frames, weight, starts = ctx.saved_tensors
    weight_gradient = torch.ops.aten.convolution_backward(
        _to_image(gradient), _to_image(frames), weight, None,
        [1, 1], [1, 0], [1, 1], False, [0, 0], 1, [False, True, False],
    )[1]  # fmt: skip
    weight_gradient[:, :, 0, 0] -= torch.einsum("spo,spc->oc", gradient[starts], frames[starts - 1])
    weight_gradient[:, :, 2, 0] -= torch.einsum("spo,spc->oc", gradient[starts - 1], frames[starts])
    return _convolve_frames(gradient, weight.transpose(0, 1).flip(2), starts), weight_gradient, None


_convolve_frames.register_fake(lambda frames, weight, _: frames.new_empty(*frames.shape[:2], len(weight)))
_convolve_frames.register_autograd(_compute_gradients, setup_context=_save_inputs)
