"""Device selection and the GPU runner's batching, on any device. `tests/cuda` tests the networks on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli import runtime
from gaitcli.errors import UsageError
from gaitcli.runtime import resolve_device
from gaitcli.runtime.gpu import GpuMemoryError, GpuRunner


class MemoryLimitedModule(torch.nn.Module):
    """Runs out of memory on batches larger than `max_batch_size`."""

    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size, self.batch_sizes = max_batch_size, set()

    def forward(self, left, right):
        if len(left) > self.max_batch_size:
            raise torch.OutOfMemoryError
        self.batch_sizes.add(len(left))
        return left + right, left - right


def create_runner(module):
    return GpuRunner(module, resolve_device(None), batch_sizes=[32], force_float32=True)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=3), st.integers(1, 40))
def test_inputs_run_in_one_batch_size_that_fits_in_memory(row_counts, max_batch_size):
    module = MemoryLimitedModule(max_batch_size)
    runner = create_runner(module)
    for row_count in row_counts:
        left, right = np.random.default_rng(row_count).random((2, row_count, 3), np.float32)
        np.testing.assert_array_equal(runner(left, right), [left + right, left - right])
    (batch_size,) = module.batch_sizes
    assert batch_size > min(max_batch_size, 32) / 2


@pytest.mark.parametrize(("row_count", "expected"), [(3, {8}), (100, {8}), (128, {256}), (260, {8, 256})])
def test_large_batch_size_is_used_only_if_half_full(row_count, expected):
    module, rows = MemoryLimitedModule(256), np.arange(row_count, dtype=np.float32)
    runner = GpuRunner(module, resolve_device(None), (8, 256), force_float32=True)
    np.testing.assert_array_equal(runner(rows, rows)[0], 2 * rows)
    assert module.batch_sizes == expected


def test_insufficient_memory_for_one_row_raises_gpu_memory_error():
    with pytest.raises(GpuMemoryError, match="out of memory"):
        create_runner(MemoryLimitedModule(0))(*np.zeros((2, 4), np.float32))


class HalfPrecisionFaultModule(torch.nn.Module):
    """Doubles its input, but returns NaN in half precision if `is_faulty`."""

    def __init__(self, is_faulty):
        super().__init__()
        self.is_faulty, self.half_precision_calls = is_faulty, []

    def forward(self, values):
        self.half_precision_calls.append(torch.is_autocast_enabled(values.device.type))
        return values * (torch.nan if self.is_faulty and self.half_precision_calls[-1] else 2)


@pytest.mark.parametrize("keep_on_device", [False, True])
@pytest.mark.parametrize(("is_faulty", "expected"), [(False, [True, True]), (True, [True, False, False])])
def test_only_nan_in_half_precision_switches_to_float32(is_faulty, expected, keep_on_device, caplog):
    module = HalfPrecisionFaultModule(is_faulty)
    runner = GpuRunner(module, resolve_device(None), batch_sizes=[4], keep_on_device=keep_on_device)
    assert [runner(np.ones(3, np.float32))[0].tolist() for _ in range(2)] == [[2, 2, 2]] * 2
    assert module.half_precision_calls == expected
    assert caplog.text.count("using float32") == is_faulty


def test_graph_module_keeps_half_precision_weights_until_they_yield_nan():
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), HalfPrecisionFaultModule(is_faulty=True))
    runner = GpuRunner(module, resolve_device(None), batch_sizes=[1], use_cuda_graphs=True)
    assert module[0].weight.dtype == torch.float16
    assert np.isfinite(runner(np.ones((1, 2, 4, 4), np.float32))).all()


@pytest.fixture
def unusable_gpu(monkeypatch):
    """Simulate a GPU that torch lists but cannot use."""
    if torch.cuda.is_available():
        pytest.skip("requires a machine without CUDA")
    monkeypatch.setattr(runtime, "count_gpus", lambda: 1)
    runtime._is_gpu_usable.cache_clear()


def test_unusable_gpu_falls_back_to_the_cpu_with_one_warning(unusable_gpu, caplog):
    assert [resolve_device(None) for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("cannot use GPU 0") == 1


def test_unusable_gpu_is_rejected_when_requested(unusable_gpu):
    with pytest.raises(UsageError, match="cannot use GPU 0"):
        resolve_device("cuda")


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:"])
def test_invalid_device_is_rejected(name):
    with pytest.raises(UsageError, match=name):
        resolve_device(name)
