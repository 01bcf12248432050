#!/usr/bin/env python3
"""Measure BlazePose's keypoint errors on rendered walkers, and write gaitcli/training/pose_errors.json.

Errors are in pixels of a body that is 64 pixels tall and faces right, so its left limbs are the far ones.
"""

import json
from pathlib import Path

import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.backends.registry import resolve_network
from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.population import sample_walkers
from gaitcli.walk import SILHOUETTE_SIZE

WALK_COUNT, WALK_SECONDS, MIN_FRAMES = 48, 1.2, 21
LEG_JOINTS, ARM_JOINTS = [11, 12, 13, 14, 15, 16], [5, 6, 7, 8, 9, 10]
OUTPUT_PATH = Path(__file__).parents[1] / "gaitcli" / "training" / "pose_errors.json"


def measure_errors(person: int, blazepose) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors [frames, 17, 2], and whether left and right were swapped [frames, (legs, arms)]."""
    rng = np.random.default_rng(person)
    image_height = int(rng.uniform(130, 220))
    size, heading = (3 * image_height // 2, image_height), rng.uniform(-1, 1)
    footage = render_footage(
        sample_walkers([person], rng), rng, seconds=WALK_SECONDS, heading=heading, size=size
    )
    body_height, errors, swaps = 0.6 * image_height, [], []
    for image, expected in footage:
        centre = (expected.min(axis=0) + expected.max(axis=0)) / 2
        box = boxes.create_box(centre, np.array([0.45 * body_height, body_height]))
        if (keypoints := blazepose.estimate_bodies([(image, box)])[0].keypoints) is None:
            continue
        predicted, is_swapped = keypoints[:, :2].copy(), []
        for joints in LEG_JOINTS, ARM_JOINTS:
            mirrored = np.reshape(joints, (-1, 2))[:, ::-1].ravel()
            mirrored_error = np.abs(predicted[mirrored] - expected[joints]).sum()
            is_swapped.append(mirrored_error < np.abs(predicted[joints] - expected[joints]).sum())
            predicted[joints] = predicted[mirrored if is_swapped[-1] else joints]
        errors.append((predicted - expected) * SILHOUETTE_SIZE / body_height)
        swaps.append(is_swapped)
    return np.array(errors), np.array(swaps)


def main() -> None:
    blazepose = resolve_network("pose", "blazepose").load("cpu")
    samples = (measure_errors(person, blazepose) for person in range(WALK_COUNT))
    walk_errors, swaps = zip(*(sample for sample in samples if len(sample[0]) >= MIN_FRAMES), strict=True)
    offsets = np.array([np.median(errors, axis=0) for errors in walk_errors])
    residuals = [(errors - offset).clip(-6, 6) for errors, offset in zip(walk_errors, offsets, strict=True)]
    autocorrelations = [(walk[1:] * walk[:-1]).sum() / np.square(walk).sum() for walk in residuals]
    parameters = {
        "bias": offsets.mean(axis=0),
        "habit": offsets.std(axis=0),
        "jitter": np.concatenate(residuals).std(axis=0),
        "persistence": np.mean(autocorrelations),
        "swapped": np.concatenate(swaps).mean(axis=0),
    }
    lines = ",\n".join(
        f'"{key}": {json.dumps(np.round(value, 2).tolist())}' for key, value in parameters.items()
    )
    OUTPUT_PATH.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
