"""Quantizes an OpenVINO model's convolutions to int8, with bias correction."""

import logging
import platform
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from openvino import opset13 as ops

from gaitcli.runtime.graph import Sample, insert_after, observe_values

logger = logging.getLogger(__name__)

MIN_CHANNELS = 16  # Narrower inputs are images or coordinates: cheap to convolve and sensitive to rounding.
MAX_WEIGHT = 63  # 7 bits, because a CPU without VNNI sums pairs of products in 16 bits, which can saturate.
CHANNEL_RANGE_EXTENSION = 0.15  # on each side, because a few samples underestimate a single channel's range


class _Quantizer(NamedTuple):
    """A quantized tensor. The original values are approximately `output * scale + offset`."""

    output: Any
    scale: np.ndarray | float = 1
    offset: np.ndarray | float = 0


def quantize_model(model: Any, samples: Sequence[Sample], tolerance: float) -> Any:
    """Quantize the convolutions of `model` to int8 if that preserves its output.

    Args:
        model: The `openvino.Model`, which is not modified.
        samples: Representative inputs. Half calibrate the ranges, and the other half validate the result.
        tolerance: The maximum error of the first output, relative to its variation between samples.

    Returns:
        A quantized copy, or `model` if `tolerance` is exceeded.
    """
    quantized_model = model.clone()
    quantize_convolutions(quantized_model, samples[::2], _has_feature_map_input)
    expected, actual = (
        observe_values(variant, variant.get_results()[0].input_values(), samples[1::2])[0]
        for variant in (model, quantized_model)
    )
    error, variation = np.linalg.norm(actual - expected), np.linalg.norm(expected - expected.mean(0))
    logger.debug("int8 error is %g, output variation %g, tolerance %g", error, variation, tolerance)
    return quantized_model if error <= tolerance * variation else model


def _has_feature_map_input(convolution: Any) -> bool:
    """Return False for images, for coordinates, and for inputs with one skeleton vector per frame."""
    sizes = list(convolution.get_input_partial_shape(0).get_max_shape())[2:]
    return convolution.get_input_shape(1)[1] >= MIN_CHANNELS and min(sizes) > 1


def quantize_convolutions(model: Any, samples: Sequence[Sample], is_selected: Callable[[Any], bool]) -> None:
    """Quantize the convolutions for which `is_selected` is true, in place. Only x86-64 was measured to gain.

    Args:
        model: The `openvino.Model`. It is left unchanged on other architectures.
        samples: The inputs on which the activation ranges are measured.
        is_selected: A predicate on a convolution node.
    """
    nodes = model.get_ordered_ops()
    convolutions = [node for node in nodes if node.get_type_name() == "Convolution" and is_selected(node)]
    if not convolutions or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    observers = [observer.output(0) for node in convolutions for observer in _create_observers(node)]
    statistics = batched(observe_values(model, observers, samples), 3, strict=True)
    kernels = observe_values(model, [node.input_value(1) for node in convolutions], samples[:1])
    quantizers: dict[tuple[Any, Callable], _Quantizer] = {}  # Convolutions with the same input share one.
    for node, (minima, maxima, means), (weights,) in zip(convolutions, statistics, kernels, strict=True):
        # Without an activation function, the ranges of the channels differ widely.
        is_linear_pointwise = minima.min() < 0 and weights[0, 0].size == 1
        quantize = _quantize_per_channel if is_linear_pointwise else _quantize_per_tensor
        features = node.input_value(0)
        if (features, quantize) not in quantizers:
            quantizers[features, quantize] = quantize(features, minima.min(axis=0), maxima.max(axis=0))
        _quantize_convolution(node, quantizers[features, quantize], weights, means.mean(axis=0))


def _create_observers(convolution: Any) -> list[Any]:
    """Return nodes for the minimum, maximum and mean of each input channel."""
    features = convolution.input_value(0)
    axes = [0, *range(2, len(features.partial_shape))]
    return [reduce(features, axes, True) for reduce in (ops.reduce_min, ops.reduce_max, ops.reduce_mean)]


def _quantize_per_tensor(features: Any, minima: np.ndarray, maxima: np.ndarray) -> _Quantizer:
    """Quantize `features` as unsigned if `minima` >= 0 and symmetrically otherwise. Zero stays exact."""
    limit = max(maxima.max(), -minima.min(), 1e-6)
    bounds = [
        ops.constant(np.float32(bound)) for bound in (-limit * 128 / 127 if minima.min() < 0 else 0, limit)
    ]
    return _Quantizer(ops.fake_quantize(features, *bounds, *bounds, 256).output(0))


def _quantize_per_channel(features: Any, minima: np.ndarray, maxima: np.ndarray) -> _Quantizer:
    """Map each channel's range to 0..255. Zero does not stay exact, so the consumer must not pad."""
    extension = CHANNEL_RANGE_EXTENSION * (maxima - minima) + 1e-3
    low, high = minima - extension, maxima + extension
    bounds = [ops.constant(bound) for bound in (low, high, np.float32(0), np.float32(255))]
    return _Quantizer(ops.fake_quantize(features, *bounds, 256).output(0), (high - low) / 255, low)


def _quantize_convolution(
    convolution: Any, quantizer: _Quantizer, weights: np.ndarray, mean_input: np.ndarray
) -> None:
    """Quantize `weights` per output channel, and add a bias that cancels the error at `mean_input`."""
    kernel_axes = tuple(range(1, weights.ndim))
    scaled_weights = weights * quantizer.scale
    scales = np.abs(scaled_weights).max(kernel_axes, keepdims=True).clip(1e-12) / MAX_WEIGHT
    integers = np.round(scaled_weights / scales).astype(np.int8)
    dequantized = ops.multiply(ops.convert(ops.constant(integers), "f32"), ops.constant(scales))
    convolution.input(0).replace_source_output(quantizer.output)
    convolution.input(1).replace_source_output(dequantized.output(0))

    errors = weights * mean_input - integers * scales * (mean_input - quantizer.offset) / quantizer.scale
    bias = np.ascontiguousarray(errors.sum(kernel_axes, keepdims=True).swapaxes(0, 1))
    insert_after(convolution, lambda output: ops.add(output, ops.constant(bias)))
