"""HiH: a Hierarchy in Hierarchy network for unconstrained gait recognition (Wang et al., 2023)."""

from .config import HiHConfig, get_compact_config, get_paper_config
from .network import HiH

__all__ = ["HiH", "HiHConfig", "get_compact_config", "get_paper_config"]
