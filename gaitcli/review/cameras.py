"""The interface through which the review page reads the frames of a `watch` in the same process."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from gaitcli.api.status import SourceStatus


class Cameras(Protocol):
    """The watched sources. Every method is thread-safe."""

    def list_sources(self) -> list[SourceStatus]:
        """Return the state of each source."""

    def get_current_frame(self, source: str) -> np.ndarray | None:
        """Return the latest frame of `source` as RGB uint8, or None if there is none."""

    def save_zones(self, source: str, zones: Mapping[str, Sequence[Sequence[float]]]) -> None:
        """Store and apply the `zones` of `source`. Raises GaitError if they are invalid."""
