import os
import subprocess
import sys
import threading
from unittest.mock import ANY, Mock

import numpy as np
import pytest
import torch

from gaitcli.runtime import compile_module, cpu
from gaitcli.runtime.preloading import LazyLoader

MODULE, IMAGES = torch.nn.Conv2d(3, 40, 3), torch.rand(5, 3, 8, 8)


@pytest.fixture(autouse=True)
def isolated_home(gait_home, tmp_path, monkeypatch):
    """Start each test with an empty compiled-model cache."""
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))


@pytest.fixture
def build_module():
    """A mock builder that has been called once, to compile `MODULE` into the cache."""
    builder = Mock(return_value=(MODULE, (IMAGES[:2],)))
    compile_and_verify(builder)
    return builder


def compile_and_verify(build_module):
    (actual,) = compile_module("tiny", build_module, "cpu", force_float32=True)(IMAGES.numpy())
    np.testing.assert_allclose(actual, MODULE(IMAGES).detach(), atol=1e-5)


def test_module_is_converted_once(build_module):
    compile_and_verify(build_module)
    assert build_module.call_count == 1


def test_corrupt_blob_is_replaced(build_module, tmp_path):
    (path,) = tmp_path.rglob("*.blob")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    for _ in range(2):
        compile_and_verify(build_module)
        assert build_module.call_count == 2


@pytest.mark.parametrize(("is_stale", "blob_count"), [(False, 2), (True, 1)])
def test_source_change_recompiles_and_evicts_only_stale_blobs(
    is_stale, blob_count, build_module, tmp_path, monkeypatch
):
    if is_stale:
        os.utime(next(tmp_path.rglob("*.blob")), (0, 0))
    monkeypatch.setattr(cpu, "_hash_source_code", lambda: "changed")
    compile_and_verify(build_module)
    assert build_module.call_count == 2
    assert len(list(tmp_path.rglob("*.blob"))) == blob_count


def test_parallel_rows_keep_their_order():
    class Difference(torch.nn.Module):
        def forward(self, left, right):
            return left - right

    module, left, right = Difference(), torch.rand(21, 4, 3), torch.rand(21, 4, 3)
    examples = left[:1], right[:1]
    runner = compile_module("rows", lambda: (module, examples), "cpu", dynamic_axes=(), force_float32=True)
    for row_count in 1, 2, 21:
        (actual,) = runner(left[:row_count].numpy(), right[:row_count].numpy())
        np.testing.assert_allclose(actual, module(left, right)[:row_count], atol=1e-5)


def test_only_a_compiled_network_is_preloaded():
    build_threads, load_threads, test_thread = [], [], threading.current_thread()

    def build_relu():
        build_threads.append(threading.current_thread())
        return torch.nn.ReLU(), (torch.zeros(2, 3),)

    def load_runner():
        runner = compile_module("relu", build_relu, "cpu", force_float32=True)
        load_threads.append(threading.current_thread())
        return runner

    for loader in LazyLoader(load_runner), LazyLoader(load_runner):
        for _ in range(2):
            loader.preload()
            assert loader()(np.float32([[-1, 0, 2]]))[0].tolist() == [[0, 0, 2]]
    assert build_threads == [test_thread]
    assert [thread is test_thread for thread in load_threads] == [True, False]


def test_absent_openvino_device_falls_back_to_the_cpu_with_one_warning(build_module, monkeypatch, caplog):
    monkeypatch.setenv("GAIT_OPENVINO_DEVICE", "gpu.99")
    for _ in range(2):
        compile_and_verify(build_module)
    assert build_module.call_count == 1
    assert caplog.text.count("GAIT_OPENVINO_DEVICE=GPU.99 is unusable") == 1


def test_requested_openvino_device_compiles_and_imports_its_own_blob(build_module, monkeypatch):
    """The core is replaced by one that runs every device on the CPU."""
    core, proxy = cpu.get_openvino_core(), Mock()
    proxy.get_property.side_effect = lambda device, name: f"{device} {name}"
    proxy.compile_model.side_effect = lambda model, _, config: core.compile_model(model, "CPU", config)
    proxy.import_model.side_effect = lambda blob, _, config: core.import_model(blob, "CPU", config)
    monkeypatch.setattr(cpu, "get_openvino_core", lambda: proxy)
    monkeypatch.setenv("GAIT_OPENVINO_DEVICE", "GPU")
    for _ in range(2):
        compile_and_verify(build_module)
    for method in proxy.compile_model, proxy.import_model:
        method.assert_called_once_with(ANY, "GPU", {"INFERENCE_PRECISION_HINT": "f32"})


def test_openvino_converter_is_imported_only_when_it_is_called():
    script = """
import sys
from gaitcli.runtime.cpu import get_openvino_core
get_openvino_core()
import openvino
assert "openvino.tools.ovc" not in sys.modules
try:
    openvino.convert_model("absent.onnx")
except Exception:
    assert sys.modules["openvino.tools.ovc"]
else:
    sys.exit("an absent file was converted")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
