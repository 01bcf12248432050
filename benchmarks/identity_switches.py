#!/usr/bin/env python3
"""Measure the check that splits a track when its walker changes.

swaps: TOOL FIRST SECOND OUTPUT composes a clip in which one KTH walker replaces another behind a post, and
prints the time of the swap. Every ordered pair of people is read as a file, and by a stream in whose gallery
the first walker is enrolled. A pair is contaminated if one track retains walking of both people.

clean: counts the sequences of prepared stores that are split. `gait enroll` would refuse each of them.

Tracks and embeddings stay in the cache of GAIT_HOME, so a second run is quick.
"""

import argparse
import io
import runpy
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from itertools import permutations
from pathlib import Path
from random import Random
from unittest.mock import patch

from common import create_parser

from gaitcli import Gait
from gaitcli.bench.replay import RecordedClip, ReplayContext
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cache import Cache
from gaitcli.cli import console
from gaitcli.datasets.store import Store
from gaitcli.files import get_cache_directory
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.results import Track
from gaitcli.recognition.identity_switch import SwitchDetector, split_track
from gaitcli.walk import USER_MASK_TYPE

TOLERANCE_SECONDS = 0.1  # Near the swap, a frame shows half of each body.


def compose_swap(tool: Path, first: Path, second: Path, directory: Path) -> tuple[Path, float]:
    """Return the clip in which `second` replaces `first`, composed if necessary, and the swap time."""
    video = directory / f"{first.parent.name}-{second.parent.name}-{first.stem}.mp4"
    if not (time_path := video.with_suffix(".txt")).exists():
        with (
            patch("sys.argv", list(map(str, [tool, first, second, video]))),
            redirect_stdout(io.StringIO()) as output,
        ):
            runpy.run_path(str(tool))
        time_path.write_text(output.getvalue())
    return video, float(time_path.read_text())


def classify_tracks(tracks: list[Track], swap_time: float) -> str:
    """Return which of the two walkers `tracks` retain, or "contaminated" if one of them retains both."""
    spans = [
        (track.walk_starts[0], track.walk_starts[-1] + track.walks[-1].seconds)
        for track in tracks
        if track.walks
    ]
    walkers = {
        (start < swap_time - TOLERANCE_SECONDS, end > swap_time + TOLERANCE_SECONDS) for start, end in spans
    }
    if (True, True) in walkers:
        return "contaminated"
    return {0: "neither", 2: "both"}.get(
        len(walkers), "first only" if (True, False) in walkers else "second only"
    )


def create_detector(context: ReplayContext, segmenter_type: str) -> SwitchDetector:
    model = context.model
    return SwitchDetector(
        lambda windows: model.embed_walks(list(windows)),
        model.get_calibration(segmenter_type),
        segmenter_type == USER_MASK_TYPE,
    )


def measure_swaps(args: argparse.Namespace, context: ReplayContext) -> None:
    args.clips.mkdir(parents=True, exist_ok=True)
    detector = create_detector(context, context.walk_extractor.segmenter_type)
    counts = {mode: Counter() for mode in ("tracker alone", "file", "stream")}
    pairs = list(permutations(sorted(args.kth.glob(f"*/{args.name}.mp4")), 2))
    Random(0).shuffle(pairs)
    for first, second in pairs[: args.pairs]:
        video, swap_time = compose_swap(args.tool, first, second, args.clips)
        clip = RecordedClip.from_video(video, context)
        tracks = {"tracker alone": clip.finished_tracks}
        tracks["file"] = [
            part
            for track in clip.finished_tracks
            for part in split_track(track, detector.find_switches(track))
        ]
        with use_temporary_home():
            gait = Gait()
            gait.context = context
            gait.enroll([first.with_stem(stem) for stem in ("d1-1", "d1-2")], "first", all_tracks=True)
            events = clip.replay(gait.stream(thumbnails=False), time.time())
            tracks["stream"] = [
                stored.track for event in events if (stored := gait.events.load_track(event.ref))
            ]
        outcomes = {mode: classify_tracks(tracks[mode], swap_time) for mode in counts}
        for mode, outcome in outcomes.items():
            counts[mode][outcome] += 1
        print(
            video.stem, outcomes, [event.id or event.event for event in events], file=sys.stderr, flush=True
        )
    columns = ["contaminated", "both", "first only", "second only", "neither"]
    rows = [[mode, *(counter[column] for column in columns)] for mode, counter in counts.items()]
    console.print_table(["pairs, by the walkers retained", *columns], rows)


def measure_clean_walks(args: argparse.Namespace, context: ReplayContext) -> None:
    rows = []
    for directory, _, first_person in (text.partition(":") for text in args.stores):
        store = Store(Path(directory))
        detector = create_detector(context, store.segmenter or USER_MASK_TYPE)
        indices = [index for index, sequence in enumerate(store.sequences) if sequence.person >= first_person]
        indices, split_count = Random(0).sample(indices, min(args.sample, len(indices))), 0
        for index in indices:
            walk = store.load_walk(index)
            if switches := detector.find_switches(
                Track(start=0, end=walk.seconds, walks=[walk], walk_starts=[0])
            ):
                split_count += 1
                print(*store.sequences[index][:3], switches, file=sys.stderr, flush=True)
        rows.append([store.dataset, len(indices), split_count, f"{100 * split_count / len(indices):.1f}"])
    console.print_table(["data set", "sequences", "split", "%"], rows)


def main() -> None:
    parser = create_parser(__doc__)
    commands = parser.add_subparsers(required=True)
    swaps = commands.add_parser("swaps")
    swaps.add_argument("kth", type=Path)
    swaps.add_argument("tool", type=Path)
    swaps.add_argument("--name", default="d1-3", help="the pass to compose")
    swaps.add_argument("--pairs", type=int, help="measure only this many random pairs")
    swaps.add_argument("--clips", type=Path, default=Path("runs/swaps"), help="keeps the composed clips")
    swaps.set_defaults(measure=measure_swaps)
    clean = commands.add_parser("clean")
    clean.add_argument("stores", nargs="+", metavar="STORE[:FIRST_PERSON]")
    clean.add_argument("--sample", type=int, default=200, help="the most sequences from each store")
    clean.set_defaults(measure=measure_clean_walks)
    args = parser.parse_args()
    context = ReplayContext(None, PerceptionSettings(), Cache(get_cache_directory()))
    try:
        args.measure(args, context)
    finally:
        context.model.save_embeddings()


if __name__ == "__main__":
    main()
