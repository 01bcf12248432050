"""Reads mmpose checkpoints safely, and runs any top-down COCO-17 model if mmpose is installed."""

import pickle
import pkgutil
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gaitcli.errors import GaitError
from gaitcli.perception.backends.base import BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion
from gaitcli.video.frame import to_rgb
from gaitcli.walk import JOINT_COUNT

INSTALL_HINT = "pip install mmengine mmcv-lite six json-tricks munkres && pip install --no-deps mmpose==1.3.2"
# mmpose always imports these modules. Top-down inference does not use them, and they conflict with NumPy 2.
_STUBBED_MODULES = {
    "xtcocotools": ["coco", "cocoeval", "mask"],
    "xtcocotools.coco": ["COCO"],
    "xtcocotools.cocoeval": ["COCOeval"],
    "xtcocotools.mask": [],
    "mmpose.models.heads.transformer_heads": ["EDPoseHead"],
    "mmpose.models.heads.hybrid_heads.rtmo_head": ["RTMOHead"],
    "mmpose.apis.inferencers": ["MMPoseInferencer", "Pose2DInferencer"],
}
_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
}


def import_mmpose_apis() -> Any:
    """Import and return `mmpose.apis`. Raises `GaitError` if mmpose is not installed."""
    vars(pkgutil).setdefault("find_loader", find_spec)  # Python 3.14 removed it; mmengine and mmcv call it.
    for name, attributes in _STUBBED_MODULES.items():
        stub = ModuleType(name)
        vars(stub).update(dict.fromkeys(attributes), __path__=[])
        sys.modules.setdefault(name, stub)
    try:
        with warnings.catch_warnings(action="ignore"):
            from mmpose import apis
    except ImportError as error:
        raise GaitError(f"an mmpose config requires mmpose ({error}): {INSTALL_HINT}") from error
    return apis


class MMPose:
    """A `BodyEstimator` for keypoints that runs a model through mmpose.

    Args:
        config_path: The mmpose config, a Python file that is executed.
        checkpoint_path: The weights.
        device: The torch device.

    Raises:
        GaitError: mmpose is missing, the config is not a top-down COCO-17 model, or the weights mismatch.
    """

    def __init__(self, config_path: Path, checkpoint_path: Path, device: str) -> None:
        self._apis = import_mmpose_apis()
        try:
            with warnings.catch_warnings(action="ignore"):
                # The checkpoint is loaded separately, because mmpose's loader unpickles without restriction.
                self.model = self._apis.init_model(str(config_path), None, device=device)
        except Exception as error:  # A config is Python code and can raise any exception type.
            raise GaitError(f"{config_path}: mmpose cannot build the model: {error}") from error
        is_top_down = self.model.cfg.model.type == "TopdownPoseEstimator"
        if not is_top_down or self.model.dataset_meta["num_keypoints"] != JOINT_COUNT:
            raise GaitError(f"{config_path}: not a top-down model with COCO's {JOINT_COUNT} joints")
        try:
            self.model.load_state_dict(read_checkpoint(checkpoint_path))
        except RuntimeError as error:
            raise GaitError(f"{checkpoint_path}: the weights do not match {config_path}") from error

    def estimate_bodies(self, regions: Sequence[ImageRegion]) -> list[BodyEstimate]:
        """Return the keypoints in each of `regions`. See `BodyEstimator`."""
        bodies = []
        for _, frame_regions in groupby(regions, key=lambda region: id(region[0])):
            images, boxes = zip(*frame_regions, strict=True)
            bgr_image = np.ascontiguousarray(to_rgb(images[0])[..., ::-1])
            # The first pixel's centre is 0 in mmpose's coordinates and 0.5 in frame coordinates.
            for result in self._apis.inference_topdown(self.model, bgr_image, np.array(boxes) - 0.5):
                prediction = result.pred_instances
                keypoints = np.column_stack([prediction.keypoints[0] + 0.5, prediction.keypoint_scores[0]])
                bodies.append(BodyEstimate(keypoints=keypoints.astype(np.float32)))
        return bodies


class _Placeholder:
    """A no-op substitute for the logs, configs and optimizer states in a checkpoint."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore_arguments(self, *_: object) -> Self:
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore_arguments


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED_GLOBALS.get((module, name), _Placeholder)


def _unpickle_checkpoint(path: Path) -> Any:
    """Replace `weights_only`, which rejects mmengine's logs and, from torch 2.16, mmpose's legacy format."""
    with path.open("rb") as file:
        # Accept only a pickle or a plain zip: torch.load would execute TorchScript and extract a tar file.
        is_pickle = file.read(1) == pickle.PROTO
        if not is_pickle and "constants.pkl" in "".join(zipfile.ZipFile(file).namelist()).lower():
            raise pickle.UnpicklingError("TorchScript")
    pickle_module = SimpleNamespace(
        __name__="restricted",
        Unpickler=_RestrictedUnpickler,
        load=lambda file, **_: _RestrictedUnpickler(file).load(),
    )
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=pickle_module)


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the state dict of the mmpose checkpoint at `path`, without executing any code that it names.

    Raises:
        GaitError: The file is damaged or is not a checkpoint.
    """
    try:
        checkpoint = _unpickle_checkpoint(path)
        entries = checkpoint.get("state_dict", checkpoint).items()
    except Exception as error:  # Unpickling can raise any exception type.
        raise GaitError(f"{path}: cannot be loaded: it is damaged or not a checkpoint") from error
    return {
        name: value
        for name, value in entries
        if isinstance(value, Tensor) and not name.startswith("data_preprocessor.")
    }
