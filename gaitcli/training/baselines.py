"""GaitBase and DeepGaitV2 as trainable baselines, with the settings that their authors publish."""

from dataclasses import replace

from torch import nn

from gaitcli.models.resnet import ResNetConfig
from gaitcli.training.recipe import Recipe, get_paper_recipe

BASELINES = ("gaitbase", "deepgaitv2")
_STEP_COUNTS = {"gait3d": 60_000, "grew": 180_000, "oumvlp": 120_000, "casia-b": 60_000}


def _resolve_dataset(dataset: str) -> str:
    name = dataset.removesuffix("-star")
    return name if name in _STEP_COUNTS else "gait3d"


def get_baseline_config(model: str, dataset: str, size: str | None = None) -> ResNetConfig:
    """Return the architecture of `model` on `dataset`. `size` "compact" has a quarter of the channels."""
    config = ResNetConfig()
    if model == "deepgaitv2":
        is_outdoor = _resolve_dataset(dataset) in ("gait3d", "grew")
        config = ResNetConfig(mode="p3d", blocks=(1, 4, 4, 1) if is_outdoor else (1, 1, 1, 1))
    return replace(config, channels=(16, 32, 64, 128), width=64) if size == "compact" else config


def get_baseline_recipe(model: str, dataset: str) -> Recipe:
    """Return the recipe of `model` on `dataset`. It has HiH's optimizer, losses and milestone steps."""
    dataset = _resolve_dataset(dataset)
    recipe, steps = get_paper_recipe("hih-s", dataset), _STEP_COUNTS[dataset]
    milestones = [round(fraction * recipe.steps) / steps for fraction in recipe.milestones]
    recipe = replace(recipe, steps=steps, milestones=milestones)
    if dataset == "casia-b":
        recipe = replace(recipe, walks=16, augmentation="paper")
    return replace(recipe, frames=(30, 30), augmentation="paper") if model == "deepgaitv2" else recipe


def list_baseline_departures(model: str, dataset: str) -> list[str]:
    """Describe the published settings of `model` on `dataset` that a `Recipe` cannot express."""
    sampling = "30 ordered frames out of 34" if model == "deepgaitv2" else "unordered frames"
    departures = [f"clips of consecutive frames (paper: {sampling})"]
    if (model, _resolve_dataset(dataset)) == ("gaitbase", "casia-b"):
        departures.append("HiH's augmentation (paper: rotation and random erasing)")
    return departures


def initialize_baseline_weights(network: nn.Module) -> None:
    """Apply the published initialization to the convolutions and batch norm scales of `network`."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            nn.init.xavier_uniform_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 1, 0.02)
