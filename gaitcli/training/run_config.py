"""Resolution of training options to a network, a recipe and their departures from the paper."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from gaitcli.errors import UsageError
from gaitcli.models import gaitref, hih
from gaitcli.models.catalog import build_network, get_architecture_name
from gaitcli.models.network import GaitNetwork
from gaitcli.training import baselines
from gaitcli.training.recipe import Recipe, apply_recipe_file, get_paper_recipe, list_departures
from gaitcli.walk import CROP_MARGIN, JOINT_COUNT, SILHOUETTE_SIZE
from gaitcli.zoo import modelfile
from gaitcli.zoo.plugins import import_network_class, is_class_reference

# name: (architecture, package with its configurations, whether it is the variant with pose guidance or
# skeleton refinement)
MODELS: dict[str, tuple[str, Any, bool]] = {
    "hih-m": ("hih", hih, True),
    "hih-s": ("hih", hih, False),
    "gaitref": ("gaitref", gaitref, True),
    "gaitmix": ("gaitref", gaitref, False),
}


@dataclass(frozen=True)
class RunConfig:
    """The network and hyperparameters of a run."""

    model: str
    network: GaitNetwork
    recipe: Recipe
    paper_recipe: Recipe
    network_departures: list[str]
    init_path: Path | None  # the pretrained model file, if any

    @cached_property
    def trainable_network(self) -> GaitNetwork:
        """The network, or its skeleton branch if the recipe trains only that."""
        return gaitref.SkeletonBranch(self.network) if self.recipe.skeletons_only else self.network  # type: ignore[arg-type]

    def list_departures(self, step_count: int) -> list[str]:
        """Describe how this run differs from the paper after `step_count` steps."""
        recipe = replace(self.recipe, steps=step_count)
        return list_departures(recipe, self.paper_recipe) + self.network_departures


def create_run_config(
    dataset: str,
    model: str | None = None,
    size: str | None = None,
    init: str | None = None,
    recipe_file: str | None = None,
    **overrides: Any,
) -> RunConfig:
    """Resolve the recipe, seed torch's global generator with it, and build the network.

    Args:
        dataset: Selects the paper's architecture and recipe.
        model: A key of `MODELS`, one of `BASELINES`, or a user's `package.module:Class`. Defaults to the
            model of `init`, or "hih-m".
        size: "paper" (the default) or "compact". It has no effect with `init`.
        init: Name or path of a pretrained model.
        recipe_file: Name or path of a recipe that overrides the paper's.
        **overrides: `Recipe` fields that override both. None values are ignored, and "network" is merged.

    Raises:
        UsageError: An argument or a combination of arguments is invalid.
    """
    names = [*MODELS, *baselines.BASELINES]
    network_class = import_network_class(model, ("model",)) if model and is_class_reference(model) else None
    if model is not None and model not in names and not network_class:
        message = f"model must be one of {', '.join(names)} or package.module:Class, got '{model}'"
        raise UsageError(message, parameters=("model",))
    if size not in (None, "paper", "compact"):
        raise UsageError(f"size must be paper or compact, got '{size}'", parameters=("size",))
    init_path = modelfile.locate_model(init) if init else None
    metadata = modelfile.read_metadata(init_path) if init_path else {}
    init_architecture = metadata.get("architecture")
    if init_architecture == modelfile.POSE_ESTIMATOR:
        raise UsageError(f"{init_path} is a pose estimator, not a gait model", parameters=("init",))
    # A baseline that only `init` implies keeps HiH's recipe, with which existing checkpoints resume.
    is_baseline = model in baselines.BASELINES
    model = model or metadata.get("model", init_architecture) or "hih-m"

    paper_recipe = (baselines.get_baseline_recipe if is_baseline else get_paper_recipe)(model, dataset)
    recipe = apply_recipe_file(paper_recipe, recipe_file) if recipe_file else paper_recipe
    overrides["network"] = recipe.network | overrides.get("network", {})
    recipe = replace(recipe, **{name: value for name, value in overrides.items() if value is not None})
    if recipe.skeletons_only and not (init_path and model in ("gaitref", "gaitmix")):
        message = "skeletons_only requires the model gaitref or gaitmix, and a trained model as init"
        raise UsageError(message, parameters=("model", "init"))
    if init_path and recipe.network:
        raise UsageError("init defines the network: remove the recipe's [network] table")

    torch.manual_seed(recipe.seed)
    if init_path:
        network, departures = _load_pretrained(init_path, model), [f"starts from {init_path.name}"]
        is_other_class = network_class and type(network) is not network_class
        if is_other_class or (is_baseline and metadata.get("model") != model):
            raise _create_init_error(model, init_path)
    else:
        network, departures = _create_network(model, dataset, size, recipe.network, network_class), []
    if recipe.skeletons_only and not _has_separable_skeleton_branch(network.config):
        raise UsageError(
            "skeletons_only requires as init a HiH model, or a GaitRef with a HiH encoder, "
            f'fusion = "concatenation" and no correct_with_silhouettes, got {init_path}',
            parameters=("init",),
        )
    if model in MODELS:
        _, package, is_full = MODELS[model]
        departures += list_departures(network.config, package.get_paper_config(dataset, is_full))
    elif is_baseline:
        departures += list_departures(network.config, baselines.get_baseline_config(model, dataset))
        departures += baselines.list_baseline_departures(model, dataset)
    elif is_class_reference(architecture := get_architecture_name(network)):
        departures.append(f"network {architecture} (paper: HiH)")
    return RunConfig(model, network, recipe, paper_recipe, departures, init_path)


def _has_separable_skeleton_branch(config: gaitref.GaitRefConfig) -> bool:
    """Return whether the skeleton branch is independent of the silhouette parts of the embedding."""
    reads_silhouettes = config.refine and config.correct_with_silhouettes
    return config.hih is not None and config.fusion == "concatenation" and not reads_silhouettes


def _create_network(
    model: str, dataset: str, size: str | None, overrides: dict[str, Any], network_class: Any
) -> GaitNetwork:
    """Build `model` with the configuration `overrides`. `network_class` is None for a built-in model."""
    try:
        if network_class:
            network = network_class(network_class.config_class(**overrides))
        elif model in baselines.BASELINES:
            network = build_network(
                "resnet", asdict(baselines.get_baseline_config(model, dataset, size)) | overrides
            )
            baselines.initialize_baseline_weights(network)
        else:
            architecture, package, is_full = MODELS[model]
            config = package.get_paper_config(dataset, is_full)
            if size == "compact":
                config = package.get_compact_config(is_full)
            network = build_network(architecture, asdict(config) | overrides)
        if overrides or network_class:
            _check_network(network)
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
        if network_class:
            message = f"{model} failed with the [network] table {overrides}: {type(error).__name__}: {error}"
            raise UsageError(message, parameters=("model", "recipe")) from error
        raise UsageError(f"the recipe's [network] table is invalid for {model}: {error}") from error
    return network


def _check_network(network: GaitNetwork) -> None:
    """Raise if `network` violates the `GaitNetwork` interface. Shape errors need a forward pass."""
    json.dumps([asdict(network.config), network.uses_keypoints])  # the model file stores both
    silhouettes = torch.zeros(9, SILHOUETTE_SIZE, SILHOUETTE_SIZE - 2 * CROP_MARGIN)
    shape = tuple(network.eval()(silhouettes, torch.zeros(9, JOINT_COUNT, 3), [9]).shape)
    if shape != (expected := (1, network.parts, network.width)):
        raise ValueError(f"forward must return [walks, parts, width] = {expected}, got {shape}")


def _create_init_error(model: str, path: Path) -> UsageError:
    message = f"{model} cannot be initialized from {path}: omit model to train that file's architecture"
    return UsageError(message, parameters=("model",))


def _load_pretrained(path: Path, model: str) -> GaitNetwork:
    """Load the network at `path`. If `model` is another variant, transfer the weights that they share."""
    source = modelfile.load_network(path)
    if model not in MODELS or model == modelfile.read_metadata(path).get("model"):
        return source
    architecture, _, is_full = MODELS[model]
    network: GaitNetwork
    target: GaitNetwork
    if isinstance(source, hih.HiH) and architecture == "hih":
        network = target = hih.HiH(replace(source.config, dse=is_full, dta=is_full))
    elif isinstance(source, gaitref.GaitRef) and architecture == "gaitref":
        network = target = gaitref.GaitRef(replace(source.config, refine=is_full))
    elif isinstance(source, hih.HiH):
        encoder_config = asdict(replace(source.config, dse=False, dta=False))
        network = gaitref.GaitRef(replace(gaitref.get_compact_config(is_full), hih=encoder_config))
        target = network.silhouette_encoder
    else:
        raise _create_init_error(model, path)
    shapes = {name: tensor.shape for name, tensor in target.state_dict().items()}
    shared = {name: value for name, value in source.state_dict().items() if shapes.get(name) == value.shape}
    target.load_state_dict(shared, strict=False)
    return network
