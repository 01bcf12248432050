"""Device selection and fast inference: OpenVINO on a CPU, half precision on a GPU."""

import ctypes
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaitcli.errors import UsageError
from gaitcli.runtime import cpu
from gaitcli.runtime.conversion import ModuleBuilder, QuantizationConfig, convert_module
from gaitcli.runtime.cpu import Runner

logger = logging.getLogger(__name__)


def resolve_device(name: str | None) -> str:
    """Validate a device name and return "cpu", "cuda" or "cuda:N".

    Args:
        name: One of those values, or None or "auto" to select CUDA if it is usable and the CPU otherwise.

    Raises:
        UsageError: `name` is invalid, or the device is unavailable.
    """
    if name == "cpu":
        return name
    # Probe only the GPU of this rank, because probing allocates GPU memory.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if name in (None, "auto"):
        return "cuda" if count_gpus() and _is_gpu_usable(local_rank % count_gpus()) else "cpu"
    match = re.fullmatch(r"cuda(?::([0-9]+))?", str(name))
    if not match:
        raise UsageError(f"unknown device {name!r}: use cpu, cuda or cuda:N", parameters=("device",))
    if failure := diagnose_gpu(int(match[1] or local_rank % max(count_gpus(), 1))):
        raise UsageError(f"device {name} is not available: {failure}", parameters=("device",))
    return match[0]


@functools.cache
def count_gpus() -> int:
    """Return the number of CUDA devices. Torch is imported only if the NVIDIA driver is installed."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def diagnose_gpu(index: int) -> str | None:
    """Return why GPU `index` is unusable, or None if it works. Torch may lack kernels for a listed GPU."""
    if index >= count_gpus():
        return f"torch detects {count_gpus()} CUDA devices"
    import torch

    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot use GPU {index} ({str(error).splitlines()[0]})"
    return None


@functools.cache
def _is_gpu_usable(index: int) -> bool:
    """Return whether GPU `index` works. The result is cached, so a failure is logged once."""
    if failure := diagnose_gpu(index):
        logger.warning("%s; falling back to the CPU", failure, extra={"operation": "doctor"})
    return not failure


def compile_module(
    key: str,
    build_module: ModuleBuilder,
    device: str,
    *,
    dynamic_axes: tuple[int, ...] = (0,),
    force_float32: bool = False,
    quantization: QuantizationConfig | None = None,
    gpu_batch_sizes: tuple[int, ...] = (32,),
    use_cuda_graphs: bool = False,
    keep_on_device: bool = False,
) -> Runner:
    """Prepare a torch module for inference on `device`.

    Args:
        key: The cache key of the compiled CPU model. It must change whenever the weights do.
        build_module: Returns the module and example inputs. On a CPU it is called only on a cache miss.
        device: A result of `resolve_device`.
        dynamic_axes: The input axes whose size may vary between calls. If empty, the examples must have a
            batch size of 1, and a CPU runs the rows of a batch in parallel.
        force_float32: Whether to disable the reduced precision (bfloat16, float16) that the hardware offers.
        quantization: Enables int8 convolutions on a CPU.
        gpu_batch_sizes: The sizes to which batches are split or padded on a GPU.
        use_cuda_graphs: Whether to capture a CUDA graph for recurring input shapes. This helps deep, narrow
            modules, and requires that the module never synchronizes with the GPU.
        keep_on_device: Whether a GPU returns tensors, for callers that read only part of the output.

    Returns:
        A function from NumPy inputs to a list of the module's outputs as float32 arrays.
    """
    if device != "cpu":
        from gaitcli.runtime.gpu import GpuRunner

        module, _ = build_module()
        return GpuRunner(module, device, gpu_batch_sizes, force_float32, use_cuda_graphs, keep_on_device)
    key = f"{key}-{dynamic_axes}" + (f"-{quantization.tolerance}" if quantization else "")
    read_model = functools.partial(convert_module, build_module, dynamic_axes, quantization)
    runner = cpu.compile_for_cpu(key, read_model, force_float32=force_float32, multi_stream=not dynamic_axes)
    return runner if dynamic_axes else cpu.parallelize_rows(runner)


def convert_array_like(reference: Any, array: np.ndarray) -> Any:
    """Convert `array` to the type, dtype and device of `reference`, which is an array or a tensor."""
    if isinstance(reference, np.ndarray):
        return array.astype(reference.dtype)
    from gaitcli.runtime.gpu import to_device

    return to_device(array, reference.device).to(reference.dtype)


def decode_on_host[Result](outputs: Sequence[Any], decode: Callable[..., list[Result]]) -> Sequence[Result]:
    """Return `decode(*outputs)`. Tensors become arrays, and are decoded when the result is first read."""
    if isinstance(outputs[0], np.ndarray):
        return decode(*outputs)
    from gaitcli.runtime.gpu import PendingResults

    return PendingResults(outputs, decode)
