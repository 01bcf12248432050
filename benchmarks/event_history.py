#!/usr/bin/env python3
"""Measure the median CPU time of history commands and queries, with a large event store.

A tenth of the events await review. Those have a small stand-in for their walks, which no listing reads.
"""

import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import numpy as np
from common import REPOSITORY, create_parser, time_python

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console
from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.gallery import people, walks
from gaitcli.walk import SILHOUETTE_SIZE, USER_MASK_TYPE, Walk

NAMES, SOURCES = ("ada", "ben", "cleo", "dora"), ("door", "drive", "garden")
PENDING_INTERVAL, REPEAT_COUNT = 10, 5
COMMANDS = (
    "list",
    "events",
    "events --pending",
    "events --who ada --source door",
    "events --since 1h --json",
    "events --json",
)


def create_history(manager: GalleryManager, event_count: int) -> None:
    """Enrol `NAMES`, and store `event_count` events over six days."""
    members = []
    with manager.gallery.write_transaction() as db:
        for index, name in enumerate(NAMES):
            walk = Walk(np.full((1, SILHOUETTE_SIZE, SILHOUETTE_SIZE), index, np.uint8))
            person_id = people.add_person(db, name)
            walks.add_walk(
                db, person_id, walks.SourcedWalk(walk=walk, family=USER_MASK_TYPE, source="", content=name)
            )
            members.append(SimpleNamespace(name=name, token=people.get_token(db, person_id)))
    retained = SimpleNamespace(
        model_hash="", pooled_embedding=np.zeros(512, "<f4"), serialize=lambda: b"walks"
    )
    with manager.events.transaction():
        for index in range(event_count):
            person, is_pending = members[index % len(members)], index % PENDING_INTERVAL == 0
            event = Event(
                event="unknown" if is_pending else "match",
                source=SOURCES[index % len(SOURCES)],
                time=format_timestamp(time.time() - 6 * 86_400 * (1 - index / event_count)),
                id=None if is_pending else person.name,
                candidate=person.name if is_pending else None,
                score=0.7,
                box=[310, 88, 402, 377],
                ref=generate_ref(),
            )
            manager.events.add_event(event, top_person=person, retained=retained if is_pending else None)


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_cpu_seconds(function: Callable[[], object], repeat_count: int) -> str:
    durations = []
    for _ in range(repeat_count):
        start = get_cpu_seconds()
        function()
        durations.append(get_cpu_seconds() - start)
    return f"{statistics.median(durations):.3f}"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    event_count = parser.parse_args().events
    with use_temporary_home(link_models=False) as home:
        create_history(manager := GalleryManager(), event_count)
        (middle,) = manager.list_events(until="3d", limit=1)
        tasks: dict[str, Callable[[], object]] = {
            f"gait {command}": partial(time_python, REPOSITORY, home, "-m", "gaitcli", *command.split())
            for command in COMMANDS
        }
        tasks |= {
            "a page of 50 from the middle": partial(manager.list_events, limit=50, before=middle.cursor),
            "a page of one person and source": partial(
                manager.list_events, who="ben", source="door", limit=50
            ),
            "an empty page": partial(manager.list_events, who="ben", source="absent", limit=50),
            "the pending count": partial(manager.count_events, pending=True),
            "the sources": manager.events.list_sources,
            "each person's last event": manager.events.get_last_seen,
        }
        rows = [
            (label, measure_cpu_seconds(task, 1 if label == "gait events --json" else REPEAT_COUNT))
            for label, task in tasks.items()
        ]
    console.print_table([f"with {event_count:,} events", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
