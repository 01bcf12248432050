#!/usr/bin/env python3
"""Time embedding and a training step of paper-size HiH-S, here and in its authors' reference implementation.

CHECKOUT is your own clone of github.com/gudaochangsheng/HiH, which needs einops and kornia. The reference
runs as in its Gait3D configuration: in float16 on a GPU, and embedding one walk at a time. Both sides have
random weights and load no data, and the reference runs without its multi-GPU wrappers. A CPU trains on 2x2
walks instead of 32x4.
"""

from contextlib import redirect_stdout
from pathlib import Path

import torch
import yaml
from common import create_parser
from reference_code import build_model, import_model_module

from gaitcli.bench.measurement import measure_median_seconds, run_in_subprocess
from gaitcli.bench.networks import PAPER_PREFIX, time_network
from gaitcli.bench.runner import use_temporary_home
from gaitcli.bench.training import TIMED_STEPS, WARM_UP_STEPS, create_training_step
from gaitcli.cli import console
from gaitcli.recognition.windows import WINDOW_FRAMES
from gaitcli.runtime import resolve_device
from gaitcli.training.memory import disable_heap_trimming
from gaitcli.walk import CROP_MARGIN, SILHOUETTE_SIZE


def build_reference(checkout: Path, device: str) -> torch.nn.Module:
    config = yaml.safe_load((checkout / "configs/hih/hih_Gait3D.yaml").read_bytes())
    return build_model(import_model_module(checkout, "hih_gait3d").HiH_Gait3D, config).to(device)


def run_reference(network: torch.nn.Module, frames: torch.Tensor, lengths: list[int], labels: object) -> dict:
    with torch.autocast(frames.device.type, torch.float16, enabled=frames.is_cuda), redirect_stdout(None):
        return network(([frames], labels, None, None, torch.tensor([lengths], device=frames.device)))


def create_random_frames(frame_count: int, device: str) -> torch.Tensor:
    return torch.rand(1, frame_count, 2, SILHOUETTE_SIZE, SILHOUETTE_SIZE - 2 * CROP_MARGIN, device=device)


def measure_reference_embedding_fps(checkout: Path, device: str) -> float:
    frame_count = 2 * WINDOW_FRAMES
    network, frames = build_reference(checkout, device).eval(), create_random_frames(frame_count, device)
    with torch.no_grad():
        seconds = measure_median_seconds(lambda: run_reference(network, frames, [frame_count], None), device)
    return frame_count / seconds


def measure_embedding_fps(device: str) -> float:
    measurement = time_network(PAPER_PREFIX + "hih-s", device)
    return measurement.frames / measurement.seconds


def measure_reference_training_fps(
    checkout: Path, device: str, lengths: list[int], walks_per_person: int
) -> float:
    network, frames = build_reference(checkout, device), create_random_frames(sum(lengths), device)
    from modeling.losses import CrossEntropyLoss, TripletLoss

    labels = torch.arange(len(lengths), device=device) // walks_per_person
    triplet_loss, identity_loss = TripletLoss(0.2), CrossEntropyLoss()
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, weight_decay=5e-4)
    scaler = torch.GradScaler(frames.device.type, enabled=frames.is_cuda)

    def train_step() -> None:
        features = run_reference(network, frames, lengths, labels)["training_feat"]
        loss = TripletLoss.forward.__wrapped__(triplet_loss, **features["triplet"])[0].mean()
        loss = loss + identity_loss(**features["softmax"])[0].mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return sum(lengths) / measure_median_seconds(train_step, device, WARM_UP_STEPS, TIMED_STEPS)


def measure_training_fps(device: str) -> tuple[float, list[int], int]:
    """Return the frames per second, and the batch's clip lengths and walks per person."""
    disable_heap_trimming()
    step, recipe = create_training_step(device, False, "paper", (2, 2) if device == "cpu" else None)
    seconds = measure_median_seconds(step, device, WARM_UP_STEPS, TIMED_STEPS)
    return sum(recipe.clip_lengths) / seconds, recipe.clip_lengths, recipe.walks


def format_row(workload: str, reference_fps: float, fps: float) -> list[object]:
    return [workload, round(reference_fps), round(fps), f"{fps / reference_fps:.1f}"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--device")
    args = parser.parse_args()
    checkout, device = args.checkout.resolve(), resolve_device(args.device)
    with use_temporary_home(link_models=False):
        reference_fps = run_in_subprocess(measure_reference_embedding_fps, checkout, device)
        rows = [format_row("embedding", reference_fps, run_in_subprocess(measure_embedding_fps, device))]
    fps, *batch = run_in_subprocess(measure_training_fps, device)
    reference_fps = run_in_subprocess(measure_reference_training_fps, checkout, device, *batch)
    rows.append(format_row("training step", reference_fps, fps))
    console.print_table([f"frames/s on {device}", "reference", "gait", "speedup"], rows)


if __name__ == "__main__":
    main()
