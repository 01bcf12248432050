"""Makes a convolutional OpenVINO model skip the left and right margins of its input.

A network infers positions from the zero padding at the borders of its coarse feature maps, so merely moving
those borders destroys its output. Instead, the omitted columns are assumed to hold their mean activations.
Convolution is linear, so their contribution is a constant that is added to the result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from gaitcli.runtime.graph import Sample, insert_after, observe_values

MIN_CORRECTED_STRIDE = 16  # in input pixels; at finer strides the correction costs time and changes little


def crop_columns(model: Any, margin: int, samples: Sequence[Sample]) -> None:
    """Remove the same fraction of columns, rounded down, from both sides of each feature map in `model`.

    Args:
        model: An `openvino.Model` with one [1, height, width, channels] input, whose kernels wider than one
            pixel are depthwise from `MIN_CORRECTED_STRIDE` on. It is modified in place.
        margin: The number of input columns to remove on each side, a multiple of `MIN_CORRECTED_STRIDE`.
        samples: Inputs of the original width, on which the mean activations are measured.
    """
    (parameter,) = model.get_parameters()
    batch_size, height, width, channels = parameter.shape
    output_widths = {
        node: node.get_output_shape(0)[-1]
        for node in model.get_ordered_ops()
        if node.get_type_name() in ("GroupConvolution", "MaxPool", "Interpolate")
    }
    coarse_nodes = [
        node
        for node, output_width in output_widths.items()
        if node.get_type_name() != "Interpolate" and output_width <= width // MIN_CORRECTED_STRIDE
    ]
    for node in coarse_nodes:
        _absorb_padding(node)
    activations = observe_values(model, [node.input_value(0) for node in coarse_nodes], samples)
    mean_inputs = {node: values.mean(axis=0) for node, values in zip(coarse_nodes, activations, strict=True)}

    parameter.set_partial_shape(openvino.PartialShape([batch_size, height, width - 2 * margin, channels]))
    for node in model.get_ordered_ops():
        output_width = output_widths.get(node, 0)
        output_margin = margin * output_width // width
        if node in mean_inputs:
            _crop_sliding_window(node, mean_inputs[node], output_margin)
        elif node.get_type_name() == "Interpolate":
            _crop_upsampling(node, output_width - 2 * output_margin)
        else:
            node.validate_and_infer_types()


def _get_pads(node: Any) -> np.ndarray:
    """Return the padding of a convolution or pooling `node` as [[top, left], [bottom, right]]."""
    return np.array([node.get_attributes()[name] for name in ("pads_begin", "pads_end")])


def _set_pads(node: Any, pads: np.ndarray) -> None:
    node.set_attribute("auto_pad", "explicit")
    node.set_attribute("pads_begin", pads[0].tolist())
    node.set_attribute("pads_end", pads[1].tolist())
    node.validate_and_infer_types()


def _absorb_padding(node: Any) -> None:
    """Replace a Pad layer before `node` with the padding attributes of `node`."""
    source = node.input_value(0).get_node()
    if source.get_type_name() == "Pad":
        features, *pads = source.input_values()[:3]
        node.input(0).replace_source_output(features)
        _set_pads(node, _get_pads(node) + [pad.get_node().get_data()[2:] for pad in pads])


def _crop_sliding_window(node: Any, mean_input: np.ndarray, output_margin: int) -> None:
    """Adapt a convolution or pooling `node` to its cropped input. `mean_input` has the original width."""
    original_width, pads, attributes = mean_input.shape[-1], _get_pads(node), node.get_attributes()
    input_margin = (original_width - node.get_input_shape(0)[-1]) // 2
    strides = attributes["strides"]
    _set_pads(node, pads + np.array([0, input_margin - output_margin * strides[1]]))
    if not input_margin:
        return
    omitted_input = mean_input.copy()
    omitted_input[..., input_margin:-input_margin] = 0
    if node.get_type_name() == "MaxPool":  # Its input follows a ReLU, so the zeros have no effect.
        pooled = ops.max_pool(
            ops.constant(omitted_input), strides, [1, 1], *pads.tolist(), attributes["kernel"]
        )
        combine, contribution = ops.maximum, pooled.output(0)
    else:
        convolved = ops.group_convolution(omitted_input, node.input_value(1), strides, *pads.tolist(), [1, 1])
        combine, contribution = ops.add, convolved.output(0)
    insert_after(node, lambda output: combine(output, _slice_centre(contribution, output.shape[-1])))


def _crop_upsampling(node: Any, output_width: int) -> None:
    """Make `node` double the size of its cropped input, and keep the central `output_width` columns."""
    node.input(1).replace_source_output(ops.constant(2 * np.array(node.get_input_shape(0))[2:]).output(0))
    node.validate_and_infer_types()
    insert_after(node, lambda output: _slice_centre(output, output_width))


def _slice_centre(features: Any, width: int) -> Any:
    start = (features.shape[-1] - width) // 2
    return ops.slice(features, [start], [start + width], [1], [3])
