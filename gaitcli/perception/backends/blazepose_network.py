"""Reads BlazePose into an OpenVINO model, and optimizes the published weights for upright people.

There are three optimizations:

- The last five layers decode the mask at full resolution. A two-layer head at half resolution, distilled from
  them by `scripts/distil_mask_head.py`, replaces them.
- The side margins of the square window show only background, so they are not computed.
- The encoder's pointwise convolutions run in int8. The mask decoder would lose 2% of the body's area in int8,
  and depthwise convolutions would be no faster.
"""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops
from safetensors.numpy import load_file

from gaitcli.errors import GaitError
from gaitcli.perception.backends.calibration_images import create_calibration_images
from gaitcli.runtime.column_cropping import crop_columns
from gaitcli.runtime.cpu import get_openvino_core
from gaitcli.runtime.quantization import quantize_convolutions

CALIBRATION_IMAGE_COUNT = 24
MIN_EXPANDED_CHANNELS = 64  # Each pointwise convolution of the encoder has this many inputs or outputs.
DECODER_CHANNELS = 48
MIN_ENCODER_HEIGHT = 8  # Smaller feature maps belong to the landmark head.


def read_blazepose(path: Path) -> Any:
    """Read a pose_landmark model, omitting its unused heatmap and 3D outputs.

    Returns:
        An `openvino.Model` from uint8 RGB [1, 256, 256, 3] to landmarks, presence and 256 x 256 mask logits.

    Raises:
        GaitError: `path` is not a BlazePose landmark model.
    """
    try:
        original = get_openvino_core().read_model(path)
        outputs = [original.output(name) for name in ("Identity", "Identity_1", "Identity_2")]
    except (RuntimeError, openvino.frontend.GeneralFailure) as error:
        raise GaitError(f"{path}: damaged, or not a BlazePose pose_landmark model") from error
    preprocessor = openvino.preprocess.PrePostProcessor(openvino.Model(outputs, original.get_parameters()))
    preprocessor.input().tensor().set_element_type(openvino.Type.u8)
    preprocessor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255)
    return preprocessor.build()


def optimize_blazepose(model: Any, head_path: Path, margin: int) -> Any:
    """Apply the optimizations of this module.

    Args:
        model: The result of `read_blazepose` for the published weights. It is unusable afterwards.
        head_path: The weights of the distilled mask head.
        margin: The number of columns to skip on each side.

    Returns:
        A model whose input and mask logits lack `margin` columns on each side. Its landmarks remain in the
        pixels of the whole window.
    """
    images = create_calibration_images(CALIBRATION_IMAGE_COUNT)
    outputs = [*model.outputs[:2], _build_mask_head(find_half_size_features(model), head_path)]
    model = openvino.Model(outputs, model.get_parameters())
    crop_columns(model, margin, [[image[None]] for image in images])
    samples = [[image[None, :, margin:-margin]] for image in images]
    quantize_convolutions(model, samples, _is_encoder_pointwise)
    return model


def _is_encoder_pointwise(convolution: Any) -> bool:
    input_channels = convolution.get_input_shape(0)[1]
    _, output_channels, height, _ = convolution.get_output_shape(0)
    return (
        max(input_channels, output_channels) >= MIN_EXPANDED_CHANNELS
        and output_channels != DECODER_CHANNELS
        and height >= MIN_ENCODER_HEIGHT
    )


def find_half_size_features(model: Any) -> Any:
    """Return the [1, 8, 128, 128] input of the last upsampling layer in the mask decoder of `model`."""
    *_, last_node = (node for node in model.get_ordered_ops() if node.get_type_name() == "Interpolate")
    return last_node.input_value(0)


def _build_mask_head(features: Any, path: Path) -> Any:
    """Append the distilled head to `features`. Each position predicts 2 x 2 output pixels."""
    weights = load_file(path)

    def add_convolution(inputs: Any, layer: str) -> Any:
        kernel, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
        pads = [size // 2 for size in kernel.shape[2:]]
        return ops.add(ops.convolution(inputs, kernel, [1, 1], pads, pads, [1, 1]), bias[None, :, None, None])

    subpixels = add_convolution(ops.relu(add_convolution(features, "hidden")), "pixels")
    # A DepthToSpace layer would be slower, because it first copies the tensor to a planar layout.
    channels_last = ops.transpose(subpixels, np.array([0, 2, 3, 1]))
    blocks = ops.reshape(channels_last, [features.shape[2], -1, 2, 2], False)
    return ops.transpose(blocks, np.array([0, 2, 1, 3])).output(0)
