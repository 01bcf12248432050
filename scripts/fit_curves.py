#!/usr/bin/env python3
"""Fit gaitcli/synthetic/curves.json to motion capture: `scripts/fit_curves.py DIRECTORY`.

DIRECTORY contains SUBJECT_TRIAL.npz walks from the CMU Graphics Lab database, each with `pos` [frames,
joints, 3] (Y up) and the joint `names`. The output has one Fourier series per subject and joint angle.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from gaitcli.synthetic.motion_capture import compute_joint_angles, extract_strides, fit_fourier_series


def load_strides(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """Yield the joint angles of each left and right stride in the trial at `path`."""
    trial = np.load(path)
    joints = dict(zip(trial["names"], trial["pos"].astype(float).transpose(1, 0, 2), strict=True))
    forward = gaussian_filter1d(np.gradient(joints["root"], axis=0), 20, axis=0)
    for side in "lr":
        yield from (stride for _, stride in extract_strides(compute_joint_angles(joints, side, forward)))


def main(directory: Path) -> None:
    by_subject: dict[str, list[dict[str, np.ndarray]]] = defaultdict(list)
    for path in sorted(directory.glob("*.npz")):
        by_subject[path.stem.split("_")[0]] += load_strides(path)
    curves = defaultdict(list)
    for subject_strides in filter(None, by_subject.values()):
        for name in subject_strides[0]:
            series = fit_fourier_series(subject_strides, name)
            curves[name].append(np.stack([series.real, series.imag], axis=1).round(3).tolist())
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(series)}" for name, series in curves.items())
    output_path = Path(__file__).parents[1] / "gaitcli" / "synthetic" / "curves.json"
    output_path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
