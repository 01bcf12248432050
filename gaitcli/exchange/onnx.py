"""Exports a gait network to ONNX, for a single walk of any length."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gaitcli.models.network import GaitNetwork
from gaitcli.outputs import check_replaceable, write_output
from gaitcli.walk import CROP_MARGIN, JOINT_COUNT, SILHOUETTE_SIZE
from gaitcli.zoo import modelfile

SIGNATURE = "gait ONNX export"
FORMAT_VERSION = 1
OPSET_VERSION = 18


class SingleWalkNetwork(nn.Module):
    """Adapts `network`, which takes packed walks and their lengths, to a single walk."""

    def __init__(self, network: GaitNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, silhouettes: Tensor, keypoints: Tensor) -> Tensor:
        """Map `silhouettes` [frames, 64, 44] and `keypoints` [frames, 17, 3] to [parts, width]."""
        return self.network(silhouettes, keypoints, [silhouettes.shape[0]])[0]


def create_example_walk(frame_count: int) -> tuple[Tensor, Tensor]:
    """Return random silhouettes [frame_count, 64, 44] and keypoints [frame_count, 17, 3]."""
    width = SILHOUETTE_SIZE - 2 * CROP_MARGIN
    silhouettes = torch.rand(frame_count, SILHOUETTE_SIZE, width)
    return silhouettes, torch.rand(frame_count, JOINT_COUNT, 3) * torch.tensor([width, SILHOUETTE_SIZE, 1])


def export_onnx(model_path: Path, target: Path) -> list[str]:
    """Export the network at `model_path` to `target`, with the model's metadata under the key "card".

    Returns:
        The names of the graph's inputs. "keypoints" is omitted if the network does not use them.

    Raises:
        UsageError: `target` exists and is not a previous export.
        GaitError: The model file is invalid, or `target` cannot be written.
    """
    import onnx

    check_replaceable(target, SIGNATURE)
    network = modelfile.load_network(model_path)
    frame_axis = {0: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # Torch warns about its own internals.
        program: Any = torch.onnx.export(
            SingleWalkNetwork(network).eval(),
            create_example_walk(20),
            input_names=["silhouettes", "keypoints"],
            output_names=["embedding"],
            dynamic_shapes=[frame_axis, frame_axis],
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    proto = program.model_proto
    if not network.uses_keypoints:
        del proto.graph.input[1]
    for graph_input in proto.graph.input:
        graph_input.type.tensor_type.shape.dim[0].dim_param = "frames"
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # These are stack traces that contain local paths.
    proto.doc_string = SIGNATURE
    metadata_json = json.dumps(modelfile.read_metadata(model_path))
    onnx.helper.set_model_props(proto, {"format": str(FORMAT_VERSION), "card": metadata_json})
    with write_output(target, SIGNATURE) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
    return [graph_input.name for graph_input in proto.graph.input]
