"""Gait model files: one safetensors file with the network's and template's tensors and JSON metadata.

Locating a model and reading its metadata do not import torch.
"""

import hashlib
import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from gaitcli.errors import GaitError, UsageError
from gaitcli.files import get_models_directory, write_atomically
from gaitcli.zoo.downloads import load_catalog
from gaitcli.zoo.plugins import find_network_class, is_class_reference

if TYPE_CHECKING:
    from torch import Tensor, nn

    from gaitcli.models.network import GaitNetwork
    from gaitcli.models.template import Template

FORMAT_VERSION = 1
SHIPPED_MODELS = ("gaitref", "hih-s", "hih-m")
DEFAULT_MODEL = "gaitref"
POSE_ESTIMATOR = "silhouette-pose"
_TEMPLATE_PREFIX = "template."

Metadata = dict[str, Any]


def get_shipped_path(name: str) -> Path:
    """Return the file of the model `name` that is installed with the package."""
    return Path(str(files("gaitcli.weights") / f"{name}.safetensors"))


def list_gait_models() -> list[str]:
    """Return the names of the shipped models, followed by those of the imported models."""
    third_party_files = {download.file for download in load_catalog()}
    paths = sorted(get_models_directory().glob("[!.]*.safetensors"))
    return [*SHIPPED_MODELS, *(path.stem for path in paths if path.name not in third_party_files)]


def locate_model(name_or_path: str | Path | None) -> Path:
    """Return the file of a model.

    Args:
        name_or_path: In order of precedence, a shipped model's name, a model file, a training output
            directory or an imported model's name. None selects `DEFAULT_MODEL`.

    Raises:
        UsageError: No such model exists.
    """
    name = str(name_or_path or DEFAULT_MODEL)
    if name in SHIPPED_MODELS:
        return get_shipped_path(name)
    path = Path(name).expanduser()
    for candidate in path, path / "model.safetensors":
        if candidate.is_file():
            return candidate
    if path.name == name and (imported_path := get_models_directory() / f"{name}.safetensors").is_file():
        return imported_path
    if name == "gaitmix":
        raise UsageError("no gaitmix weights are shipped: use gaitref, or train gaitmix", operation="train")
    raise UsageError(f"there is no model {name}: specify a model file or one of {', '.join(SHIPPED_MODELS)}")


def read_metadata(path: Path) -> Metadata:
    """Return the metadata of the model at `path`. Raises `GaitError` if the file is invalid or too recent."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["gait"])
        is_too_recent = metadata["format"] > FORMAT_VERSION
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        message = f"{path} is damaged or not a gait model; an OpenGait checkpoint must be imported first"
        raise GaitError(message, operation="models import") from error
    if is_too_recent:
        raise GaitError(f"{path} was written by a later release of gait: upgrade to use it")
    return metadata


def hash_model(path: Path) -> str:
    """Return a digest of the tensors, architecture and config at `path`. Calibration does not change it."""
    metadata = read_metadata(path)
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))  # Skip the safetensors header.
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps([metadata["architecture"], metadata["config"]], sort_keys=True).encode())
    return digest.hexdigest()[:32]


def update_metadata(path: Path, entries: Metadata) -> None:
    """Atomically rewrite the model at `path`, with `entries` added to or replacing its top-level metadata."""
    from safetensors.numpy import load_file, save_file

    metadata = read_metadata(path) | entries
    with write_atomically(path) as temporary_path:
        save_file(load_file(path), temporary_path, {"gait": json.dumps(metadata)})


def save_network(
    path: Path, network: nn.Module, metadata: Metadata, template: Template | None = None, half: bool = False
) -> None:
    """Atomically write a model file.

    Args:
        path: The output file.
        network: A network whose class is in `models.catalog`, or a user's `GaitNetwork`.
        metadata: JSON-serializable entries. The format version, architecture and config are added.
        template: The projection from part embeddings to the final embedding.
        half: Whether to store weight matrices in float16, which halves the file size.
    """
    from safetensors.torch import save_file

    from gaitcli.models.catalog import get_architecture_name

    tensors = network.state_dict() | (template.state_dict(prefix=_TEMPLATE_PREFIX) if template else {})
    tensors = {
        name: (tensor.half() if half and tensor.ndim > 1 else tensor).contiguous().cpu()
        for name, tensor in tensors.items()
    }
    metadata = metadata | {
        "format": FORMAT_VERSION,
        "architecture": get_architecture_name(network),
        "config": asdict(network.config),  # type: ignore[call-overload]
        "uses_keypoints": getattr(network, "uses_keypoints", False),
    }
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, {"gait": json.dumps(metadata)})


def _read_tensors(path: Path, *, template: bool) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(_TEMPLATE_PREFIX) == template]  # noqa: SIM118
        return {name.removeprefix(_TEMPLATE_PREFIX): file.get_tensor(name) for name in names}


def load_network(path: Path) -> GaitNetwork:
    """Load the network at `path` on the CPU, in evaluation mode.

    Raises:
        UsageError: The network's class is a user's, and the user has not named or imported it.
        GaitError: The file is invalid, or its weights do not match its metadata or are not finite.
    """
    from gaitcli.models.catalog import build_network

    metadata = read_metadata(path)
    try:
        if is_class_reference(metadata["architecture"]):
            network_class = find_network_class(metadata["architecture"])
            network = network_class(network_class.config_class(**metadata["config"]))
        else:
            network = build_network(metadata["architecture"], metadata["config"])
        network.load_state_dict(_read_tensors(path, template=False))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise GaitError(f"{path} does not contain the network that its metadata describes") from error
    # OpenVINO's ReLU maps NaN to zero, so the embeddings would not reveal non-finite weights.
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise GaitError(f"{path} has weights that are not finite: it is damaged, or its training diverged")
    return network.eval()


def load_template(path: Path) -> Template:
    """Load the template of the model at `path`, or the default template if the file has none."""
    from gaitcli.models.template import Template

    return Template(**_read_tensors(path, template=True))
