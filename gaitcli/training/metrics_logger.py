"""Training metrics output: `losses.jsonl`, with one line per step, and a TensorBoard event file."""

import json
import math
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from gaitcli.errors import GaitError
from gaitcli.files import write_atomically
from gaitcli.training.learner import Learner

LOSSES_FILE = "losses.jsonl"
FLUSH_SECONDS = 1.0  # reading a metric synchronizes the host with the GPU


class MetricsLogger:
    """Buffers metrics on the device and writes them every `FLUSH_SECONDS`.

    Args:
        directory: The run's output directory.
        step: The step to resume from. Later lines, written by a run that was killed, are discarded.

    Attributes:
        latest: Mean of each metric over the most recently written steps.
    """

    def __init__(self, directory: Path, step: int) -> None:
        path = directory / LOSSES_FILE
        retained_lines = path.read_bytes().splitlines(keepends=True)[:step] if path.exists() else []
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(b"".join(retained_lines))
        self.file = path.open("a", encoding="utf-8")
        self.summary_writer = SummaryWriter(str(directory), purge_step=step + 1)
        self.pending: list[tuple[int, float, Tensor]] = []
        self.flush_time = time.monotonic()
        self.latest: dict[str, float] = {}

    def close(self) -> None:
        """Close the output files. Buffered metrics are discarded."""
        self.file.close()
        self.summary_writer.close()

    def log_step(self, step: int, rate: float, metrics: Tensor) -> bool:
        """Buffer the learning `rate` and `metrics` of `step`. Return whether `latest` was updated."""
        self.pending.append((step, rate, metrics))
        if is_due := time.monotonic() - self.flush_time >= FLUSH_SECONDS:
            self.flush()
        return is_due

    def flush(self) -> None:
        """Write the buffered metrics. Raises `GaitError` if the most recent loss is not finite."""
        if not self.pending:
            return
        steps, rates, metrics = zip(*self.pending, strict=True)
        table = torch.stack(metrics).cpu()
        for step, rate, row in zip(steps, rates, table.tolist(), strict=True):
            record = {"step": step, "rate": rate, **dict(zip(Learner.METRIC_NAMES, row, strict=True))}
            self.file.write(json.dumps(record) + "\n")
        self.file.flush()
        if not math.isfinite(table[-1, 0]):  # float16 may overflow in an earlier step and recover
            raise GaitError(f"the loss is not finite at step {steps[-1]:,}: lower the recipe's rate")
        self.latest = dict(zip(Learner.METRIC_NAMES, table.nanmean(0).tolist(), strict=True))
        for name, value in (self.latest | {"rate": rates[-1]}).items():
            self.summary_writer.add_scalar(f"training/{name}", value, steps[-1])
        self.pending, self.flush_time = [], time.monotonic()

    def log_validation(self, step: int, metrics: dict[str, float]) -> None:
        """Write the validation `metrics` of `step` to TensorBoard."""
        for name, value in metrics.items():
            self.summary_writer.add_scalar(f"validation/{name}", value, step)
