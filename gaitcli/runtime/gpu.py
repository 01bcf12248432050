"""GPU inference in half precision with fixed batch sizes, and transfers that do not block the host.

The code runs on any torch device, so that a CPU can test it. Only CUDA uses graphs and pinned memory.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gaitcli.errors import GaitError

logger = logging.getLogger(__name__)

CALLS_BEFORE_GRAPH = 4  # A shape that occurs less often does not repay the capture.
MAX_GRAPHS = 2  # Each CUDA graph has its own memory pool.


class GpuMemoryError(GaitError):
    """The GPU has insufficient memory even for the smallest batch."""

    def __init__(self, message: str = "the GPU is out of memory: free some, or set device to cpu") -> None:
        super().__init__(message, parameters=("device",))


class GpuRunner:
    """Runs `module` on `device`. See `compile_module` for the options.

    Inputs are split or padded to `batch_sizes`, because cuDNN takes about a second to plan each new shape.
    A size other than the smallest is used only if the rows fill at least half of it. The largest size is
    halved whenever the GPU runs out of memory.

    If half precision yields NaN, as on the GTX 16 series, that call is repeated in float32, and so are all
    later ones. With `keep_on_device` only the first call is checked, because the check waits for the GPU.
    """

    def __init__(
        self,
        module: nn.Module,
        device: str,
        batch_sizes: Sequence[int],
        force_float32: bool = False,
        use_cuda_graphs: bool = False,
        keep_on_device: bool = False,
    ) -> None:
        self._module = module.eval().to(device)
        self._device, self._batch_sizes = torch.device(device), sorted(batch_sizes)
        self._use_float16, self._keep_on_device = not force_float32, keep_on_device
        self._use_cuda_graphs = use_cuda_graphs and self._device.type == "cuda"
        self._checks_for_nan = not force_float32
        if use_cuda_graphs and self._use_float16:
            _convert_convolutions(self._module)
        self._forward = self._create_forward()

    def __call__(self, *inputs: np.ndarray | Tensor) -> list[Any]:
        """Return the float32 outputs for `inputs`. Raises `GpuMemoryError` if one row does not fit."""
        start, results = 0, []
        while (remaining_count := len(inputs[0]) - start) > 0:
            filled_sizes = (size for size in self._batch_sizes if size <= 2 * remaining_count)
            batch_size = max(filled_sizes, default=self._batch_sizes[0])
            try:
                results.append(self._run_batch([x[start : start + batch_size] for x in inputs], batch_size))
                start += batch_size
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise GpuMemoryError from None
                self._batch_sizes = [min(size, batch_size // 2) for size in self._batch_sizes]
        outputs = results[0] if len(results) == 1 else list(map(torch.cat, zip(*results, strict=True)))
        if self._checks_for_nan and any(output.isnan().any() for output in outputs):
            self._switch_to_float32()
            return self(*inputs)
        self._checks_for_nan &= not self._keep_on_device
        return outputs if self._keep_on_device else [output.cpu().numpy() for output in outputs]

    def _create_forward(self) -> Callable[..., Any]:
        return CudaGraphCache(self._module) if self._use_cuda_graphs else self._module

    def _switch_to_float32(self) -> None:
        logger.warning("half precision yields NaN on %s; using float32, which is slower", self._device)
        self._use_float16 = self._checks_for_nan = False
        self._module.float()
        self._forward = self._create_forward()  # The captured graphs use half precision.

    def _run_batch(self, inputs: list[np.ndarray | Tensor], batch_size: int) -> list[Tensor]:
        row_count, tensors = len(inputs[0]), [to_device(x, self._device) for x in inputs]
        if row_count < batch_size:
            indices = torch.arange(batch_size, device=self._device) % row_count
            tensors = [tensor[indices] for tensor in tensors]
        autocast = torch.autocast(self._device.type, torch.float16, self._use_float16, cache_enabled=False)
        with torch.cuda.device_of(tensors[0]), torch.inference_mode(), autocast:
            outputs = self._forward(*tensors)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        # The copy is required because a CUDA graph overwrites its output buffers on the next call.
        return [output[:row_count].to(torch.float32, copy=True) for output in outputs]


def _convert_convolutions(module: nn.Module) -> None:
    """Store the weights as cuDNN reads them. A graph would otherwise convert each one on every replay."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]


class CudaGraphCache:
    """Replays `module` as a CUDA graph for recurring input shapes, which avoids launching each kernel.

    A module that cannot be captured, because it waits for the GPU, runs without graphs after one warning.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._is_capturable = module, True
        self._call_counts: Counter[tuple] = Counter()
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        """Return the module's outputs for `inputs`. The next call may overwrite them."""
        shapes = tuple(x.shape for x in inputs)
        self._call_counts[shapes] += 1
        is_due = self._call_counts[shapes] == CALLS_BEFORE_GRAPH and len(self._graphs) < MAX_GRAPHS
        if is_due and self._is_capturable:
            try:
                self._graphs[shapes] = self._capture_graph([x.clone() for x in inputs])
            except RuntimeError as error:
                logger.warning("CUDA graph capture failed (%s); inference is slower", error)
                self._is_capturable = False
        if shapes not in self._graphs:
            return self._module(*inputs)
        graph, static_inputs, static_outputs = self._graphs[shapes]
        for static_input, x in zip(static_inputs, inputs, strict=True):
            static_input.copy_(x)
        graph.replay()
        return static_outputs

    def _capture_graph(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The outer context also restores the current stream, which `torch.cuda.graph` omits on an error.
        with torch.cuda.stream(stream):
            self._module(*inputs)  # cuBLAS allocates a workspace for each stream on first use.
            # In the default mode, a CUDA call in any other thread would invalidate the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                return graph, inputs, self._module(*inputs)


def to_device(array: np.ndarray | Tensor, device: str | torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the work that is queued there."""
    if isinstance(array, Tensor):
        return array.to(device)
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staging = torch.empty(array.shape, dtype=dtype, pin_memory=torch.device(device).type == "cuda")
    # `Tensor.pin_memory` would start an OpenMP team in each calling thread.
    np.copyto(staging.numpy(), array)
    return staging.to(device, non_blocking=True)


class PendingResults[Result](Sequence[Result]):
    """The list `decode(*arrays)`, where `arrays` are the host's copies of `tensors`.

    The transfer is queued at once. The first access waits for it, but not for work that was queued later.
    """

    def __init__(self, tensors: Sequence[Tensor], decode: Callable[..., list[Result]]) -> None:
        # With `non_blocking`, torch allocates the copy in pinned memory.
        self._copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
        device, self._decode = tensors[0].device, decode
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @cached_property
    def _results(self) -> list[Result]:
        if self._event is not None:
            self._event.synchronize()
        return self._decode(*(copy.numpy() for copy in self._copies))

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]
