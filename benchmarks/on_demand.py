#!/usr/bin/env python3
"""Compare identification with segmentation on demand and with every frame segmented, on KTH.

The first eight people are enrolled from pass 1 of every scene. Everybody's other passes are then searched.
"""

from collections import Counter
from pathlib import Path

from common import create_parser

from gaitcli import Gait, Identification
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console

ENROLLED_COUNT = 8


def count_outcomes(result: Identification, name: str, is_enrolled: bool) -> dict[str, int]:
    """Return the contribution of `result`, for a clip of the person `name`, to each row of the table."""
    usable = [answer for answer in result.tracks if answer.candidates]
    longest = max(usable, key=lambda answer: answer.seconds, default=None)
    return {
        "clips of enrolled people": is_enrolled,
        "rank-1": bool(longest and longest.candidates[0].id == name),
        "identified": name in result.names,
        "clips of impostors": not is_enrolled,
        "clips with a wrong name": bool(set(result.names) - {name}),
        "clips without a walk": not usable,
        "clips with several usable tracks": len(usable) > 1,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("kth", type=Path)
    parser.add_argument("--probes", default="d?-3", help="the passes to search")
    parser.add_argument("--detector")
    args = parser.parse_args()
    people, columns = sorted(args.kth.glob("person*")), {"every frame": Counter(), "on demand": Counter()}
    with use_temporary_home():
        gait = Gait(detector=args.detector, cache=False)
        for person in people[:ENROLLED_COUNT]:
            gait.enroll(sorted(person.glob("d?-1.mp4")), person.name, all_tracks=True, force=True)
        stage_counts = gait.context.walk_extractor.networks.profiler.frame_counts
        for label, counts in columns.items():
            gait.all_frames, initial_count = label == "every frame", stage_counts["segment"]
            for clip in sorted(args.kth.glob(f"person*/{args.probes}.mp4")):
                is_enrolled = clip.parent in people[:ENROLLED_COUNT]
                counts.update(count_outcomes(gait.identify(clip), clip.parent.name, is_enrolled))
            counts["segmentations"] = stage_counts["segment"] - initial_count
    rows = [[key, *(int(counts[key]) for counts in columns.values())] for key in columns["on demand"]]
    console.print_table(["", *columns], rows)


if __name__ == "__main__":
    main()
