"""GaitMix and GaitRef configurations: the paper's for each dataset, its ablations, and the compact one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from .. import hih

_CHOICES = {
    "encoder": ("gaitgl", "gaitgl-deep", "baseline", "hih"),
    "skeleton": ("coco", "openpose"),
    "skeleton_encoder": ("st-gcn", "ms-g3d", "tcn"),
    "skeleton_decoder": ("st-gcn", "ms-g3d", "tcn"),
    "fusion": ("concatenation", "padding", "none"),
    "smoothing": ("none", "average", "gaussian"),
}


@dataclass(frozen=True, kw_only=True)
class GaitRefConfig:
    """Architecture of `GaitRef`. Defaults are GaitRef for CASIA-B. Table numbers refer to the paper."""

    refine: bool = True  # True is GaitRef, False is GaitMix
    encoder: str = "gaitgl"  # the silhouette encoder
    hih: dict[str, Any] | None = None  # fields of `HiHConfig`, if `encoder` is "hih"
    skeleton: str = "coco"  # 17 joints, or OpenPose's 18
    encoder_channels: Sequence[int] = (64, 64, 64, 128, 128, 128)
    decoder_channels: Sequence[int] = (128, 64, 64)
    raw_part: bool = True  # embed the raw skeleton in addition to the refined one
    fusion: str = "concatenation"  # table 5; "none" is the silhouette encoder alone, the paper's baseline
    skeleton_encoder: str = "st-gcn"  # table 6
    skeleton_decoder: str = "st-gcn"  # table 6
    smoothing: str = "none"  # table 6, over three frames
    correct_with_joints: bool = True  # table 7: F_J
    correct_with_pooled: bool = True  # table 7: F_J^P
    correct_with_silhouettes: bool = True  # table 7: F_S
    unit_parts: bool = False  # `PartNormalization` of the skeleton parts; not in the paper

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if (self.encoder == "hih") != (self.hih is not None):
            raise ValueError(f'hih must be set if and only if encoder is "hih", got encoder={self.encoder!r}')
        if self.fusion == "none" and self.refine:
            raise ValueError('fusion="none" has no skeletons to refine: use gaitmix, which has refine=False')


_WIDE_CHANNELS = (64, 64, 64, 128, 128, 256)
_PAPER_CONFIGS = {
    "casia-b": GaitRefConfig(),
    "casia-b-star": GaitRefConfig(),
    "gait3d": GaitRefConfig(encoder="baseline", encoder_channels=_WIDE_CHANNELS),
    "grew": GaitRefConfig(encoder="gaitgl-deep", encoder_channels=_WIDE_CHANNELS),
    "oumvlp": GaitRefConfig(encoder="gaitgl-deep", encoder_channels=_WIDE_CHANNELS, skeleton="openpose"),
}


def get_paper_config(dataset: str, refine: bool) -> GaitRefConfig:
    """Return GaitRef if `refine`, else GaitMix, for `dataset`. A dataset not in the paper uses Gait3D's."""
    return replace(_PAPER_CONFIGS.get(dataset, _PAPER_CONFIGS["gait3d"]), refine=refine)


def get_compact_config(refine: bool) -> GaitRefConfig:
    """Return the compact GaitRef if `refine`, else the compact GaitMix.

    Both combine the compact HiH-S with a small skeleton branch that can be trained separately.
    """
    return GaitRefConfig(
        refine=refine,
        encoder="hih",
        hih=asdict(hih.get_compact_config(pose=False)),
        skeleton_encoder="tcn",
        skeleton_decoder="tcn",
        encoder_channels=(12, 12, 12, 12),
        decoder_channels=(6, 6),
        raw_part=False,
        correct_with_silhouettes=False,
        unit_parts=True,
    )
