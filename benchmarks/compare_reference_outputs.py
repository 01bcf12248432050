#!/usr/bin/env python3
"""Check that gait computes what the authors' code does, for each configuration that they publish.

CHECKOUT is your own clone of github.com/gudaochangsheng/HiH or github.com/haidongz-usc/GaitRef. STORE is any
store from `gait prepare`. Both sides start from the authors' initial weights and train on the same batches of
2x2 walks, in float64, each with its own losses, optimizer and hyperparameters. To fit a CPU, the training
clips have 6 to 9 frames and every fifth column. Two walks are embedded at full width before and after that.
SGD's learning rate is scaled down on both sides: at 0.1, each step on so small a batch
multiplies rounding errors several times.

A difference is the largest absolute error of a tensor, divided by the largest magnitude of the authors'
tensor. Weights are compared by their change since the start. The exit status is 1 if any exceeds the
tolerance. docs/paper-choices.md explains the known differences, which `reference_adapters.py` removes first
unless `--keep` names them.
"""

import copy
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import reference_adapters
import torch
from common import create_parser
from reference_code import redirect_cuda_to_cpu
from torch import Tensor

from gaitcli.cli import console
from gaitcli.datasets.store import Store
from gaitcli.models.losses import compute_triplet_loss
from gaitcli.recognition.sequence_embedding import create_network_input
from gaitcli.training.batch_preprocessing import preprocess_batch
from gaitcli.training.batches import BatchDataset
from gaitcli.training.learner import Learner
from gaitcli.training.memory import disable_heap_trimming
from gaitcli.training.optimizers import compute_learning_rate
from gaitcli.training.process_group import ProcessGroup
from gaitcli.training.recipe import Recipe
from gaitcli.training.run_config import create_run_config

TOLERANCE = 1e-6
COLUMNS = slice(4, None, 5)  # 8 of 44
CPU = torch.device("cpu")


def measure_difference(actual: Tensor, expected: Tensor) -> float:
    return (
        ((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-9)).nan_to_num(torch.inf).item()
    )


def list_recipe_differences(recipe: Recipe, config: dict) -> list[str]:
    """Compare the settings that a short run on small batches does not exercise."""
    trainer = config["trainer_cfg"]
    sampler = trainer["sampler"]
    frame_keys = ["fixed"] * 2 if sampler["sample_type"].startswith("fixed") else ["min", "max"]
    milestones = [round(fraction * recipe.steps) for fraction in recipe.milestones]
    settings = {
        "steps": (recipe.steps, trainer["total_iter"]),
        "milestones": (milestones, config["scheduler_cfg"]["milestones"]),
        "batch": ([recipe.people, recipe.walks], sampler["batch_size"]),
        "frames": (list(recipe.frames), [sampler[f"frames_num_{key}"] for key in frame_keys]),
    }
    return [
        f"{name} {ours} (theirs: {theirs})" for name, (ours, theirs) in settings.items() if ours != theirs
    ]


def compare_configuration(
    case: reference_adapters.Case, store: Store, args: Namespace
) -> tuple[dict[str, float], list[str]]:
    """Return the largest difference of each quantity, and the recipe's differences from the authors' file."""
    run = create_run_config(case.dataset, case.model, precision="float32")
    frames = (6, 9) if run.recipe.frames[0] < run.recipe.frames[1] else (6, 6)
    recipe = replace(
        run.recipe, people=2, walks=2, frames=frames, anchor_as_positive="anchor" not in args.keep
    )
    dataset, uses_keypoints = BatchDataset(store, recipe), run.network.uses_keypoints
    batches = [dataset[step] for step in range(args.steps)]
    clips = [preprocess_batch(batch, recipe, step, CPU, uses_keypoints) for step, batch in enumerate(batches)]
    walks = [store.load_walk(index).select_frames(slice(20, 27)) for index in (0, -1)]
    *walk_inputs, walk_lengths = create_network_input(walks, "cpu", uses_keypoints)
    walk_inputs = [tensor.double() for tensor in walk_inputs]

    with reference_adapters.use_float64():
        network, lengths = run.network.double(), recipe.clip_lengths
        learner = Learner(network, recipe, dataset.class_count, lengths, ProcessGroup(0, 1, CPU))
        reference = case.adapter(args.checkout.resolve(), case, network, dataset.class_count, args.keep)
        learner.objective.load_state_dict(initial := copy.deepcopy(reference.convert_state_dict()))
        rate_scale = args.rate_scale or case.rate_scale
        reference.model.optimizer.param_groups[0]["lr"] *= rate_scale

        @torch.no_grad()
        def compare_embeddings() -> float:
            reference.model.eval()
            inputs = zip(*(tensor.split(walk_lengths) for tensor in walk_inputs), strict=True)
            expected = [reference.embed_walk(silhouettes, keypoints) for silhouettes, keypoints in inputs]
            return measure_difference(network.eval()(*walk_inputs, walk_lengths), torch.cat(expected))

        differences = {"embeddings": compare_embeddings()}
        # In so short a run, different people may never come within the margin. These random points do.
        points = recipe.margin / 4 * torch.randn(4, 3, 8)
        actual, _ = compute_triplet_loss(points, recipe.walks, recipe.margin, recipe.anchor_as_positive)
        expected = reference.compute_triplet_loss(points, torch.tensor([0, 0, 1, 1]))
        loss_differences = [measure_difference(actual, expected)]
        for step, (batch, clip) in enumerate(zip(batches, clips, strict=True)):
            silhouettes, keypoints = clip.silhouettes[..., COLUMNS].double(), clip.keypoints.double()
            rate = rate_scale * compute_learning_rate(recipe, step / recipe.steps)
            actual = learner.train_step(silhouettes, keypoints, batch.labels, batch.order, rate)[:3]
            walk_order = list(zip(batch.order, lengths, strict=True))
            expected = reference.train_step(
                [silhouettes[walk, :length] for walk, length in walk_order],
                [keypoints[walk, :length] for walk, length in walk_order],
                batch.labels[batch.order],
            )
            loss_differences.append(measure_difference(actual, expected))
        differences["losses"] = max(loss_differences)
        weights = learner.objective.state_dict()
        differences["weight changes"], worst_tensor = max(
            (measure_difference(weights[name] - initial[name], expected - initial[name]), name)
            for name, expected in reference.convert_state_dict().items()
            if expected.is_floating_point()
        )
        by_step = " ".join(f"{value:.0e}" for value in loss_differences)
        print(f"{case.config_path}: losses by step {by_step}; worst tensor {worst_tensor}", file=sys.stderr)
        differences["trained embeddings"] = compare_embeddings()
    return differences, list_recipe_differences(run.recipe, reference.config)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps")
    parser.add_argument("--rate-scale", type=float, help="overrides the factor of the learning rates")
    parser.add_argument("--only", default="", help="only the configurations whose path contains this text")
    parser.add_argument("--keep", action="append", default=[], choices=reference_adapters.KNOWN_DIFFERENCES)
    args = parser.parse_args()
    checkout, store = args.checkout.resolve(), Store(args.store)
    cases = [case for case in reference_adapters.CASES if (checkout / case.config_path).is_file()]
    if not (cases := [case for case in cases if args.only in case.config_path]):
        sys.exit(f"{checkout} has no configuration of HiH or GaitRef that matches --only={args.only!r}")
    disable_heap_trimming()
    redirect_cuda_to_cpu()
    rows = []
    for case in cases:
        with redirect_stdout(None):  # the authors' networks print their shapes
            differences, settings = compare_configuration(case, store, args)
        verdict = "FAILED" if settings or max(differences.values()) > TOLERANCE else "equal"
        values = [f"{value:.0e}" for value in differences.values()]
        rows.append([case.config_path, *values, "; ".join([verdict, *settings])])
    console.print_table(["configuration", *differences, f"after {args.steps} steps"], rows)
    sys.exit(any(row[-1] != "equal" for row in rows))


if __name__ == "__main__":
    main()
