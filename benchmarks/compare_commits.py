#!/usr/bin/env python3
"""Time `gait identify --no-cache` in this checkout and in another commit, with alternating runs.

Each input is a video or a directory of videos, and --people adds a composed 1080p video, which needs ffmpeg.
The other commit's dependencies must be installed too.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from common import ProcessResult, add_gallery_options, create_parser, prepare_versions, time_python
from scenes import add_scene_options, compose_scene

from gaitcli.cli import console

RESULT_KEY = '"tracks"'  # A video without a usable walk has a non-zero exit status, but was processed.
OUTCOMES = ("match", "unknown", "unusable")


def create_scene_video(directory: Path, args: argparse.Namespace) -> Path:
    """Return a video of `args.seconds` in `directory`, in which `args.people` pass repeatedly."""
    period, video = directory / "period.mp4", directory / f"{args.people}-at-1080p.mp4"
    compose_scene(period, args.people, args)
    loop = ["ffmpeg", "-v", "error", "-stream_loop", "-1", "-i", period, "-t", str(args.seconds)]
    subprocess.run([*loop, "-c", "copy", video], check=True)
    return video


def count_outcomes(result: ProcessResult) -> list[int]:
    """Return the number of tracks with each of `OUTCOMES` in the output of `gait identify --json`."""
    records = (json.loads(line) for line in result.output.splitlines() if line.startswith("{"))
    counts = Counter(track["outcome"] for record in records for track in record["tracks"])
    return [counts[outcome] for outcome in OUTCOMES]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("commit")
    parser.add_argument("inputs", type=Path, nargs="*")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument("--options", default="", help="for this checkout only, such as --options='--jobs 2'")
    parser.add_argument("--people", type=int, help="in view of the composed video")
    parser.add_argument("--seconds", type=float, default=24, help="of the composed video")
    add_scene_options(parser)
    add_gallery_options(parser)
    args, rows = parser.parse_args(), []
    if not args.inputs and not args.people:
        parser.error("provide an input or --people")
    with tempfile.TemporaryDirectory() as name:
        versions = prepare_versions(Path(name), args.commit, args.enroll, args.detector)
        for path in args.inputs + ([create_scene_video(Path(name), args)] if args.people else []):
            command = ["-m", "gaitcli", "identify", path.resolve(), "--no-cache", "--json"]
            results = {version: [] for version in versions}
            for version in versions * args.runs:
                options = shlex.split(args.options) if version is versions[-1] else []
                arguments = [version.checkout, version.home, *command, "--detector", args.detector, *options]
                results[version].append(time_python(*arguments, success_text=RESULT_KEY))
            medians = [np.median([result[:3] for result in runs], axis=0) for runs in results.values()]
            for version, (seconds, cpu_seconds, peak_mb) in zip(versions, medians, strict=True):
                speedups = medians[0][:2] / (seconds, cpu_seconds)
                figures = [f"{value:.2f}" for value in (seconds, cpu_seconds, *speedups)]
                outcomes = "/".join(map(str, count_outcomes(results[version][0])))
                rows.append([path.name, version.label, *figures, round(peak_mb), outcomes])
    headings = ["input", "version", "s", "CPU s", "speedup", "CPU speedup", "MB", "/".join(OUTCOMES)]
    console.print_table(headings, rows)


if __name__ == "__main__":
    main()
