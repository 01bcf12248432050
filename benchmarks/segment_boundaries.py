"""Measures how well the image test tells a true segment boundary from a gap or from another clip.

    python benchmarks/segment_boundaries.py ../shared/data/kth

No network runs. A boundary counts only where something moves, because joining an empty scene has no effect.
"""

from collections import Counter
from itertools import pairwise, permutations
from pathlib import Path

from common import create_parser

from gaitcli.video.inputs import list_videos
from gaitcli.video.segment_names import SegmentName
from gaitcli.video.segments import BOUNDARY_FRAME_COUNT, SegmentFile, is_continuous, measure_motion

NAMES = {"time": SegmentName(series="", start_time=1.0), "counter": SegmentName(series="", counter="0")}
WALKING_MOTION = 0.005  # the fraction of pixels that changes while a whole person walks


def main() -> None:
    """Print the number of joined boundaries of each type, for both types of segment name."""
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="a directory tree of clips with one walker each")
    totals, joined, size = Counter[str](), Counter[tuple[str, str]](), BOUNDARY_FRAME_COUNT

    def count_boundary(label: str, before: list, after: list, requires_motion: bool = True) -> None:
        if not requires_motion or min(measure_motion(before), measure_motion(after)) >= WALKING_MOTION:
            totals[label] += 1
            for name_type, name in NAMES.items():
                joined[label, name_type] += is_continuous(name, before, after)

    edges, middles = [], []
    for path in list_videos(parser.parse_args().directory, recursive=True):
        frames = list(SegmentFile(path))
        for cut in range(size, len(frames) - size, 5):
            for label, gap in ("true boundary", 0), ("gap of 0.5 s", 12), ("gap of 1 s", 25):
                if len(after := frames[cut + gap :][:size]) == size:
                    count_boundary(label, frames[cut - size : cut], after)
        middle = len(frames) // 2
        edges.append((frames[-size:], frames[:size]))
        middles.append((frames[middle - size : middle], frames[middle : middle + size]))
    for (before, _), (_, after) in pairwise(edges):
        count_boundary("whole clip, then the next clip", before, after, requires_motion=False)
    for (before, _), (_, after) in permutations(middles, 2):
        count_boundary("half a clip, then half of another", before, after)
    for label, total in totals.items():
        counts = ", ".join(f"{joined[label, name_type]} by {name_type}" for name_type in NAMES)
        print(f"{label}: of {total}, joined {counts}")


if __name__ == "__main__":
    main()
