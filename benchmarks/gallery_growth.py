#!/usr/bin/env python3
"""Measure the false positive identification rate (FPIR) of a gallery before and after 500 confirmations.

CASIA-B people 105-124, on whom no shipped model trained, form four households of five. Each member enrols two
side-on walks, and then confirms 100 walks of random views and outfits. Their other eight walks are the mated
probes, and the other households are the impostors. Every walk is cut to two seconds.
Probes have no perturbed embeddings, which can only raise a threshold, so every rate is an upper bound.
"""

import random
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import REPOSITORY, create_parser

from gaitcli import Gait
from gaitcli.api.recognizer import Recognizer
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console
from gaitcli.cores import limit_blas_threads
from gaitcli.datasets.store import Store
from gaitcli.gallery import people, walks
from gaitcli.gallery.eviction import evict_redundant_walks
from gaitcli.recognition.decision import Hit, Ranking
from gaitcli.recognition.score import Probe
from gaitcli.walk import FPS, USER_MASK_TYPE, Walk

sys.path.append(str(REPOSITORY / "scripts"))
from calibration_sets import CachingGaitModel

PEOPLE = [str(number) for number in range(105, 125)]
HOUSEHOLD_SIZE, CONFIRMATIONS_PER_PERSON = 5, 100
ENROLLED_VIEW, ENROLLED_CONDITIONS = "090", ("nm-01", "nm-02")
IMPOSTOR_STEP = 7  # Every seventh impostor walk is a probe, to shorten the run.


class Sample(NamedTuple):
    """One sequence of the data set."""

    person: str
    condition: str
    view: str
    walk: Walk
    probe: Probe


def load_samples(store: Store, model: CachingGaitModel) -> list[Sample]:
    samples = []
    for index, sequence in enumerate(store.sequences):
        if sequence.person in PEOPLE and sequence.length >= FPS:
            start = max(sequence.length // 2 - FPS, 0)
            walk = Walk(store.load_walk(index).silhouettes[start : start + 2 * FPS])
            probe = Probe.from_walks([walk], model.embed_walks([walk]), USER_MASK_TYPE, None)
            samples.append(Sample(sequence.person, sequence.condition, sequence.view, walk, probe))
    return samples


def add_samples(recognizer: Recognizer, samples: list[Sample], is_confirmed: bool, evict: bool) -> None:
    model_hash = recognizer.context.model.hash
    with recognizer.gallery.write_transaction() as db:
        for sample in samples:
            person_id, ref = people.get_or_add_person(db, sample.person), "".join(sample[:3])
            sourced = walks.SourcedWalk(
                walk=sample.walk,
                family=USER_MASK_TYPE,
                source=f"event {ref} on {sample.view}" if is_confirmed else ref,
                content=people.EVENT_CONTENT_PREFIX + ref if is_confirmed else ref,
            )
            if walk_id := walks.add_walk(db, person_id, sourced):
                walks.add_embeddings(db, model_hash, {walk_id: sample.probe.embedding})
            if evict:
                evict_redundant_walks(db, person_id, model_hash)


def identify_samples(recognizer: Recognizer, samples: list[Sample]) -> list[str | None]:
    calibration = recognizer.context.model.get_calibration(USER_MASK_TYPE)
    with recognizer.gallery.read_transaction() as db:
        person_ids = [row[0] for row in db.execute("SELECT id FROM people")]
        members = [recognizer.searcher.load_enrolled_person(db, person_id) for person_id in person_ids]
    rankings = [
        Ranking.from_hits(
            sample.probe, [Hit.from_probe(sample.probe, member, calibration) for member in members]
        )
        for sample in samples
    ]
    return [decision.name for decision in recognizer.decide_matches(rankings)]


def measure_household(
    members: list[str], samples: list[Sample], arguments: Namespace, outcomes: dict[str, dict[str, list]]
) -> None:
    """Append the outcome of each probe to `outcomes`, by gallery state and probe set."""
    rng, enrolled, confirmed, mated = random.Random(0), [], [], []
    for member in members:
        own = [sample for sample in samples if sample.person == member]
        rng.shuffle(own)
        own.sort(
            key=lambda sample: sample.view != ENROLLED_VIEW or sample.condition not in ENROLLED_CONDITIONS
        )
        enrolled += own[:2]
        confirmed += own[2 : 2 + CONFIRMATIONS_PER_PERSON]
        mated += own[2 + CONFIRMATIONS_PER_PERSON :]
    rng.shuffle(confirmed)
    impostors = [sample for sample in samples if sample.person not in members]
    impostor_sets = {
        "side-on": [sample for sample in impostors if sample.view == ENROLLED_VIEW],
        "any view": impostors[::IMPOSTOR_STEP],
    }
    for label, count, evict in (
        ("0", 0, True),
        ("500", 500, True),
        ("500, without the limit", 500, False),
    ):
        with use_temporary_home():
            recognizer = Gait(model=arguments.model, device="cpu", false_name_rate=arguments.rate)._recognizer
            add_samples(recognizer, enrolled, is_confirmed=False, evict=False)
            add_samples(recognizer, confirmed[:count], is_confirmed=True, evict=evict)
            for name, probes in impostor_sets.items():
                outcomes[label][name] += map(bool, identify_samples(recognizer, probes))
            names = identify_samples(recognizer, mated)
            outcomes[label]["mated"] += [name == item.person for name, item in zip(names, mated, strict=True)]


@limit_blas_threads()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("store", type=Path, help="the directory that `gait prepare --dataset casia-b` wrote")
    parser.add_argument("--model", default="gaitref")
    parser.add_argument("--rate", type=float, default=0.01, help="the target FPIR")
    parser.add_argument("--vectors", type=Path, default=Path("runs/vectors"), help="the embedding cache")
    arguments = parser.parse_args()
    model = CachingGaitModel(arguments.model, arguments.vectors)
    samples = load_samples(Store(arguments.store), model)
    model.save_cache()
    outcomes: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for start in range(0, len(PEOPLE), HOUSEHOLD_SIZE):
        measure_household(PEOPLE[start : start + HOUSEHOLD_SIZE], samples, arguments, outcomes)
    rows = [
        [label, *(f"{np.mean(values):.1%} ({sum(values)}/{len(values)})" for values in by_set.values())]
        for label, by_set in outcomes.items()
    ]
    console.print_table(["confirmations", "FPIR, side-on", "FPIR, any view", "members identified"], rows)


if __name__ == "__main__":
    main()
