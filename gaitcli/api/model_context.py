"""The lazily loaded models that feature extraction and recognition share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from gaitcli.cache import Cache
from gaitcli.errors import GaitError, UsageError
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.recognition.embed import GaitModel
from gaitcli.runtime import resolve_device


@dataclass(frozen=True)
class ModelContext:
    """The device, the gait model and the perception networks, each created on first access.

    Attributes:
        model_name: The name or path of the gait model, or None for the default.
        settings: The requested perception networks and device.
        cache: The cache of intermediate results, or None to disable caching.
        pinned_networks: The segmenter and pose model that a gallery requires, by stage. They take precedence
            over the defaults of the profile and the device.
    """

    model_name: str | None
    settings: PerceptionSettings
    cache: Cache | None
    pinned_networks: dict[str, str] = field(default_factory=dict)

    @cached_property
    def device(self) -> str:
        """The resolved device, such as "cpu" or "cuda:0"."""
        return resolve_device(self.settings.device)

    @cached_property
    def model(self) -> GaitModel:
        """The gait model."""
        return GaitModel(self.model_name, self.device)

    @cached_property
    def walk_extractor(self) -> WalkExtractor:
        """The perception stages.

        Raises:
            GaitError: The pinned pose model is executable code that `settings` does not name explicitly.
            UsageError: `settings` names a different network than `pinned_networks`.
        """
        pinned, settings = self.pinned_networks, self.settings
        if ".py" in pinned.get("pose", "").lower() and not settings.pose:
            raise GaitError(
                f"the gallery was created with the mmpose config in {pinned['pose']}, and a config is code; "
                "if you trust it, set pose to that value",
                parameters=("pose",),
            )
        segmenter, pose = settings.segmenter or pinned.get("segmenter"), settings.pose or pinned.get("pose")
        settings = replace(settings, device=self.device, segmenter=segmenter, pose=pose)
        extractor = WalkExtractor(settings, self.cache)
        for stage, label in pinned.items():
            if not _is_same_network(label, getattr(extractor, stage)):
                raise UsageError(
                    f"the gallery was created with {stage} {label} and requires it; "
                    f"omit {stage}, or use another gallery",
                    parameters=(stage, "gallery"),
                )
        return extractor

    @property
    def network_labels(self) -> dict[str, str]:
        """The segmenter and pose model in use, by stage, as a gallery records them."""
        extractor = self.walk_extractor
        return {"segmenter": extractor.segmenter, "pose": extractor.pose} | self.pinned_networks

    def copy_for_workers(self, needs_networks: bool = True) -> Self:
        """Return a picklable copy with nothing loaded.

        If `needs_networks` is true, the perception networks are selected and downloaded first, so that the
        worker processes do not each attempt it.
        """
        settings = self.walk_extractor.networks.resolve_settings() if needs_networks else self.settings
        return replace(self, model_name=self.model.name, settings=settings, pinned_networks={})


def _is_same_network(pinned: str, requested: str) -> bool:
    """Compare labels. If the pinned weights have moved, as on another machine, compare only file names."""
    has_moved = Path(pinned).is_absolute() and not Path(pinned.rpartition(".py,")[2]).exists()
    return pinned == requested or (has_moved and Path(pinned).name == Path(requested).name)
