"""Measure what gait answers for faulty footage, and how many clean walks its quality checks refuse.

The first table has the outcome of each fault in `footage_faults.toml` for each of --people, who are enrolled
from two clean clips. With --baseline, the second compares the walks of every KTH clip, and of a sample of
each mask data set with and without added damage, between that checkout and this one.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from common import REPOSITORY, create_parser
from rough_masks import damage_masks

from gaitcli import Gait, Identification
from gaitcli.datasets.restricted_unpickler import read_pickled_array
from gaitcli.files import get_models_directory
from gaitcli.perception.silhouettes.masks import clean_mask

FAULTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
DEFAULT_ENCODER = "-c:v libx264 -crf 18 -pix_fmt yuv420p"
MIN_SEQUENCE_FRAMES = 40


def create_home(directory: Path) -> Path:
    """Create a `GAIT_HOME` at `directory` that shares the downloaded networks, and return it."""
    if not directory.exists():
        directory.mkdir(parents=True)
        (directory / "models").symlink_to(get_models_directory().resolve(), target_is_directory=True)
    return directory


def add_fault(clip: Path, name: str, directory: Path) -> Path:
    """Return a copy of `clip` in `directory` with the fault `name`."""
    fault = FAULTS[name]
    output = directory / f"{name}-{clip.parent.name}{fault.get('suffix', '.mp4')}"
    if not output.exists():
        options = ["-vf", fault["filter"], *fault.get("encoder", DEFAULT_ENCODER).split()]
        subprocess.run(["ffmpeg", "-v", "error", "-i", clip, *options, output], check=True)
    return output


def classify_outcome(result: Identification, person: str, cause: str | None) -> str:
    """Return "named", "refused" or "noted" if `result` has `person` or matches `cause`, else the failure."""
    if result.names:
        return "named" if result.names == [person] else "WRONG NAME"
    if cause and result.error and any(re.search(cause, track.reason or "") for track in result.tracks):
        return "refused"
    if cause and any(re.search(cause, note) for note in result.notes):
        return "noted"
    return "OTHER CAUSE" if result.error else "UNKNOWN"


def print_fault_table(kth: Path, people: list[str], names: list[str], directory: Path) -> None:
    """Print the outcome of the faults `names` for each of `people`, writing the clips to `directory`."""
    os.environ["GAIT_HOME"] = str(create_home(directory / "current"))
    gait = Gait(directory / f"gallery-{'-'.join(people)}.sqlite", device="cpu")
    for person in people:
        gait.enroll([kth / f"person{person}" / f"d1-{number}.mp4" for number in (1, 2)], person)
    print(f"| Fault | {' | '.join(people)} |\n|{' --- |' * (len(people) + 1)}")
    for name in names:
        outcomes = []
        for person in people:
            clip = kth / f"person{person}" / ("d1-3.mp4" if int(person) % 2 else "d1-4.mp4")
            result = gait.identify(add_fault(clip, name, directory))
            outcomes.append(classify_outcome(result, person, FAULTS[name].get("cause")))
        print(f"| {name} | {' | '.join(outcomes)} |", flush=True)


def write_mask_sample(root: Path, sample_size: int, is_damaged: bool, output: Path) -> Path:
    """Write `sample_size` random sequences of the OpenGait data set at `root` to `output`, and return it."""
    if not output.exists():
        paths, rng, sequences = sorted(root.glob("*/*/*/*.pkl")), np.random.default_rng(1), []
        random.Random(1).shuffle(paths)
        while paths and len(sequences) < sample_size:
            if len(masks := read_pickled_array(paths.pop())) >= MIN_SEQUENCE_FRAMES:
                masks = np.pad(masks, [(0, 0), (0, 0), ((64 - masks.shape[2]) // 2,) * 2])
                sequences.append(list(map(clean_mask, damage_masks(masks, rng))) if is_damaged else masks)
        np.savez_compressed(output, *sequences)
    return output


def list_walks(checkout: Path, home: Path, inputs: list[Path]) -> list[list[int]]:
    """Return the checksums of the walks that `checkout` finds in each recording of `inputs`."""
    environment = os.environ | {"GAIT_HOME": str(create_home(home)), "PYTHONPATH": str(checkout)}
    command = [sys.executable, "-B", Path(__file__).with_name("count_walks.py"), *inputs]
    return list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))


def print_refusal_table(input_sets: dict[str, list[Path]], baseline: Path, directory: Path) -> None:
    """Compare this checkout with `baseline` on each of `input_sets`, with their caches in `directory`."""
    print("| Set | Recordings | Refused by the baseline | Refused | Newly refused | With other frames |")
    print(f"|{' --- |' * 6}")
    for name, inputs in input_sets.items():
        old = list_walks(baseline, directory / "baseline", inputs)
        new = list_walks(REPOSITORY, directory / "current", inputs)
        pairs = list(zip(old, new, strict=True))
        counts = [
            len(pairs),
            old.count([]),
            new.count([]),
            sum(bool(before) and not after for before, after in pairs),
            sum(bool(before and after) and before != after for before, after in pairs),
        ]
        print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("kth", type=Path, help="KTH, as personNN/d1-1.mp4 and so on")
    parser.add_argument("--people", nargs="*", default=["01", "02", "03", "04"], metavar="NN")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="NAME")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another version of gait")
    parser.add_argument(
        "--masks", type=Path, nargs="+", default=[], metavar="ROOT", help="OpenGait data sets"
    )
    parser.add_argument(
        "--damaged", type=Path, nargs="+", default=[], metavar="ROOT", help="the same, to damage"
    )
    parser.add_argument("--sample", type=int, default=300, metavar="N", help="sequences from each data set")
    parser.add_argument(
        "--work", type=Path, metavar="DIRECTORY", help="keeps the clips and caches for a rerun"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.work or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.people:
            print_fault_table(arguments.kth, arguments.people, arguments.faults, directory)
        if arguments.baseline:
            input_sets = {"kth": sorted(arguments.kth.glob("person*/*.mp4"))}
            for roots, suffix in (arguments.masks, ""), (arguments.damaged, "-damaged"):
                for root in roots:
                    output = directory / f"{root.name}{suffix}-{arguments.sample}.npz"
                    input_sets[root.name + suffix] = [
                        write_mask_sample(root, arguments.sample, bool(suffix), output)
                    ]
            print_refusal_table(input_sets, arguments.baseline, directory)


if __name__ == "__main__":
    main()
