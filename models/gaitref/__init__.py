"""GaitMix and GaitRef: gait recognition with refined sequential skeletons (Zhu et al., 2023)."""

from .config import GaitRefConfig, get_compact_config, get_paper_config
from .network import GaitRef, SkeletonBranch

__all__ = ["GaitRef", "GaitRefConfig", "SkeletonBranch", "get_compact_config", "get_paper_config"]
