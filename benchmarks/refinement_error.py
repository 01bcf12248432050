#!/usr/bin/env python3
"""Measure BlazePose's joint error on rendered walkers, before and after GaitRef's correction network.

No model trained on these walkers, and scripts/fit_pose_errors.py did not measure them. An error is the mean
distance to the exact joint, in pixels of the aligned 64x64 silhouette.
"""

from itertools import batched
from pathlib import Path

import numpy as np
import torch
from common import create_parser

from gaitcli.cli import console
from gaitcli.models.gaitref import GaitRef
from gaitcli.perception import boxes
from gaitcli.perception.backends.registry import resolve_network
from gaitcli.perception.silhouettes.quality import _align_body
from gaitcli.recognition.windows import WINDOW_FRAMES, crop_walk
from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.population import sample_walkers
from gaitcli.synthetic.silhouettes import FIRST_HELD_OUT_ID
from gaitcli.walk import CROP_MARGIN, FPS, JOINT_COUNT, Walk
from gaitcli.zoo import modelfile

WALK_COUNT = 48
HEADINGS = np.linspace(0, 2 * np.pi, WALK_COUNT, endpoint=False)
JOINT_GROUPS = {"all": slice(JOINT_COUNT), "head": slice(5), "arms": slice(5, 11), "legs": slice(11, 17)}
VIEW_GROUPS = {"side views": np.abs(np.sin(HEADINGS)) < 0.5, "front and rear": np.abs(np.cos(HEADINGS)) < 0.5}


def estimate_poses(index: int, blazepose) -> tuple[np.ndarray, ...]:
    """Render walk `index`, and return its aligned silhouettes, estimated keypoints and exact keypoints."""
    rng = np.random.default_rng(FIRST_HELD_OUT_ID + index)
    height, walker = int(rng.uniform(130, 220)), sample_walkers([FIRST_HELD_OUT_ID + index], rng)
    footage = render_footage(
        walker, rng, seconds=WINDOW_FRAMES / FPS, heading=HEADINGS[index], size=(3 * height // 2, height)
    )
    frames = []
    for image, joints in footage:
        box = boxes.create_box((joints.min(axis=0) + joints.max(axis=0)) / 2, height * np.array([0.27, 0.6]))
        (body,) = blazepose.estimate_bodies([(image, box)])
        if body.mask is None or body.keypoints is None:
            continue
        (silhouette, estimated), (_, exact) = (
            _align_body(body.mask.to_array(), body.mask.box, keypoints)
            for keypoints in (body.keypoints, np.column_stack([joints, np.ones(JOINT_COUNT)]))
        )
        frames.append((silhouette, estimated, exact))
    return tuple(map(np.stack, zip(*frames, strict=True)))


def load_walks(cache_path: Path) -> list[tuple[Walk, np.ndarray]]:
    """Return each walk with its exact joints [frames, 17, 2], in the pixels of a network's input."""
    if not cache_path.exists():
        blazepose = resolve_network("pose", "blazepose").load("cpu")
        arrays = [array for index in range(WALK_COUNT) for array in estimate_poses(index, blazepose)]
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with cache_path.open("wb") as file:
            np.savez(file, *arrays)
    return [
        (Walk(silhouettes, keypoints), exact[..., :2] - (CROP_MARGIN, 0))
        for silhouettes, keypoints, exact in batched(np.load(cache_path).values(), 3, strict=True)
    ]


@torch.no_grad()
def refine_joints(network: GaitRef, walk: Walk) -> np.ndarray:
    """Return the joints [frames, 17, 2] of `walk` after the correction network."""
    silhouettes, keypoints = map(torch.from_numpy, crop_walk(walk))
    return network.refine_keypoints(silhouettes / 255, keypoints, [len(walk)]).numpy()


def summarize_errors(estimated: list[np.ndarray], exact: list[np.ndarray]) -> list[str]:
    """Format the mean joint error of each entry of `JOINT_GROUPS` and `VIEW_GROUPS`."""
    errors = np.array([np.linalg.norm(a - b, axis=2).mean(0) for a, b in zip(estimated, exact, strict=True)])
    groups = [errors[:, joints] for joints in JOINT_GROUPS.values()]
    groups += [errors[walks] for walks in VIEW_GROUPS.values()]
    return [f"{group.mean():.2f}" for group in groups]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("models", nargs="*", default=["gaitref"])
    parser.add_argument("--cache", type=Path, default=Path("runs/rendered-poses.npz"), help="the pose cache")
    args = parser.parse_args()
    walks, exact = map(list, zip(*load_walks(args.cache), strict=True))
    rows = [["BlazePose", *summarize_errors([crop_walk(walk)[1][..., :2] for walk in walks], exact)]]
    for name in args.models:
        network = modelfile.load_network(modelfile.locate_model(name))
        if not isinstance(network, GaitRef):
            parser.error(f"{name} is not a GaitRef model")
        rows.append([name, *summarize_errors([refine_joints(network, walk) for walk in walks], exact)])
    console.print_table(["joints from", *JOINT_GROUPS, *VIEW_GROUPS], rows)


if __name__ == "__main__":
    main()
