"""Checkpoints: the complete state of a run in one safetensors file, replaced atomically.

`run_settings` is the JSON-compatible description that a resumed run must share with its checkpoint.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from gaitcli.errors import GaitError
from gaitcli.files import write_atomically
from gaitcli.training.learner import Learner

CHECKPOINT_FILE = "checkpoint.safetensors"
IDENTITY_SETTINGS = {"dataset", "training set", "synthetic_people", "warped_copies", "mix"}
_CLASSIFIER_KEY = "objective/identity.classes.weight"  # [parts, width, classes]


@dataclass
class TrainingState:
    """Progress of a run."""

    step: int = 0
    seconds: float = 0.0  # total duration of the training steps


def save_checkpoint(path: Path, learner: Learner, state: TrainingState, run_settings: dict[str, Any]) -> None:
    """Write the weights and optimizer state of `learner`, with `state` and `run_settings`, to `path`.

    Raises:
        GaitError: A tensor is not finite. The existing file is then kept.
    """
    tensors = {f"objective/{name}": value for name, value in learner.objective.state_dict().items()}
    for optimizer_index, optimizer in enumerate(learner.optimizers):
        for index, entries in optimizer.state_dict()["state"].items():
            tensors |= {f"{optimizer_index}/{index}/{name}": value for name, value in entries.items()}
    if not all(value.isfinite().all() for value in tensors.values()):
        raise GaitError(f"the weights of step {state.step:,} are not finite: lower the recipe's rate")
    header = {"run": run_settings, "position": asdict(state), "scaler": learner.scaler.state_dict()}
    tensors = {name: value.contiguous() for name, value in tensors.items()}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, {"gait": json.dumps(header)})


def read_header(path: Path) -> dict[str, Any]:
    """Return the JSON header of the checkpoint at `path`. Raises `GaitError` if the file is corrupt."""
    try:
        with safe_open(path, "numpy") as file:
            return json.loads(file.metadata()["gait"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        message = f"{path} is corrupt ({error}): start a new run with the run's model as init"
        raise GaitError(message, parameters=("init",)) from error


def read_class_count(path: Path) -> int:
    """Return the number of training identities of the checkpoint at `path`."""
    with safe_open(path, "numpy") as file:
        return file.get_slice(_CLASSIFIER_KEY).get_shape()[-1]


def load_checkpoint(path: Path, learner: Learner) -> TrainingState:
    """Restore `learner` from the checkpoint at `path`, and return the progress that it records."""
    header = read_header(path)
    weights: dict[str, Tensor] = {}
    states: list[dict[int, dict[str, Tensor]]] = [defaultdict(dict) for _ in learner.optimizers]
    for key, value in load_file(path).items():
        prefix, *names = key.split("/")
        if prefix == "objective":
            weights[names[0]] = value
        else:
            states[int(prefix)][int(names[0])][names[1]] = value
    learner.objective.load_state_dict(weights)
    for optimizer, saved in zip(learner.optimizers, states, strict=True):
        optimizer.load_state_dict({"state": saved, "param_groups": optimizer.state_dict()["param_groups"]})
        for weight, entries in optimizer.state.items():  # fused kernels need the weight's memory format
            for name, value in entries.items():
                if value.ndim:
                    entries[name] = weight.detach().clone().copy_(value)
    if header["scaler"]:
        learner.scaler.load_state_dict(header["scaler"])
    return TrainingState(**header["position"])


def find_changed_settings(previous: dict[str, Any], run_settings: dict[str, Any]) -> list[str]:
    """Return the keys of `run_settings` that differ in `previous`. A missing key counts as empty or zero."""
    return [name for name, value in run_settings.items() if previous.get(name, type(value)()) != value]


def load_classifier(path: Path, learner: Learner, run_settings: dict[str, Any]) -> bool:
    """Copy the classifier of the checkpoint at `path` into `learner`, if it has the same identities.

    Returns:
        Whether the checkpoint exists and matches `run_settings`.
    """
    previous = read_header(path)["run"] if path.is_file() else {}
    if IDENTITY_SETTINGS.intersection(find_changed_settings(previous, run_settings)):
        return False
    classes = learner.objective.identity.classes.weight.data
    if read_class_count(path) != classes.shape[-1]:  # the split of a mixed dataset differs
        return False
    with safe_open(path, "pt") as file:
        trained = file.get_tensor(_CLASSIFIER_KEY)
    classes[: len(trained)] = trained[: len(classes)]  # variants differ in their trailing skeleton parts
    return True
