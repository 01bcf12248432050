"""Converts a torch module to an OpenVINO model. Both libraries are imported only for a conversion."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, nn

ModuleBuilder = Callable[[], "tuple[nn.Module, tuple[Tensor, ...]]"]


@dataclass(frozen=True)
class QuantizationConfig:
    """Settings for int8 convolutions on a CPU. See `quantization.quantize_model`.

    Attributes:
        create_samples: Returns the calibration samples. Each sample is the inputs of one call.
        tolerance: The maximum output error, relative to the variation between samples.
    """

    create_samples: Callable[[], Sequence[Sequence[np.ndarray]]]
    tolerance: float


def convert_module(
    build_module: ModuleBuilder, dynamic_axes: tuple[int, ...], quantization: QuantizationConfig | None
) -> Any:
    """Convert a torch module to an `openvino.Model`. The parameters are those of `compile_module`."""
    import openvino
    import torch

    from gaitcli.runtime.quantization import quantize_model

    module, examples = build_module()
    dynamic_shapes = [dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC) for _ in examples]
    # Torch and OpenVINO emit deprecation warnings about each other.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(module.eval(), examples, dynamic_shapes=dynamic_shapes)
        model = openvino.convert_model(program)
    shapes = [[-1 if axis in dynamic_axes else size for axis, size in enumerate(x.shape)] for x in examples]
    model.reshape(dict(enumerate(shapes)))  # Conversion makes every axis dynamic, which is much slower.
    if quantization:
        samples = quantization.create_samples()
        return quantize_model(model, samples, quantization.tolerance)
    return model
