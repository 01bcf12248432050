"""Time and frame counts per perception stage, for benchmarks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

STAGES = ("load", "decode", "detect", "track", "segment", "pose", "align")


class StageProfiler:
    """Accumulates `seconds` and `frame_counts` for each name in `STAGES`."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.frame_counts = dict.fromkeys(STAGES, 0)

    @contextmanager
    def measure_stage(self, stage: str, frame_count: int = 0) -> Iterator[None]:
        """Add the block's duration, excluding nested measurements, and `frame_count` to `stage`."""
        start_time, initial_total = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            nested_seconds = sum(self.seconds.values()) - initial_total
            self.seconds[stage] += time.perf_counter() - start_time - nested_seconds
            self.frame_counts[stage] += frame_count
