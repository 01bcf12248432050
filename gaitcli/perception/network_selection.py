"""Selection of the network for each perception stage. A network is loaded on first use and then shared."""

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from gaitcli.errors import UsageError
from gaitcli.perception.backends.registry import NetworkSpec, resolve_network
from gaitcli.perception.backends.validation import select_working_network, validate_network
from gaitcli.perception.profiler import StageProfiler
from gaitcli.runtime import resolve_device
from gaitcli.runtime.preloading import LazyLoader

logger = logging.getLogger(__name__)

# For each role: the default network, then its fallback.
PROFILES = {
    "full": {
        "detector": ("yolo", "detr"),
        "segmenter": ("yolo", "blazepose"),
        "pose": ("hrnet", "blazepose"),
    },
    "light": {
        "detector": ("yolo", "detr"),
        "segmenter": ("blazepose", "yolo"),
        "pose": ("blazepose", "hrnet"),
    },
}
STAGE_FIELDS = {"segment": "mask", "pose": "keypoints"}  # the field of `Detection` that each stage sets


@dataclass(frozen=True, kw_only=True)
class PerceptionSettings:
    """The requested networks. A network left as None depends on `profile`, and `profile` on `device`."""

    profile: str | None = None  # full or light
    detector: str | None = None  # yolo, detr or a path
    segmenter: str | None = None  # yolo, blazepose or a path
    pose: str | None = None  # hrnet, blazepose, a path, or CONFIG.py,CHECKPOINT for mmpose
    device: str | None = None


class NetworkSelection:
    """The networks that `settings` selects. Construction downloads and loads nothing.

    Args:
        settings: The profile, the device and any explicitly requested networks.
        profiler: Receives the time spent in loading and in every stage. By default a new one is created.

    Raises:
        UsageError: The profile, the device or a requested network is invalid.
    """

    def __init__(self, settings: PerceptionSettings, profiler: StageProfiler | None = None) -> None:
        self.device = resolve_device(settings.device)
        prefers_light = self.device == "cpu" or settings.segmenter == "blazepose"
        self.profile = settings.profile or ("light" if prefers_light else "full")
        if self.profile not in PROFILES:
            message = f"unknown profile {self.profile!r}: use {' or '.join(PROFILES)}"
            raise UsageError(message, parameters=("profile",))
        self.profiler = profiler or StageProfiler()
        self._defaults = PROFILES[self.profile]
        self._overrides = {
            role: resolve_network(role, name) for role in self._defaults if (name := getattr(settings, role))
        }
        self._loaders: dict[tuple[str, str], LazyLoader] = {}

    @property
    def candidates(self) -> dict[str, list[NetworkSpec]]:
        """The possible networks for each role, in order of preference. Reading this downloads nothing."""
        defaults = {
            role: [resolve_network(role, name) for name in names] for role, names in self._defaults.items()
        }
        return defaults | {role: [network] for role, network in self._overrides.items()}

    @cached_property
    def segmenter(self) -> NetworkSpec:
        """The network that produces masks."""
        return self._select_network("segmenter")

    @cached_property
    def pose(self) -> NetworkSpec:
        """The network that produces keypoints."""
        return self._select_network("pose")

    @cached_property
    def roi_network(self) -> NetworkSpec | None:
        """The BlazePose network for `RoiTracker`, or None if the detector is to run on every frame.

        The light profile tracks with BlazePose even if another segmenter is requested.
        """
        is_light, is_overridden = self.profile == "light", "segmenter" in self._overrides
        if self.segmenter.backend == "blazepose":
            # As a fallback it tracks too. Otherwise its masks would change once a gallery requests it.
            return self.segmenter if is_light or not is_overridden else None
        return resolve_network("segmenter", "blazepose") if is_light and is_overridden else None

    @cached_property
    def by_stage(self) -> dict[str, NetworkSpec]:
        """The networks of the stages `detect`, `segment`, `pose` and, with a `roi_network`, `follow`.

        The first access may download weights.
        """
        networks = {"detect": self._select_network("detector"), "segment": self.segmenter, "pose": self.pose}
        networks |= {"follow": self.roi_network} if self.roi_network else {}
        logger.info(
            "networks on %s: %s", self.device, {stage: spec.label for stage, spec in networks.items()}
        )
        return networks

    @cached_property
    def roi_stages(self) -> list[str]:
        """The stages of `STAGE_FIELDS` whose results `RoiTracker` produces together with the boxes."""
        network = self.roi_network
        return [stage for stage in STAGE_FIELDS if network and self.by_stage[stage].key == network.key]

    @property
    def supports_on_demand(self) -> bool:
        """Whether frames can be segmented on demand, which requires `roi_network` to run every stage."""
        return self.roi_stages == list(STAGE_FIELDS)

    def resolve_settings(self) -> PerceptionSettings:
        """Validate the networks, and return settings that select exactly these in another process."""
        self.validate_networks()
        return PerceptionSettings(
            profile="light" if self.roi_network else "full",
            detector=self.by_stage["detect"].label,
            segmenter=self.segmenter.label,
            pose=self.pose.label,
            device=self.device,
        )

    def validate_networks(self) -> None:
        """Fetch and test every network, so that a later stage does not fail after lengthy processing.

        Raises:
            GaitError: A network cannot be fetched, loaded or run.
        """
        for network in self.by_stage.values():
            validate_network(network, self.device, self.load_network)

    def load_networks(self) -> None:
        """Load the network of every stage."""
        for network in self.by_stage.values():
            self.load_network(network)

    def load_network(self, network: NetworkSpec) -> Any:
        """Return the detector or body estimator for `network`, loading it on the first call."""
        with self.profiler.measure_stage("load"):
            return self._get_loader(network)()

    def preload_network(self, network: NetworkSpec) -> None:
        """Start loading `network`, which must run on the CPU, in a background thread."""
        self._get_loader(network).preload()

    def _select_network(self, role: str) -> NetworkSpec:
        """An explicitly requested network has no fallback."""
        if role in self._overrides:
            return self._overrides[role]
        return select_working_network(role, self._defaults[role], self.device, self.load_network)

    def _get_loader(self, network: NetworkSpec) -> LazyLoader:
        if network.identity not in self._loaders:
            self._loaders[network.identity] = LazyLoader(partial(network.load, self.device))
        return self._loaders[network.identity]
