"""Recipes: the hyperparameters of a run, from the papers and from TOML files."""

import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gaitcli.errors import UsageError

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
_CHOICES = {
    "optimizer": ("sgd", "adam", "adamw", "muon"),
    "schedule": ("steps", "linear"),
    "precision": ("mixed", "float32"),
    "augmentation": ("none", "paper", "wild"),
}
_MINIMUMS = {"steps": 1, "weight_decay": 0, "seed": 0, "warped_copies": 0, "joint_weight": 0}


@dataclass(frozen=True, kw_only=True)
class MixedDataset:
    """An additional dataset whose training people are mixed with those of the main dataset."""

    dataset: str
    root: str  # a relative path is resolved against the parent of the main dataset's root
    weight: float = 1.0  # sampling probability of each person, relative to a person of the main dataset
    partition: str = ""  # overrides the dataset's split; see `locate_partition`


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Hyperparameters of a run. Defaults are those that HiH uses on every dataset.

    Raises:
        UsageError: A value is out of range.
    """

    steps: int
    people: int  # P: people per batch
    walks: int  # K: walks per person
    frames: Sequence[int] = (30, 30)  # minimum and maximum clip length
    optimizer: str = "sgd"
    rate: float = 0.1
    weight_decay: float = 5e-4
    schedule: str = "steps"  # "steps" divides the rate by 10 at each milestone; "linear" decays it to zero
    milestones: Sequence[float] = ()  # fractions of the run, so that the schedule scales with `steps`
    margin: float = 0.2
    anchor_as_positive: bool = False  # True is the authors' code, False is HiH's equation 7
    disable_triplet: bool = False  # the triplet loss is then only logged
    losses: dict[str, float] = field(default_factory=dict)  # weights of a user's losses, by class reference
    identity_weight: float = 1.0
    bn_neck: bool = True
    logit_scale: float = 16.0
    smoothing: float = 0.1
    augmentation: str = "none"
    precision: str = "mixed"
    synthetic_people: int = 0  # the size of the synthetic population
    synthetic_share: float = 0.0  # fraction of the people in a batch
    door_view_share: float = 0.0  # fraction of synthetic walks in a frontal or rear view from a door camera
    segmenter_error_share: float = 0.0  # with "wild", probability of merged limbs; half of it for head errors
    warped_copies: int = 0  # extra identities per real person; they make up half of the sampled real people
    mix: Sequence[MixedDataset] = ()
    ancestors: str = ""  # KinectGait's directory, for a `CapturePrior`; resolved like `MixedDataset.root`
    exact_keypoints: bool = False  # disables keypoint error augmentation
    skeletons_only: bool = False  # train GaitRef's skeleton branch, on synthetic keypoints only
    skeleton_share: float = 0.0  # with `skeletons_only`, that branch's fraction of the squared embedding norm
    joint_weight: float = 0.0  # with `skeletons_only`, loss weight of the mean joint error in pixels
    teachers: Sequence[str] = ()  # models to distil from
    teaching_weight: float = 0.0
    frozen: Sequence[str] = ()  # submodules that are not trained, such as "stage1"
    seed: int = 0
    network: dict[str, Any] = field(default_factory=dict)  # overrides fields of the network's configuration

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        for name, minimum in _MINIMUMS.items():
            if getattr(self, name) < minimum:
                raise UsageError(f"{name} must be at least {minimum}, got {getattr(self, name)}")
        for name in "smoothing", "synthetic_share", "door_view_share", "segmenter_error_share":
            if not 0 <= getattr(self, name) <= 1:
                raise UsageError(f"{name} must be from 0 to 1, got {getattr(self, name)}")
        if self.people < 2 or self.walks < 2:
            raise UsageError(f"people x walks must be at least 2x2, got {self.people}x{self.walks}")
        if self.rate <= 0:
            raise UsageError(f"rate must be positive, got {self.rate}")
        if not all(entry.weight > 0 for entry in self.mix):
            raise UsageError(f"[[mix]] weights must be positive, got {[entry.weight for entry in self.mix]}")
        if not all(type(weight) in (int, float) and weight > 0 for weight in self.losses.values()):
            raise UsageError(f'[losses] takes "package.module:Class" = a positive weight, got {self.losses}')
        if len(self.frames) != 2 or not 3 <= self.frames[0] <= self.frames[1]:
            raise UsageError(f"frames must be [minimum, maximum], both at least 3, got {list(self.frames)}")
        if self.synthetic_people < (required := self.synthetic_per_batch):
            raise UsageError(f"synthetic_people must be at least {required}, got {self.synthetic_people}")
        if self.skeletons_only and (self.synthetic_share < 1 or not 0 < self.skeleton_share < 1):
            raise UsageError("skeletons_only requires synthetic_share = 1 and 0 < skeleton_share < 1")
        if self.joint_weight and not self.skeletons_only:
            raise UsageError(f"joint_weight = {self.joint_weight} requires skeletons_only = true")

    @property
    def synthetic_per_batch(self) -> int:
        return round(self.people * self.synthetic_share)

    @property
    def clip_lengths(self) -> list[int]:
        """Evenly spaced clip lengths. All batches use them, so a compiled network sees a single shape."""
        (shortest, longest), count = self.frames, self.people * self.walks
        return [shortest + (2 * i + 1) * (longest + 1 - shortest) // (2 * count) for i in range(count)]


def _create_recipe(kilo_steps: int, *milestones: int, **settings: Any) -> Recipe:
    """`kilo_steps` and `milestones` are in thousands of steps."""
    return Recipe(steps=1000 * kilo_steps, milestones=[step / kilo_steps for step in milestones], **settings)


_GAITGL: dict[str, Any] = {"optimizer": "adam", "rate": 1e-4, "bn_neck": False, "logit_scale": 1.0}
_PAPER_RECIPES = {
    "hih": {
        "gait3d": _create_recipe(70, 20, 40, 50, people=32, walks=4, frames=(10, 50), augmentation="paper"),
        "grew": _create_recipe(200, 80, 120, 150, people=32, walks=4, frames=(20, 40), augmentation="paper"),
        "oumvlp": _create_recipe(140, 60, 80, 100, people=32, walks=8),
        "casia-b": _create_recipe(60, 20, 40, 50, people=8, walks=8),
    },
    "gaitref": {
        "gait3d": _create_recipe(
            180, 30, 90, 150, people=32, walks=4, optimizer="adam", rate=1e-3, identity_weight=0.1
        ),
        "grew": _create_recipe(250, 150, 200, people=32, walks=4, weight_decay=0.0, **_GAITGL),
        "oumvlp": _create_recipe(210, 150, 200, people=32, walks=8, weight_decay=0.0, **_GAITGL),
        "casia-b": _create_recipe(80, 70, people=8, walks=8, smoothing=0.0, **_GAITGL),
    },
}
PAPER_DATASETS = {*_PAPER_RECIPES["hih"], "casia-b-star"}  # datasets for which the papers have a recipe


def get_paper_recipe(model: str, dataset: str) -> Recipe:
    """Return the published recipe of `model` on `dataset`. The fallbacks are HiH and Gait3D."""
    recipes = _PAPER_RECIPES["gaitref" if model in ("gaitref", "gaitmix") else "hih"]
    return recipes.get(dataset.removesuffix("-star"), recipes["gait3d"])


def apply_recipe_file(recipe: Recipe, name_or_path: str) -> Recipe:
    """Return `recipe` overridden by a TOML file, after the bundled recipe that the file names as `base`.

    Args:
        recipe: The settings to override.
        name_or_path: The name of a bundled recipe, or the path of a file.

    Raises:
        UsageError: The file is missing or malformed, or a setting is unknown or invalid.
    """
    bundled = {path.stem: path for path in RECIPE_DIRECTORY.glob("*.toml")}
    names = ", ".join(sorted(bundled))
    path = bundled.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise UsageError(f"recipe must be a TOML file or one of {names}, got '{name_or_path}'")
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not valid UTF-8 TOML: {error}") from error
    if (base := entries.pop("base", None)) is not None:
        if base not in list(bundled):
            raise UsageError(f"{path}: base must be one of {names}, got {base!r}")
        recipe = apply_recipe_file(recipe, base)

    if "mix" in entries:
        recipe = replace(recipe, mix=_parse_mix(entries.pop("mix"), path))
    defaults = asdict(recipe)
    for name, value in entries.items():
        if name not in defaults:
            raise UsageError(f"{path}: unknown setting '{name}'; valid settings are {', '.join(defaults)}")
        expected_type = type(defaults[name])
        if expected_type in (list, tuple):
            item_types = {"frames": (int,), "frozen": (str,), "teachers": (str,)}.get(name, (int, float))
            is_valid = isinstance(value, list) and all(type(item) in item_types for item in value)
        else:
            is_valid = type(value) is expected_type or (expected_type, type(value)) == (float, int)
        if not is_valid:
            raise UsageError(f"{path}: {name} = {value!r} has the wrong type (default: {defaults[name]!r})")
        if isinstance(defaults[name], float):
            entries[name] = float(value)
    return replace(recipe, **entries)


def locate_partition(name_or_path: str) -> Path:
    """Return the bundled partition file with the name `name_or_path`, or else the file at that path.

    Raises:
        UsageError: Neither exists.
    """
    bundled = {path.stem: path for path in RECIPE_DIRECTORY.glob("*.json")}
    path = bundled.get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        names = ", ".join(sorted(bundled))
        raise UsageError(f"[[mix]] partition must be a JSON file or one of {names}, got '{name_or_path}'")
    return path


def _parse_mix(tables: Any, path: Path) -> list[MixedDataset]:
    try:
        mix = [MixedDataset(**table) for table in tables]
        return [
            MixedDataset(
                dataset=str(m.dataset), root=str(m.root), weight=float(m.weight), partition=str(m.partition)
            )
            for m in mix
        ]
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{path}: each [[mix]] takes dataset, root, and optionally weight and partition"
        ) from error


def list_departures(settings: Any, paper_settings: Any) -> list[str]:
    """Describe each field in which the dataclass `settings` differs from `paper_settings`."""

    def simplify_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [round(item, 3) if isinstance(item, float) else simplify_value(item) for item in value]
        return value.dataset if isinstance(value, MixedDataset) else value

    departures = []
    for name in (entry.name for entry in fields(settings) if entry.name not in ("seed", "network")):
        actual, published = (simplify_value(getattr(source, name)) for source in (settings, paper_settings))
        if actual != published:
            departures.append(f"{name} {actual} (paper: {published})")
    return departures
