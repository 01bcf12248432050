#!/usr/bin/env python3
"""Compare the CPU time and the recall of BlazePose and DETR, as published and as optimized.

VIDEO needs MOTChallenge labels beside it, as NAME.gt.txt. BlazePose is given the labelled boxes. Run this
with `taskset -c 0`, because idle inference threads busy-wait.
"""

import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
from common import create_parser

from gaitcli.cli import console
from gaitcli.perception import boxes
from gaitcli.perception.backends import blazepose, detr
from gaitcli.perception.backends.base import BodyEstimator, Detector
from gaitcli.perception.backends.registry import resolve_network

MIN_IOU = 0.5


def read_labelled_frames(path: Path, step: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return every `step`-th image of the video at `path`, with its labelled boxes [people, 4]."""
    rows = np.loadtxt(path.with_suffix(".gt.txt"), delimiter=",", usecols=range(6))
    rows[:, 4:] += rows[:, 2:4]
    with av.open(path) as container:
        frames = islice(enumerate(container.decode(video=0), 1), 0, None, step)
        return [(frame.to_ndarray(format="rgb24"), rows[rows[:, 0] == index, 2:]) for index, frame in frames]


def find_boxes(network: Detector | BodyEstimator, image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the boxes [people, 4] of the detections or of the masks."""
    if isinstance(network, detr.Detr):
        return network.detect_people([image])[0][:, :4]
    bodies = network.estimate_bodies([(image, box) for box in labels])
    return np.reshape([body.mask.box for body in bodies if body.mask], (-1, 4))


def measure_network(stage: str, name: str, frames: list[tuple[np.ndarray, np.ndarray]]) -> list[object]:
    """Return the CPU milliseconds per frame, the labelled people found, and the number of boxes."""
    network = resolve_network(stage, name).load("cpu")
    find_boxes(network, *frames[0])  # warm-up
    start_time = time.process_time()
    results = [find_boxes(network, *frame) for frame in frames]
    milliseconds = 1000 * (time.process_time() - start_time) / len(frames)
    is_found = [
        (boxes.compute_iou(result, box) > MIN_IOU).any()
        for result, (_, labels) in zip(results, frames, strict=True)
        for box in labels
    ]
    return [round(milliseconds), f"{sum(is_found)} of {len(is_found)}", sum(map(len, results))]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--step", type=int, default=20, help="the interval between frames")
    args = parser.parse_args()
    frames, rows = read_labelled_frames(args.video, args.step), []
    for stage, name, disable_optimizations in (
        ("segmenter", "blazepose", patch.object(blazepose, "OPTIMIZE_PUBLISHED_WEIGHTS", False)),
        ("detector", "detr", patch.object(detr, "QUANTIZATION", None)),
    ):
        with disable_optimizations:
            rows.append([f"{name}, published", *measure_network(stage, name, frames)])
        rows.append([f"{name}, optimized", *measure_network(stage, name, frames)])
    console.print_table(["network", "CPU ms per frame", "people found", "boxes"], rows)


if __name__ == "__main__":
    main()
