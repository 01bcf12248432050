"""Resolves a backend name or a weights path to a network. Each backend's libraries are imported on load."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitcli.cache import compute_digest, hash_file
from gaitcli.errors import GaitError, UsageError
from gaitcli.perception.backends import base
from gaitcli.perception.backends.base import BodyEstimator, Detector
from gaitcli.runtime import Runner, compile_module
from gaitcli.zoo import downloads

if TYPE_CHECKING:
    from torch import nn

EXPORT_FORMAT = "a YOLO export directory"
MMPOSE_FORMAT = "CONFIG.py,CHECKPOINT for mmpose"
_YOLO_TASKS = {"detector": "detect", "segmenter": "segment", "pose": "pose"}


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """Identifies a network without loading it.

    Attributes:
        stage: "detector", "segmenter" or "pose".
        backend: A key of `BACKENDS`.
        download: The name of the weights in the download catalog, or None for custom weights.
        paths: The custom weights. For mmpose, the config precedes the checkpoint.
    """

    stage: str
    backend: str
    download: str | None = None
    paths: tuple[Path, ...] = ()

    @property
    def label(self) -> str:
        """The string that `resolve_network` maps to this network from any working directory."""
        return self.backend if self.download else ",".join(map(str, self.paths))

    @cached_property
    def key(self) -> str:
        """A digest of the backend name and the weights' content, independent of their location."""
        if self.download:
            return compute_digest(self.backend, downloads.get_download(self.download).sha256)
        files = [
            file for path in self.paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        ]
        try:
            return compute_digest(self.backend, *(hash_file(file) for file in files if file.is_file()))
        except OSError as error:
            raise GaitError(f"{error.filename}: {error.strerror}") from error

    @property
    def identity(self) -> tuple[str, str]:
        """A key that is equal for specs that can share one loaded network."""
        return self.key, "" if BACKENDS[self.backend].is_multitask else self.stage

    def fetch_weights(self) -> Path:
        """Return the weights file, downloading it if necessary. Raises `MissingWeightsError` on failure."""
        return downloads.fetch_weights(self.download) if self.download else self.paths[-1]

    def load(self, device: str) -> Detector | BodyEstimator:
        """Load the network on `device`. Raises `GaitError` if its weights are unavailable or invalid."""
        return BACKENDS[self.backend].load(self, device)


def _compile_network(
    network: NetworkSpec, device: str, load_module: Callable[[Path], nn.Module], **options: Any
) -> Runner:
    """Compile the module that `load_module` builds from the weights. `options` go to `compile_module`."""

    def build_module() -> tuple[nn.Module, tuple]:
        module = load_module(network.fetch_weights())
        import torch

        return module, (torch.zeros(2, 256, 192, 3, dtype=torch.uint8),)

    key = f"{network.backend}-{network.stage}-{network.key}"
    batch_size = base.DETECTOR_BATCH_SIZE if network.stage == "detector" else base.ESTIMATOR_BATCH_SIZE
    return compile_module(key, build_module, device, gpu_batch_sizes=(batch_size,), **options)


def _load_yolo(network: NetworkSpec, device: str) -> Detector | BodyEstimator:
    from gaitcli.perception.backends.yolo import Yolo

    def load_module(path: Path) -> nn.Module:
        from gaitcli.perception.backends.yolo_network import load_yolo

        return load_yolo(path, task)

    task = _YOLO_TASKS[network.stage]
    if network.paths and network.paths[0].is_dir():
        return Yolo.from_export(network.paths[0], network.key, task)
    runner = _compile_network(
        network, device, load_module, dynamic_axes=(0, 1, 2), use_cuda_graphs=True, keep_on_device=True
    )
    return Yolo(runner, task, device)


def _load_detr(network: NetworkSpec, device: str) -> Detector:
    from gaitcli.perception.backends.detr import QUANTIZATION, Detr

    def load_module(path: Path) -> nn.Module:
        from gaitcli.perception.backends.detr_network import load_detr

        return load_detr(path)

    runner = _compile_network(network, device, load_module, dynamic_axes=(0, 1, 2), quantization=QUANTIZATION)
    return Detr(runner, device)


def _load_hrnet(network: NetworkSpec, device: str) -> BodyEstimator:
    from gaitcli.perception.backends.hrnet import HRNet

    def load_module(path: Path) -> nn.Module:
        from gaitcli.perception.backends.hrnet_network import load_hrnet

        return load_hrnet(path)

    runner = _compile_network(network, device, load_module, use_cuda_graphs=True, keep_on_device=True)
    return HRNet(runner, device)


def _load_blazepose(network: NetworkSpec, device: str) -> BodyEstimator:
    from gaitcli.perception.backends.blazepose import BlazePose

    is_published = network.key == resolve_network(network.stage, "blazepose").key
    return BlazePose(network.key, network.fetch_weights, is_published=is_published)


def _load_mmpose(network: NetworkSpec, device: str) -> BodyEstimator:
    from gaitcli.perception.backends.mmpose import MMPose

    return MMPose(network.paths[0], network.fetch_weights(), device)


@dataclass(frozen=True)
class Backend:
    """One network family.

    Attributes:
        load: Loads a network of this family on a device.
        stages: The supported stages, each with its default download, or None if it needs custom weights.
        formats: The accepted custom weights: file suffixes, `EXPORT_FORMAT` or `MMPOSE_FORMAT`.
        is_multitask: Whether one inference produces both the mask and the keypoints.
    """

    load: Callable[[NetworkSpec, str], Detector | BodyEstimator]
    stages: dict[str, str | None]
    formats: tuple[str, ...]
    is_multitask: bool = False


BACKENDS = {
    "yolo": Backend(
        _load_yolo,
        stages={"detector": "yolo", "segmenter": "yolo-seg", "pose": None},
        formats=(".pt", EXPORT_FORMAT),
    ),
    "detr": Backend(_load_detr, stages={"detector": "detr"}, formats=(".safetensors",)),
    "hrnet": Backend(_load_hrnet, stages={"pose": "hrnet"}, formats=(".pth",)),
    "blazepose": Backend(
        _load_blazepose,
        stages={"segmenter": "blazepose", "pose": "blazepose"},
        formats=(".tflite",),
        is_multitask=True,
    ),
    "mmpose": Backend(_load_mmpose, stages={"pose": None}, formats=(MMPOSE_FORMAT,)),
}


def resolve_network(stage: str, name_or_path: str) -> NetworkSpec:
    """Return the network that `name_or_path` selects for `stage`, without downloading or loading it.

    Args:
        stage: "detector", "segmenter" or "pose".
        name_or_path: A backend name, a weights path or, for the pose stage, "CONFIG.py,CHECKPOINT".

    Raises:
        UsageError: The path does not exist, or no backend accepts its format for `stage`.
    """
    backends = {name: backend for name, backend in BACKENDS.items() if stage in backend.stages}
    download_names = {
        name: backend.stages[stage] for name, backend in backends.items() if backend.stages[stage]
    }
    if name_or_path in download_names:
        return NetworkSpec(stage=stage, backend=name_or_path, download=download_names[name_or_path])

    config_stem, separator, checkpoint = name_or_path.partition(".py,")
    is_mmpose = bool(separator) and stage == "pose"
    path_strings = [f"{config_stem}.py", checkpoint] if is_mmpose else [name_or_path]
    paths = tuple(Path(string).expanduser().resolve() for string in path_strings)
    expectation = f"{stage} must be {', '.join(download_names)} or"
    for path in paths:
        if not path.exists():
            raise UsageError(f"{expectation} an existing path; {path} does not exist", parameters=(stage,))
    weights_format = MMPOSE_FORMAT if is_mmpose else EXPORT_FORMAT if paths[0].is_dir() else paths[0].suffix
    backend_by_format = {format: name for name, backend in backends.items() for format in backend.formats}
    if weights_format not in backend_by_format:
        formats = "; ".join(backend_by_format)
        raise UsageError(f"{expectation} a path ({formats}), got {name_or_path!r}", parameters=(stage,))
    return NetworkSpec(stage=stage, backend=backend_by_format[weights_format], paths=paths)


def list_downloadable_networks() -> list[NetworkSpec]:
    """Return one spec for each pair of backend and stage that has default weights."""
    return [
        NetworkSpec(stage=stage, backend=name, download=download)
        for name, backend in BACKENDS.items()
        for stage, download in backend.stages.items()
        if download
    ]
