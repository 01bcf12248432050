"""HiH configurations: the paper's for each dataset, and the compact one of the shipped weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class HiHConfig:
    """Architecture of `HiH`. Sequences have one entry per stage. Defaults are HiH-S for Gait3D."""

    stem_stride: int = 1
    channels: Sequence[int] = (64, 128, 256, 256)
    blocks: Sequence[int] = (1, 2, 2, 1)
    strides: Sequence[int] = (1, 2, 2, 1)
    levels: Sequence[int] = (1, 2, 3, 4)  # depth hierarchy: level n has 2 ** (n - 1) strips
    width_hierarchy: bool = True  # one parallel branch per level of a stage; if False, only the finest
    shared_strips: bool = True
    refine: bool = True  # the second pair of convolutions, equation 3
    dse: bool = False  # deformable spatial enhancement
    dta: bool = False  # deformable temporal alignment
    parts: int = 16
    width: int = 256
    unit_parts: bool = False  # see `PartNormalization`; not in the paper


_PAPER_CONFIGS = {
    "gait3d": HiHConfig(),
    "grew": HiHConfig(blocks=(1, 3, 3, 1), levels=(1, 2, 3, 1)),
    "oumvlp": HiHConfig(blocks=(1, 1, 1, 1), levels=(1, 2, 3, 3), shared_strips=False),
    "casia-b": HiHConfig(
        channels=(64, 64, 128, 256),
        blocks=(1, 1, 1, 1),
        strides=(1, 1, 1, 1),
        levels=(1, 2, 3, 3),
        shared_strips=False,
        refine=False,
        parts=64,
        width=128,
    ),
}
_PAPER_CONFIGS["casia-b-star"] = _PAPER_CONFIGS["casia-b"]

_COMPACT_CONFIG = HiHConfig(
    stem_stride=2,
    channels=(32, 80, 128, 192),
    blocks=(1, 1, 1, 1),
    strides=(1, 2, 1, 1),
    levels=(1, 2, 3, 1),
    width=128,
    unit_parts=True,
)


def get_paper_config(dataset: str, pose: bool) -> HiHConfig:
    """Return HiH-M if `pose`, else HiH-S, for `dataset`. A dataset not in the paper uses Gait3D's."""
    return replace(_PAPER_CONFIGS.get(dataset, _PAPER_CONFIGS["gait3d"]), dse=pose, dta=pose)


def get_compact_config(pose: bool) -> HiHConfig:
    """Return the compact HiH-M if `pose`, else the compact HiH-S."""
    return replace(_COMPACT_CONFIG, dse=pose, dta=pose)
