#!/usr/bin/env python3
"""Measure the frame rate from video to walks, after the networks are loaded and warmed up.

A GPU takes many seconds to initialize and to select its kernels. `gait bench` includes that time, and this
script does not.
"""

import json
import statistics
import time
from pathlib import Path

from common import create_parser

from gaitcli.cli import console
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.video_processor import process_recording
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.perception.zones import Zones
from gaitcli.video.loader import open_recording


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--runs", type=int, default=5, help="the median is reported")
    parser.add_argument("--zone", type=json.loads, metavar="POLYGON", help="[[x, y], ...], from 0 to 1")
    for option in ("profile", "detector", "segmenter", "pose", "device"):
        parser.add_argument(f"--{option}")
    settings = vars(parser.parse_args())
    video, run_count = settings.pop("video"), settings.pop("runs")
    zones = Zones({"zone": polygon} if (polygon := settings.pop("zone")) else None)

    extractor = WalkExtractor(PerceptionSettings(**settings), cache=None)

    def count_walks() -> int:
        pipeline = extractor.stages.create_pipeline(zones=zones)
        processed = process_recording(
            open_recording(video, None), pipeline, extractor.networks.profiler, None
        )
        return sum(len(track.walks) for track in processed.tracks)

    walk_count = count_walks()
    extractor.networks.profiler = profiler = StageProfiler()
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        count_walks()
        durations.append(time.perf_counter() - start_time)

    frame_count = profiler.frame_counts["decode"]
    fps = frame_count / run_count / statistics.median(durations)
    rows = [[stage, f"{1000 * seconds / frame_count:.2f}"] for stage, seconds in profiler.seconds.items()]
    console.print_table(["stage", "ms per frame"], rows)
    console.print_result(
        f"{fps:.0f} frames/s on {extractor.networks.device}, "
        f"with {profiler.frame_counts['segment'] / frame_count:.2f} people per frame, "
        f"{profiler.frame_counts['detect'] // run_count} detector calls and {walk_count} walks"
    )


if __name__ == "__main__":
    main()
