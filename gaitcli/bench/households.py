"""Measures how quickly confirmations teach a gallery new scenes, by replaying videos through real streams."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, count, islice
from pathlib import Path
from random import Random
from typing import Any

from gaitcli.api.enrolment_checks import SomebodyElse
from gaitcli.api.feature_extractor import Progress
from gaitcli.api.gait import Gait
from gaitcli.bench.replay import RecordedClip, ReplayContext
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cache import Cache
from gaitcli.errors import UsageError
from gaitcli.evaluation.recordings import matches_any_pattern
from gaitcli.events.records import Event
from gaitcli.files import get_cache_directory
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.video.inputs import list_videos

HOUSEHOLD_SIZE = 4
REVIEWED_PASS_COUNT = 2  # The user confirms each miss among this many first passes in a new scene.
PASS_INTERVAL_SECONDS = 600  # on the replay's clock, so that no two passes are simultaneous


@dataclass(frozen=True)
class Pass:
    """The `video` PERSON/SCENE-N of `person`, which is their pass number `index`, from 0, through `scene`."""

    video: Path
    person: str
    scene: str
    index: int


def evaluate_households(
    root: Path,
    enrolled_patterns: Sequence[str],
    household_count: int,
    *,
    model: str | None,
    device: str | None,
    false_name_rate: float,
    max_people: int | None,
    progress: Progress,
) -> dict[str, Any]:
    """Replay seeded random households, and return the counts and percentages of `HouseholdReplay`.

    Each video is perceived once, and each window is embedded once. Both results stay in the user's cache.

    Args:
        root: Has a directory of videos for each person.
        enrolled_patterns: Glob patterns for the stems of the videos that a household enrols at the start.
        household_count: The number of households. The other people are each one's impostors.
        model: The name or path of the gait model.
        device: The device for the networks.
        false_name_rate: The streams' target false positive identification rate.
        max_people: Use only this many of the first people.
        progress: Called with the completed amount, the total and a label.

    Raises:
        UsageError: `root` has too few people with an enrolled video, or no other scene.
    """
    passes = _list_passes(root)
    enrolled = [item for item in passes if matches_any_pattern(item.video.stem, enrolled_patterns)]
    people = sorted({item.person for item in enrolled})[:max_people]
    if len(people) <= HOUSEHOLD_SIZE:
        raise UsageError(
            f"{root} must have more than {HOUSEHOLD_SIZE} people with a video PERSON/NAME that matches "
            f"{list(enrolled_patterns)}, got {len(people)}"
        )
    enrolled_scenes = {item.scene for item in enrolled}
    probes = [item for item in passes if item.person in people and item not in enrolled]
    if all(item.scene in enrolled_scenes for item in probes):
        raise UsageError(f"{root} has no scene besides the enrolled {sorted(enrolled_scenes)}")

    context = ReplayContext(model, PerceptionSettings(device=device), Cache(get_cache_directory()))
    clips: dict[Pass, RecordedClip] = {}
    counts = defaultdict[str, Counter[str]](Counter)
    for item in probes:
        progress(len(clips), len(probes), "Finding tracks")
        clips[item] = RecordedClip.from_video(item.video, context)
    try:
        for index, household in enumerate(islice(_generate_households(people), household_count)):
            progress(index, household_count, "Replaying households")
            with use_temporary_home():
                gait = Gait(false_name_rate=false_name_rate)
                gait.context = context
                for name in household:
                    videos = [item.video for item in enrolled if item.person == name]
                    gait.enroll(videos, name, all_tracks=True, force=True)
                HouseholdReplay(gait, household, clips, counts).replay_scenes(enrolled_scenes)
    finally:
        context.model.save_embeddings()
    return {
        "model": context.model.name,
        "people": len(people),
        "households": household_count,
        "false_name_rate": false_name_rate,
        "confirmations": dict(counts.pop("confirmations", {})),
        "groups": {group: _summarize_counts(outcomes) for group, outcomes in sorted(counts.items())},
    }


class HouseholdReplay:
    """Replays `clips` for the enrolled `household` in `gait`, and adds each pass's outcome to `counts`.

    The groups in `counts` are "pass 1", "passes 1-2" and "passes 3+" of a new scene, "enrolled scene",
    "impostors" and "confirmations".
    """

    def __init__(
        self,
        gait: Gait,
        household: Sequence[str],
        clips: dict[Pass, RecordedClip],
        counts: defaultdict[str, Counter[str]],
    ) -> None:
        self._gait, self._household, self._clips, self._counts = gait, household, clips, counts
        self._epochs = count(time.time() - len(clips) * PASS_INTERVAL_SECONDS, PASS_INTERVAL_SECONDS)

    def replay_scenes(self, enrolled_scenes: set[str]) -> None:
        """Replay one scene after another: the residents pass by pass, and then the impostors."""

        def get_order(item: Pass) -> tuple[bool, str, bool, int]:
            is_impostor = item.person not in self._household
            return item.scene not in enrolled_scenes, item.scene, is_impostor, item.index

        scenes = {item.scene for item in self._clips}
        streams = {scene: self._gait.stream(scene, thumbnails=False) for scene in scenes}
        for item in sorted(self._clips, key=get_order):
            events = self._clips[item].replay(streams[item.scene], next(self._epochs))
            events = [event for event in events if event.event != "unusable"]
            outcome = _classify_outcome(item.person, events)
            if item.person not in self._household:
                groups = ["impostors"]
                if events:  # Otherwise each later confirmation would score them again.
                    self._gait.dismiss([str(event.ref) for event in events])
            elif item.scene in enrolled_scenes:
                groups = ["enrolled scene"]
            elif item.index >= REVIEWED_PASS_COUNT:
                groups = ["passes 3+"]
            else:
                groups = ["passes 1-2"] if item.index else ["pass 1", "passes 1-2"]
                if events and outcome != "identified":
                    self._confirm_event(_select_longest(events), item.person)
            for group in groups:
                self._counts[group][outcome] += 1

    def _confirm_event(self, event: Event, name: str) -> None:
        try:
            enrolment = self._gait.confirm(str(event.ref), name)
        except SomebodyElse:
            self._counts["confirmations"]["refused"] += 1
        else:
            self._counts["confirmations"]["outlier" if enrolment.outlier_walks else "accepted"] += 1


def _list_passes(root: Path) -> list[Pass]:
    passes, counts = [], Counter[tuple[str, str]]()
    for directory in sorted(root.glob("[!.]*/")):
        for video in list_videos(directory):
            key = directory.name, re.sub(r"[-_ ]*\d+$", "", video.stem)
            passes.append(Pass(video, *key, counts[key]))
            counts[key] += 1
    return passes


def _generate_households(people: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Partition `people` repeatedly, so that everybody is a resident about equally often."""
    rng = Random(0)
    while True:
        groups = batched(rng.sample(people, len(people)), HOUSEHOLD_SIZE, strict=False)
        yield from (group for group in groups if len(group) == HOUSEHOLD_SIZE)


def _select_longest(events: list[Event]) -> Event:
    return max(events, key=lambda event: event.seconds or 0)


def _classify_outcome(person: str, events: list[Event]) -> str:
    """Return the outcome of a pass of `person`, from the `events` of its tracks that have a walk."""
    if not events:
        return "unusable"
    if names := {event.id for event in events if event.id}:
        return "identified" if names == {person} else "misidentified"
    candidate = _select_longest(events).candidate
    return (
        "no candidate" if not candidate else "right candidate" if candidate == person else "wrong candidate"
    )


def _summarize_counts(outcomes: Counter[str]) -> dict[str, Any]:
    """Return the counts of usable and unusable passes, and each outcome's percentage of the usable ones."""
    usable_count = outcomes.total() - outcomes["unusable"]
    keys = ("identified", "right candidate", "wrong candidate", "no candidate", "misidentified")
    percentages = {key: round(100 * outcomes[key] / max(usable_count, 1), 2) for key in keys}
    return {"passes": usable_count, "unusable": outcomes["unusable"], "percent": percentages}
