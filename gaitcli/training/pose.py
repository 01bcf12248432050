"""Training of the silhouette pose estimator: `python -m gaitcli.training.pose --help`."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gaitcli.datasets.store import Store
from gaitcli.models.silhouette_pose import SilhouettePose, SilhouettePoseConfig, mirror_joints
from gaitcli.recognition.sequence_embedding import create_network_input
from gaitcli.runtime import resolve_device
from gaitcli.training.batch_preprocessing import load_batches, preprocess_batch
from gaitcli.training.batches import BatchDataset
from gaitcli.training.optimizers import compute_learning_rate, create_optimizers, step_optimizers
from gaitcli.training.recipe import Recipe
from gaitcli.zoo.modelfile import save_network


def compute_joint_error(estimated: Tensor, labels: Tensor) -> Tensor:
    """Return the confidence-weighted mean joint distance of each clip, in pixels.

    `estimated` and `labels` are [walks, frames, 17, 3]. A silhouette does not show which side is nearer, so
    the result is the minimum over swapping left and right for the whole clip.
    """
    weights = labels[..., 2] / labels[..., 2].sum((1, 2), keepdim=True).clamp(min=1e-6)
    unswapped, swapped = (
        ((joints[..., :2] - labels[..., :2]).norm(dim=3) * weights).sum((1, 2))
        for joints in (estimated, mirror_joints(estimated))
    )
    return torch.minimum(unswapped, swapped)


def train_estimator(store: Store, steps: int, person_count: int, device: torch.device) -> nn.Module:
    """Train an estimator for `steps` batches of `person_count` people on `device`.

    Seven eighths of each batch are synthetic walkers with exact keypoints, and the rest come from `store`.
    """
    recipe = Recipe(
        steps=steps,
        people=person_count,
        walks=2,
        optimizer="muon",
        rate=0.004,
        weight_decay=0.02,
        schedule="linear",
        augmentation="wild",
        synthetic_people=100_000,
        synthetic_share=0.875,
    )
    torch.manual_seed(recipe.seed)
    network = SilhouettePose(SilhouettePoseConfig()).to(device)
    optimizers, batches = create_optimizers(recipe, network), BatchDataset(store, recipe)
    scaler = torch.GradScaler(device.type, enabled=False)
    for step, batch in enumerate(load_batches(batches, range(steps), device)):
        silhouettes, labels, _ = preprocess_batch(batch, recipe, step, device, False)
        estimated = network(silhouettes.flatten(0, 1), batches.clip_lengths)
        loss = compute_joint_error(estimated.view_as(labels), labels).mean()
        step_optimizers(optimizers, scaler, loss, compute_learning_rate(recipe, step / steps))
    return network.eval()


@torch.no_grad()
def evaluate_estimator(network: nn.Module, store: Store, device: str) -> float:
    """Return the mean joint error of `network` on `store`, in pixels of a 64-pixel-tall body."""
    errors = []
    for index in (index for index, sequence in enumerate(store.sequences) if sequence.has_keypoints):
        walk = store.load_walk(index)
        silhouettes, labels, lengths = create_network_input([walk], device, estimate_keypoints=False)
        errors.append(compute_joint_error(network(silhouettes, lengths)[None], labels[None]).item())
    return round(float(np.mean(errors)), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the silhouette pose network.")
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    parser.add_argument("--real", type=Path, required=True, help="a store of real masks with keypoints")
    parser.add_argument("--check", type=Path, nargs="*", default=[], help="stores to report the error on")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--people", type=int, default=64, help="people per batch")
    parser.add_argument("--device")
    options = parser.parse_args()
    device = resolve_device(options.device)
    torch.backends.cuda.matmul.allow_tf32 = True
    network = train_estimator(Store(options.real), options.steps, options.people, torch.device(device))
    save_network(options.out, network, {"training": {"steps": options.steps}}, half=True)
    errors = {path.name: evaluate_estimator(network, Store(path), device) for path in options.check}
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
