"""Registry of architectures, keyed by the name that a model file records."""

from typing import Any

from .gaitref import GaitRef, GaitRefConfig
from .hih import HiH, HiHConfig
from .resnet import GaitResNet, ResNetConfig
from .silhouette_pose import SilhouettePose, SilhouettePoseConfig

ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "hih": (HiH, HiHConfig),
    "gaitref": (GaitRef, GaitRefConfig),
    "resnet": (GaitResNet, ResNetConfig),
    "silhouette-pose": (SilhouettePose, SilhouettePoseConfig),
}


def build_network(architecture: str, config: dict[str, Any]) -> Any:
    """Return a randomly initialized network.

    Args:
        architecture: A key of `ARCHITECTURES`.
        config: Fields of the architecture's configuration dataclass.

    Raises:
        KeyError: `architecture` is unknown.
        TypeError: `config` has an unknown field.
        ValueError: `config` has an invalid value.
    """
    network_class, config_class = ARCHITECTURES[architecture]
    return network_class(config_class(**config))


def get_architecture_name(network: object) -> str:
    """Return the key in `ARCHITECTURES` of the class of `network`, or else its `package.module:Class`."""
    names = {network_class: name for name, (network_class, _) in ARCHITECTURES.items()}
    return names.get(type(network), f"{type(network).__module__}:{type(network).__name__}")
