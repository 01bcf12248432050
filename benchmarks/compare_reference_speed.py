#!/usr/bin/env python3
"""Time `gait prepare`, `train` and `bench` on CASIA-B beside OpenGait's scripts, on a CPU, with GaitBase.

CHECKOUT is your own clone of github.com/ShiqiYu/OpenGait, which needs einops, imageio, kornia, scikit-learn
and tqdm. Its `main.py` runs through `reference_code.py`, because it requires a GPU as written. PICKLES is
CASIA-B in OpenGait's layout. Each time is that of a whole process and its workers.

  prepare  converts 320x240 PNG masks, which are made by enlarging the silhouettes of the first people.
  train    runs OpenGait's recipe with a smaller batch. An epoch has about 90 steps of its 8x16 walks.
  bench    embeds and ranks the first test people's walks from two views, with the same random weights.
"""

import ctypes
import json
import os
import pickle
import resource
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
import yaml
from common import REPOSITORY, create_parser, time_python
from PIL import Image
from reference_code import build_model, import_model_module

from gaitcli.cli import console
from gaitcli.cores import count_usable_cores
from gaitcli.exchange.opengait import import_checkpoint

PR_SET_CHILD_SUBREAPER = 36  # as in Linux's prctl.h
CONFIG_PATH = "configs/gaitbase/gaitbase_da_casiab.yaml"
BENCH_WALKS = ("nm-01/072", "nm-01/090", "nm-05/072", "nm-05/090")
Commands = tuple[list, list]  # the arguments of Python for OpenGait and for gait


class Workloads:
    """Writes each workload's inputs to `directory`, and returns its `Commands`."""

    def __init__(self, checkout: Path, pickles: Path, directory: Path) -> None:
        self.checkout, self.pickles, self.directory = checkout, pickles, directory
        (directory / "configs").symlink_to(checkout / "configs")
        self.config = yaml.safe_load((checkout / CONFIG_PATH).read_bytes())

    def create_prepare_commands(self, person_count: int) -> Commands:
        masks = self.directory / "masks"
        for person in range(1, person_count + 1):
            for path in self.pickles.glob(f"{person:03}/*/*/*.pkl"):
                (sequence := masks / path.parent.relative_to(self.pickles)).mkdir(parents=True)
                for index, silhouette in enumerate(pickle.loads(path.read_bytes())):
                    body = cv2.resize(silhouette, None, fx=2.25, fy=2.25) > 127
                    mask, left = np.zeros((240, 320), np.uint8), index % 170
                    mask[50 : 50 + body.shape[0], left : left + body.shape[1]] = 255 * body
                    Image.fromarray(mask).save(sequence / f"{index:03}.png")
        script = self.checkout / "datasets/pretreatment.py"
        return (
            [script, "-i", masks, "-o", "pretreated", "--n_workers", count_usable_cores()],
            ["-m", "gaitcli", "prepare", "--dataset", "casia-b", "--root", masks, "--store", "prepared"],
        )

    def create_train_commands(self, step_count: int, people: int, walks: int) -> Commands:
        trainer = self.config["trainer_cfg"]
        trainer |= {"total_iter": step_count, "save_iter": step_count, "sync_BN": False}
        trainer["sampler"]["batch_size"] = [people, walks]
        main, gait = self._create_commands("train", [f"{person:03}/nm-0*/090" for person in range(1, 75)])
        options = ["--model", "gaitbase", "--steps", step_count, "--batch", f"{people}x{walks}"]
        return [*main, "--phase", "train"], ["-m", "gaitcli", "train", *gait, *options]

    def create_bench_commands(self, person_count: int) -> Commands:
        checkpoint, model = self.directory / "gaitbase.pt", self.directory / "gaitbase.safetensors"
        network = build_model(import_model_module(self.checkout, "baseline").Baseline, self.config)
        torch.save({"model": network.state_dict()}, checkpoint)
        import_checkpoint(checkpoint, model)
        self.config["evaluator_cfg"]["restore_hint"] = str(checkpoint)
        self.config["evaluator_cfg"]["sampler"]["batch_size"] = 1  # it must equal the process count
        patterns = [f"{75 + index:03}/{walk}" for index in range(person_count) for walk in BENCH_WALKS]
        main, gait = self._create_commands("bench", patterns)
        return [*main, "--phase", "test"], ["-m", "gaitcli", "bench", *gait, "--model", model]

    def _create_commands(self, name: str, patterns: list[str]) -> Commands:
        """Copy the sequences that match `patterns`, prepare them for both sides, and return the options."""
        root, store = self.directory / name, self.directory / f"{name}-store"
        for path in (path for pattern in patterns for path in self.pickles.glob(f"{pattern}/*.pkl")):
            (target := root / path.relative_to(self.pickles)).parent.mkdir(parents=True)
            silhouettes = pickle.loads(path.read_bytes())
            margin = (64 - silhouettes.shape[2]) // 2
            target.write_bytes(pickle.dumps(np.pad(silhouettes, ((0, 0), (0, 0), (margin, margin)))))
        dataset = ["--dataset", "casia-b", "--device", "cpu"]
        self.measure_command(["-m", "gaitcli", "prepare", *dataset, "--root", root, "--store", store])
        partition = self.checkout / "datasets/CASIA-B/CASIA-B.json"
        self.config["data_cfg"] |= {"dataset_root": str(root), "dataset_partition": str(partition)}
        (config_path := self.directory / f"{name}.yaml").write_text(json.dumps(self.config))
        launcher = REPOSITORY / "benchmarks/reference_code.py"
        return [launcher, self.checkout, "--cfgs", config_path], [*dataset, "--root", store]

    def measure_command(self, arguments: list) -> tuple[float, float]:
        """Run Python with `arguments`, and return its wall-clock and CPU seconds."""
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # a fork server outlives its parent
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        result = time_python(self.directory, self.directory / "home", *arguments)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        print(result.output[-1000:], file=sys.stderr)
        return result.seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("pickles", type=Path)
    parser.add_argument("workload", choices=["prepare", "train", "bench"])
    parser.add_argument("--people", type=int, default=4, help="people to prepare, to test, or in a batch")
    parser.add_argument("--walks", type=int, default=2, help="walks per person in a batch")
    parser.add_argument("--steps", type=int, default=3, help="training steps")
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        workloads = Workloads(args.checkout.resolve(), args.pickles.resolve(), Path(directory))
        if args.workload == "prepare":
            commands = workloads.create_prepare_commands(args.people)
        elif args.workload == "train":
            commands = workloads.create_train_commands(args.steps, args.people, args.walks)
        else:
            commands = workloads.create_bench_commands(args.people)
        times = zip(("wall-clock", "CPU"), *map(workloads.measure_command, commands), strict=True)
    rows = [[clock, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}"] for clock, theirs, ours in times]
    console.print_table([f"{args.workload}, seconds", "OpenGait", "gait", "speedup"], rows)


if __name__ == "__main__":
    main()
