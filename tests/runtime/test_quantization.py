import platform

import numpy as np
import openvino
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from openvino import opset13 as ops

from gaitcli.runtime import QuantizationConfig, compile_module
from gaitcli.runtime.graph import observe_values
from gaitcli.runtime.quantization import quantize_convolutions

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="int8 is used only on x86-64"
)


@pytest.mark.parametrize(("contrast", "is_quantized"), [(1, True), (1e-3, False)])
def test_int8_is_used_only_if_inputs_remain_distinguishable(contrast, is_quantized, tmp_path, monkeypatch):
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 16, 3))
    held_out, *samples = torch.rand(1, 16, 12, 12) - 0.5 + contrast * (torch.rand(13, 1, 16, 12, 12) - 0.5)
    config = QuantizationConfig(lambda: [[sample.numpy()] for sample in samples], 0.15)
    runner = compile_module(
        "tiny", lambda: (module, (held_out,)), "cpu", dynamic_axes=(), force_float32=True, quantization=config
    )
    with torch.no_grad():
        error = (torch.from_numpy(runner(held_out.numpy())[0]) - module(held_out)).norm()
        assert error < 0.1 * (module(samples[0]) - module(held_out)).norm()
    assert (error > 1e-3) == is_quantized


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_pointwise_convolution_tolerates_unequal_channel_ranges(seed):
    """Each channel contributes equally, although the scales span a factor of 1000 and the means differ."""
    rng = np.random.default_rng(seed)
    scales = np.logspace(-2, 1, 32, dtype=np.float32).reshape(1, -1, 1, 1)
    inputs = scales * (rng.normal(size=(5, 1, 32, 8, 8)) + rng.normal(0, 10, scales.shape))
    held_out, *samples = [[array] for array in inputs.astype(np.float32)]
    parameter, weights = ops.parameter([1, 32, 8, 8]), rng.normal(size=(16, 32, 1, 1)).astype(np.float32)
    convolution = ops.convolution(parameter, weights / scales, [1, 1], [0, 0], [0, 0], [1, 1])
    model = openvino.Model([convolution], [parameter])

    def infer_held_out():
        return observe_values(model, model.get_results()[0].input_values(), [held_out])[0]

    expected = infer_held_out()
    quantize_convolutions(model, samples, lambda _: True)
    assert 1e-3 < (infer_held_out() - expected).std() / expected.std(axis=(-2, -1)).mean() < 0.05
