"""Data-parallel training under `torchrun`, numerically equivalent to training in one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank and device, and the number of processes."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def broadcast_value(self, value: float) -> float:
        """Return rank 0's `value`. It keeps decisions that depend on a clock equal in all processes."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(tensor, 0)
        return tensor.item()


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    """Join the group that `torchrun` configured, or a group of one. A GPU `device` becomes `LOCAL_RANK`.

    A nested call reuses the group, because a `torchrun` job cannot reliably create a second one.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(0, 1, torch.device(device))
        return
    local_device = torch.device("cpu" if device == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}")
    if local_device.type == "cuda":
        torch.cuda.set_device(local_device)
    if is_outermost := not distributed.is_initialized():
        distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), local_device)
    finally:
        if is_outermost:
            distributed.destroy_process_group()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the differentiable sum of `tensor` over all processes."""
    return _AllReduceSum.apply(tensor)


class _CpuSyncBatchNorm(_BatchNorm):
    """Synchronized batch norm for CPUs. `nn.SyncBatchNorm` supports only GPUs."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any dimension count: this class replaces both 1D and 2D batch norm."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        values = input.movedim(1, -1).flatten(0, -2).double()
        moments = [values.sum(0), values.square().sum(0), torch.full_like(values[0], len(values))]
        total, squares, count = all_reduce_sum(torch.stack(moments))
        mean, variance = total / count, squares / count - (total / count) ** 2
        with torch.no_grad():
            self.get_buffer("running_mean").lerp_(mean.float(), self.momentum or 0)
            self.get_buffer("running_var").lerp_((variance * count / (count - 1)).float(), self.momentum or 0)
        normalized = (input.movedim(1, -1) - mean.float()) * (variance.float() + self.eps).rsqrt()
        output = normalized * self.weight + self.bias if self.affine else normalized
        return output.movedim(-1, 1).to(input.dtype)


def synchronize_batch_norm(network: nn.Module, device: torch.device) -> None:
    """Make the batch norms of `network` on `device` compute statistics over all processes, in place."""
    if device.type != "cpu":
        nn.SyncBatchNorm.convert_sync_batchnorm(network)
    else:
        for module in network.modules():
            if isinstance(module, _BatchNorm):
                module.__class__ = _CpuSyncBatchNorm
