"""Helpers for calibrating and editing an OpenVINO model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from gaitcli.runtime.cpu import get_openvino_core

Sample = Sequence[np.ndarray]  # the inputs of one call


def observe_values(model: Any, values: Sequence[Any], samples: Sequence[Sample]) -> list[np.ndarray]:
    """Run `model` in float32 on `samples`, and return each node output in `values` as [samples, ...]."""
    observer = openvino.Model([ops.result(value) for value in values], model.get_parameters())
    config = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": "NO"}
    compiled_model = get_openvino_core().compile_model(observer, "CPU", config)
    results = [compiled_model(list(sample)).to_tuple() for sample in samples]
    return [np.stack(arrays) for arrays in zip(*results, strict=True)]


def insert_after(node: Any, create_node: Callable[[Any], Any]) -> None:
    """Make the consumers of `node` read from the node that `create_node` builds on the output of `node`."""
    consumers = node.output(0).get_target_inputs()
    new_output = create_node(node.output(0)).output(0)
    for consumer in consumers:
        consumer.replace_source_output(new_output)
