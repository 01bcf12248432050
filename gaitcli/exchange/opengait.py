"""Imports OpenGait's GaitBase and DeepGaitV2 checkpoints. The config is inferred from the tensor shapes."""

import io
import re
from pathlib import Path

import torch
from torch import Tensor

from gaitcli.cache import hash_file
from gaitcli.errors import GaitError
from gaitcli.models.resnet import GaitResNet, ResNetConfig
from gaitcli.zoo import modelfile

TERMS = (
    "OpenGait (https://github.com/ShiqiYu/OpenGait) permits academic use only, and forbids commercial use. "
    "The terms of the data set that the checkpoint trained on apply as well."
)
MAX_BYTES = 4 * 2**30  # ten times the largest published checkpoint, including classifier and optimizer

# Patterns from OpenGait's layer names to those of `GaitResNet`. Residual blocks are renumbered afterwards.
_NAME_REPLACEMENTS = {
    r"^(conv1\.conv|layer0\.0)\.": "stem.0.",
    r"^(bn1|layer0\.1)\.": "stem.1.",
    r"^FCs\.fc_bin$": "fc.weight",
    r"\.conv(\d)\.0\.": r".conv\1.",
    r"\.conv(\d)\.1\.": r".norm\1.",
    r"\.bn(\d)\.": r".norm\1.",
    r"\.shortcut3d\.": ".time.",
    r"\.sbn\.": ".time_norm.",
    r"\.downsample\.": ".shortcut.",
}
_BLOCK_PATTERN = re.compile(r"layer([1-4])\.(\d+)\.")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the state dict at `path`. Raises `GaitError` if it is damaged, too large or not only tensors."""
    if path.stat().st_size > MAX_BYTES:
        raise GaitError(f"{path} exceeds the limit of {MAX_BYTES >> 30} GB for a checkpoint")
    content = io.BytesIO(path.read_bytes())
    try:
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch does not document which exceptions a damaged file raises.
        if "GLOBAL " in str(error):
            raise GaitError(f"{path} contains objects other than tensors, so it was not loaded") from error
        raise GaitError(f"{path} is damaged or not a PyTorch checkpoint") from error
    tensors = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise GaitError(f"{path} is not an OpenGait checkpoint: it has no tensors under 'model'")
    return {str(name).removeprefix("module."): tensor for name, tensor in tensors.items()}


def convert_state_dict(state_dict: dict[str, Tensor]) -> GaitResNet:
    """Build a network, in evaluation mode, from OpenGait's `state_dict`.

    Raises:
        KeyError, IndexError, RuntimeError: The architecture is not GaitBase or DeepGaitV2.
    """
    renamed = {}
    for name, tensor in state_dict.items():
        if not name.startswith("BNNecks."):  # Only training uses the classifier.
            name = name.replace("forward_block.", "").removeprefix("Backbone.")
            for pattern, replacement in _NAME_REPLACEMENTS.items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor

    blocks = sorted({(int(match[1]), int(match[2])) for match in map(_BLOCK_PATTERN.match, renamed) if match})
    mode = "3d" if renamed["layer2.0.conv1.weight"].ndim == 5 else "2d"
    config = ResNetConfig(
        mode="p3d" if "layer2.0.time.weight" in renamed else mode,
        channels=[renamed[f"layer{stage}.0.conv1.weight"].shape[0] for stage in range(1, 5)],
        blocks=[sum(block[0] == stage for block in blocks) for stage in range(1, 5)],
        parts=renamed["fc.weight"].shape[0],
        width=renamed["fc.weight"].shape[2],
    )
    converted = {}
    for name, tensor in renamed.items():
        name = _BLOCK_PATTERN.sub(lambda m: f"blocks.{blocks.index((int(m[1]), int(m[2])))}.", name)
        # OpenGait's 3x1x1 and 1x1x1 kernels correspond to 3x1 and 1x1 kernels in `GaitResNet`.
        converted[name] = tensor.squeeze(4) if tensor.ndim == 5 else tensor
    network = GaitResNet(config).eval()
    network.load_state_dict(converted)
    return network


def import_checkpoint(path: Path, target: Path, trained_on: str | None = None) -> str:
    """Convert the checkpoint at `path` to the model file `target`, recording the dataset `trained_on`.

    Returns:
        The architecture's name: "gaitbase" or "deepgaitv2".

    Raises:
        GaitError: The checkpoint is damaged or has another architecture.
    """
    tensors = read_checkpoint(path)
    try:
        network = convert_state_dict(tensors)
        with torch.no_grad():
            embedding = network(torch.ones(1, 64, 44), torch.zeros(1, 17, 3), [1])
    except (KeyError, IndexError, RuntimeError) as error:
        raise GaitError(f"{path} is not GaitBase or DeepGaitV2 for 64x44 silhouettes") from error
    if not embedding.isfinite().all():
        raise GaitError(f"{path} is damaged: its embeddings are not finite")
    architecture = "gaitbase" if any(name.startswith("Backbone.") for name in tensors) else "deepgaitv2"
    metadata = {
        "model": architecture,
        "terms": TERMS,
        "training": {"dataset": trained_on},
        "imported": {"file": path.name, "sha256": hash_file(path)},
    }
    modelfile.save_network(target, network, metadata)
    return architecture
