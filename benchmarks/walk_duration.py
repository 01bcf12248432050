#!/usr/bin/env python3
"""Measure how much of a long walk identification needs.

The people of a prepared store are enrolled from the sequences that match --enrol. Every other sequence of at
least three gait cycles is then searched whole, and with only some of its cycles. An impostor search is the
same search without the person's own entry.
"""

from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from common import create_parser

from gaitcli.cli import console
from gaitcli.datasets.store import Store
from gaitcli.recognition.decision import EnrolledPerson, Hit, Ranking, decide_matches
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.recognition.windows import WINDOW_FRAMES
from gaitcli.walk import USER_MASK_TYPE

FIRST, SECOND = slice(WINDOW_FRAMES), slice(WINDOW_FRAMES, 2 * WINDOW_FRAMES)
LAST = slice(-WINDOW_FRAMES, None)
SELECTIONS = {
    "all": [slice(None)],
    "first": [FIRST],
    "first two": [FIRST, SECOND],
    "first and last": [FIRST, LAST],
    "first two and last": [FIRST, SECOND, LAST],
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--enrol", nargs="+", required=True, help="patterns of conditions; one gallery each")
    args = parser.parse_args()
    store, model = Store(args.store), GaitModel()
    segmenter_type = store.segmenter or USER_MASK_TYPE
    calibration, cache = model.get_calibration(segmenter_type), WindowCache(model.embed_walks)
    results = defaultdict(list)
    for pattern in args.enrol:
        enrolled, probes = defaultdict(list), []
        for index, sequence in enumerate(store.sequences):
            if fnmatch(sequence.condition, pattern):
                enrolled[sequence.person].append(store.load_walk(index))
            elif sequence.length >= 3 * WINDOW_FRAMES:
                probes.append((sequence.person, store.load_walk(index)))
        people = [
            EnrolledPerson(
                name=name,
                embeddings=cache.embed_walks(walks),
                seconds=np.array([walk.seconds for walk in walks]),
                segmenter_types=frozenset([segmenter_type]),
            )
            for name, walks in enrolled.items()
        ]
        for name, walk in probes:
            for label, selection in SELECTIONS.items():
                walks = [walk.select_frames(frames) for frames in selection]
                probe = Probe.from_walks(walks, cache.embed_walks(walks), segmenter_type, None)
                hits = [Hit.from_probe(probe, person, calibration) for person in people]
                galleries = hits, [hit for hit in hits if hit.name != name]
                rankings = [Ranking.from_hits(probe, gallery) for gallery in galleries]
                genuine, impostor = decide_matches(rankings, model.get_calibration, 0.01)
                score = max(hit.score for hit in hits if hit.name == name)
                outcome = genuine.candidate == name, genuine.name == name, bool(impostor.name), score
                results[pattern, label].append(outcome)
    rows = [
        [*key, len(outcomes), *np.sum(outcomes, axis=0)[:3].astype(int), f"{np.mean(outcomes, 0)[3]:.3f}"]
        for key, outcomes in results.items()
    ]
    headings = ["enrolled", "cycles", "walks", "rank-1", "identified", "impostors named", "mean score"]
    console.print_table(headings, rows)


if __name__ == "__main__":
    main()
