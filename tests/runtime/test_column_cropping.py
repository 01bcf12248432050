import numpy as np
import openvino
from hypothesis import given, settings
from hypothesis import strategies as st
from openvino import opset13 as ops

from gaitcli.runtime.column_cropping import crop_columns
from gaitcli.runtime.graph import observe_values

SIZE, CHANNELS = 128, 4


def build_model(rng):
    """Return a model with feature maps at strides 16, 32 and 64, whose kernels reach into the margins."""

    def add_depthwise(features, size, stride, pad):
        weights = rng.normal(size=(CHANNELS, 1, 1, size, size)).astype(np.float32)
        return ops.relu(ops.group_convolution(features, weights, [stride] * 2, [pad] * 2, [pad] * 2, [1, 1]))

    parameter = ops.parameter([1, SIZE, SIZE, CHANNELS])
    features = add_depthwise(ops.transpose(parameter, np.array([0, 3, 1, 2])), 16, 16, 0)
    features = add_depthwise(features, 5, 1, 2)
    features = add_depthwise(ops.pad(features, [0, 0, 1, 1], [0, 0, 1, 1], "constant"), 3, 2, 0)
    pooled = ops.max_pool(features, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2])
    return openvino.Model([pooled.output(0)], [parameter])


@settings(max_examples=5)
@given(st.integers(0, 1000), st.sampled_from([16, 32, 48]))
def test_output_is_exact_if_the_margins_equal_their_calibration(seed, margin):
    rng = np.random.default_rng(seed)
    model, image = build_model(rng), rng.normal(size=(1, SIZE, SIZE, CHANNELS)).astype(np.float32)
    (expected,) = observe_values(model, model.get_results()[0].input_values(), [[image]])
    crop_columns(model, margin, [[image]])
    (actual,) = observe_values(model, model.get_results()[0].input_values(), [[image[:, :, margin:-margin]]])
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
