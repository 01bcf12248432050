"""Model management. Torch and OpenCV are imported only by the functions that need them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaitcli.errors import GaitError, UsageError
from gaitcli.files import get_models_directory
from gaitcli.zoo import downloads, modelfile


@dataclass(frozen=True, kw_only=True)
class ImportedModel:
    """The result of `import_model`. `model` is the value to pass as the `model` of `Gait`."""

    model: str
    architecture: str
    path: str
    terms: str


@dataclass(frozen=True, kw_only=True)
class ExportedModel:
    """The result of `export_model`. `inputs` are the names of the ONNX graph's inputs."""

    model: str
    path: str
    inputs: list[str]
    terms: str | None


def describe_gait_models() -> list[dict[str, Any]]:
    """Return a JSON record for each shipped or imported gait model. An unreadable one has "error" set."""
    return [_describe_gait_model(name) for name in modelfile.list_gait_models()]


def _describe_gait_model(name: str) -> dict[str, Any]:
    metadata, path, failure = {}, None, None
    try:
        path = modelfile.locate_model(name)
        metadata = modelfile.read_metadata(path)
    except (GaitError, OSError) as error:
        failure = str(error)
    return {
        "name": name,
        "role": "gait",
        "default": name == modelfile.DEFAULT_MODEL,
        "description": metadata.get("description"),
        "architecture": metadata.get("architecture"),
        "accuracy": metadata.get("accuracy", {}),
        "calibrated": sorted(metadata.get("calibration", {})),
        "terms": metadata.get("terms"),
        "path": path and str(path),
        "error": failure,
    }


def describe_downloads() -> list[dict[str, Any]]:
    """Return a JSON record for each third-party weights file, whether or not it has been downloaded."""
    fields = ("name", "role", "present", "bytes", "terms", "source", "sha256")
    return [
        {field: getattr(download, field) for field in fields} | {"path": str(download.path)}
        for download in downloads.load_catalog()
    ]


def fetch_models(
    names: Sequence[str] | None = None, *, profile: str | None = None, device: str | None = None
) -> Iterator[tuple[str, Path | GaitError]]:
    """Download third-party weights and validate them on a sample image.

    Args:
        names: Names of downloads or shipped models. The default is every download that `profile` needs.
        profile: "full" or "light". The default depends on `device`.
        device: The device on which to validate the networks.

    Yields:
        Each name with its file, or with the error that makes it unusable.

    Raises:
        UsageError: A name, `profile` or `device` is invalid.
    """
    from gaitcli.perception.backends.registry import list_downloadable_networks
    from gaitcli.perception.backends.validation import validate_network
    from gaitcli.perception.network_selection import NetworkSelection, PerceptionSettings

    selection = NetworkSelection(PerceptionSettings(profile=profile, device=device))
    for name in names or dict.fromkeys(str(network.download) for network in selection.by_stage.values()):
        try:
            is_shipped = name in modelfile.SHIPPED_MODELS
            path = modelfile.locate_model(name) if is_shipped else downloads.fetch_weights(name)
            for network in list_downloadable_networks():
                if network.download == name:
                    validate_network(network, selection.device, selection.load_network)
        except UsageError:
            raise
        except GaitError as error:
            yield name, error
        else:
            yield name, path


def import_model(
    checkpoint: Path, *, name: str | None = None, out: Path | None = None, trained_on: str | None = None
) -> ImportedModel:
    """Convert an OpenGait GaitBase or DeepGaitV2 checkpoint to an uncalibrated model file.

    Args:
        checkpoint: OpenGait's .pt file.
        name: The model's name in the models directory. The default derives from the checkpoint's file name.
        out: A file to write instead of one in the models directory.
        trained_on: The name of the training dataset, which selects the published figures in evaluations.

    Raises:
        UsageError: The arguments are invalid, or the output file exists.
        GaitError: `checkpoint` is damaged or has an unsupported architecture.
    """
    if name and out:
        raise UsageError("name and out are mutually exclusive")
    if not checkpoint.is_file():
        raise UsageError(f"{checkpoint}: no such file")
    name = name or re.sub(r"[^\w.-]+", "-", checkpoint.stem).strip(".-")
    if not out and not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise UsageError(f"name must be up to 100 letters, digits, dots and hyphens, got {name!r}")
    if not out and name in modelfile.SHIPPED_MODELS:
        raise UsageError(f"name {name!r} belongs to a shipped model: choose another name")
    target = out or get_models_directory() / f"{name}.safetensors"
    if target.exists():  # It may contain a calibration, so it is never overwritten.
        raise UsageError(f"{target} exists: remove it, or choose another {'output file' if out else 'name'}")

    from gaitcli.exchange.opengait import TERMS, import_checkpoint

    architecture = import_checkpoint(checkpoint, target, trained_on)
    return ImportedModel(model=str(out or name), architecture=architecture, path=str(target), terms=TERMS)


def export_model(target: Path, model: str | None = None) -> ExportedModel:
    """Export a gait network to ONNX.

    Args:
        target: The output file. Only a previous ONNX export is overwritten.
        model: A model name or path. None selects the default model.

    Raises:
        UsageError: `model` is not a gait model, or `target` exists and is not a previous export.
        GaitError: The model file is damaged, or `target` cannot be written.
    """
    from gaitcli.recognition.embed import GaitModel

    gait_model = GaitModel(model)  # Validate `model` before the slow import of torch.

    from gaitcli.exchange.onnx import export_onnx

    inputs, terms = export_onnx(gait_model.path, target), gait_model.metadata.get("terms")
    return ExportedModel(model=gait_model.name, path=str(target), inputs=inputs, terms=terms)
