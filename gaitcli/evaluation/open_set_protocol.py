"""Open-set identification rates on in-memory galleries, decided by `decide_matches`.

An impostor is a probe whose person is not in the gallery. The false positive identification rate (FPIR) is
the percentage of impostors that are identified as somebody.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from gaitcli.errors import UsageError
from gaitcli.evaluation.recordings import EmbeddedRecording, matches_any_pattern
from gaitcli.recognition.camera import CameraAggregate
from gaitcli.recognition.decision import (
    QUERY_INTERVAL_SECONDS,
    QUERY_WINDOW_SECONDS,
    CalibrationLookup,
    EnrolledPerson,
    Hit,
    MatchDecision,
    Ranking,
    decide_matches,
)
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe
from gaitcli.walk import FPS

GALLERY_SIZES = (1, 2, 5, 12, 40)
RANDOM_GALLERY_COUNT = 100  # For each probe and size, unless there are so few that all are enumerated.
JOINED_TRACK_SECONDS = 10


@dataclass(frozen=True)
class ProbeSequence:
    """The queries of one track. It is identified if any of `probes` is; a rejected track has none."""

    person: str
    probes: list[Probe]


def create_full_probes(recordings: Iterable[EmbeddedRecording]) -> list[ProbeSequence]:
    """Query once with the whole of each of `recordings`."""
    return [
        ProbeSequence(recording.metadata.person, [recording.probe] if recording.walks else [])
        for recording in recordings
    ]


def create_one_second_probes(
    recordings: Iterable[EmbeddedRecording], model: GaitModel
) -> list[ProbeSequence]:
    """Query once with the first second of each usable recording."""
    return [
        ProbeSequence(recording.metadata.person, [recording.embed_first_second(model)])
        for recording in recordings
        if recording.walks
    ]


def create_joined_probes(recordings: Iterable[EmbeddedRecording]) -> list[ProbeSequence]:
    """Query once for each person, with their walks joined until they reach `JOINED_TRACK_SECONDS`."""
    sequences = []
    for person, group in _group_usable_by_person(recordings).items():
        walks = [walk for recording in group for walk in recording.walks]
        count = int(np.searchsorted(np.cumsum([walk.seconds for walk in walks]), JOINED_TRACK_SECONDS)) + 1
        embeddings = np.concatenate([recording.embeddings for recording in group])[:count]
        probe = Probe.from_walks(
            walks[:count], embeddings, group[0].segmenter_type, group[0].perturbed_embeddings
        )
        sequences.append(ProbeSequence(person, [probe]))
    return sequences


def create_live_probes(recordings: Iterable[EmbeddedRecording], model: GaitModel) -> list[ProbeSequence]:
    """Query as a stream does: periodically during each recording's longest walk, and once at the end."""
    sequences = []
    for recording in (recording for recording in recordings if recording.walks):
        walk, probes = max(recording.walks, key=len), []
        for end in range(FPS, len(walk), round(QUERY_INTERVAL_SECONDS * FPS)):
            excerpt = walk.select_frames(slice(max(end - QUERY_WINDOW_SECONDS * FPS, 0), end))
            probes.append(recording.embed_excerpt(excerpt, model, queried_seconds=end / FPS))
        sequences.append(ProbeSequence(recording.metadata.person, [*probes, recording.probe]))
    return sequences


class OpenSetProtocol:
    """Splits recordings into an enrolment and probes, and measures identification rates.

    Args:
        recordings: All recordings, for enrolment and for probes.
        enrol_patterns: Glob patterns for the names of the recordings to enrol.
        get_calibration: Returns the calibration for a segmenter type.
        false_name_rate: The target FPIR of the decision, from 0 to 1.
        camera: The aggregate of other people who passed the camera, which every probe then has.

    Attributes:
        people: The enrolled people.
        same_camera: All recordings from the cameras of the enrolment, including the enrolled recordings.
        same_camera_probes: Those of `same_camera` that are not enrolled.
        cross_camera_probes: The recordings from all other cameras.

    Raises:
        UsageError: No recording matches `enrol_patterns`.
    """

    def __init__(
        self,
        recordings: Sequence[EmbeddedRecording],
        enrol_patterns: Sequence[str],
        get_calibration: CalibrationLookup,
        false_name_rate: float = 0.01,
        camera: CameraAggregate | None = None,
    ) -> None:
        self._camera = camera
        self._get_calibration, self._false_name_rate = get_calibration, false_name_rate
        enrolment = [item for item in recordings if matches_any_pattern(item.metadata.name, enrol_patterns)]
        if not enrolment:
            examples = ", ".join(sorted({item.metadata.name for item in recordings})[:6])
            raise UsageError(
                f"no recording name matches the enrolment patterns {', '.join(enrol_patterns)}; "
                f"the names include {examples}",
                parameters=("enrol",),
            )
        cameras, enrolled = {item.metadata.camera for item in enrolment}, set(enrolment)
        self.same_camera = [item for item in recordings if item.metadata.camera in cameras]
        self.same_camera_probes = [item for item in self.same_camera if item not in enrolled]
        self.cross_camera_probes = [item for item in recordings if item.metadata.camera not in cameras]
        self.people = [_enrol_person(group) for group in _group_usable_by_person(enrolment).values()]

    def measure_identification(
        self, recordings: Sequence[EmbeddedRecording], gallery_size: int | None = None
    ) -> dict[str, float]:
        """Search with `recordings`. A rejected recording counts as a miss.

        The gallery has everybody, or else the probe's person and `gallery_size - 1` others at random.

        Returns:
            The percentages with the correct top candidate ("rank1"), identified correctly ("named") and
            misidentified ("misnamed"). Empty if `recordings` is.
        """
        counts: dict[str, float] = defaultdict(float)
        rng = np.random.default_rng(0)
        for recording in (recording for recording in recordings if recording.walks and self.people):
            person, hits = recording.metadata.person, self._score_people(recording.probe, self.people)
            galleries = [hits]
            if gallery_size:
                own, others = (
                    [hit for hit in hits if (hit.name == person) == flag] for flag in (True, False)
                )
                rows = _sample_galleries(len(others), gallery_size - 1, rng)
                galleries = [own + [others[index] for index in row] for row in rows]
            for gallery in galleries:
                decision = self._decide_match(recording.probe, gallery)
                is_correct = decision.candidate == person
                counts["rank1"] += is_correct / len(galleries)
                counts["named" if is_correct else "misnamed"] += (decision.reason is None) / len(galleries)
        metrics = ("rank1", "named", "misnamed") if recordings else ()
        return {metric: 100 * counts[metric] / len(recordings) for metric in metrics}

    def measure_fpir(self, impostors: Sequence[ProbeSequence]) -> dict[int, float]:
        """Return the FPIR of `impostors` for each of `GALLERY_SIZES`, capped at all other enrolled people."""
        sizes = sorted({min(size, len(self.people) - 1) for size in GALLERY_SIZES if len(self.people) > 1})
        totals, rng = dict.fromkeys(sizes, 0.0), np.random.default_rng(0)
        for impostor in (impostor for impostor in impostors if impostor.probes):
            others = [person for person in self.people if person.name != impostor.person]
            queries = [(probe, self._score_people(probe, others)) for probe in impostor.probes]
            for size in sizes:
                galleries = _sample_galleries(len(others), size, rng)
                matches = [self._match_galleries(probe, hits, galleries) for probe, hits in queries]
                totals[size] += np.any(matches, axis=0).mean()
        return {size: 100 * float(total) / len(impostors) for size, total in totals.items() if impostors}

    def _match_galleries(self, probe: Probe, hits: list[Hit], galleries: np.ndarray) -> np.ndarray:
        """Return whether `probe` matches anybody in each row of `galleries`, which indexes `hits`.

        Most top scores are below a lower bound on every gallery's threshold, so they need no decision.
        """
        if (calibration := self._get_calibration(probe.segmenter_type)) is None:
            return np.zeros(len(galleries), bool)
        top_scores = np.array([hit.z for hit in hits])[galleries].max(axis=1)
        matches = top_scores >= calibration.compute_minimum_threshold(self._false_name_rate, probe)
        for row in np.flatnonzero(matches):
            matches[row] = self._decide_match(probe, [hits[index] for index in galleries[row]]).reason is None
        return matches

    def _score_people(self, probe: Probe, people: list[EnrolledPerson]) -> list[Hit]:
        calibration = self._get_calibration(probe.segmenter_type)
        return [Hit.from_probe(probe, person, calibration) for person in people]

    def _decide_match(self, probe: Probe, hits: list[Hit]) -> MatchDecision:
        ranking = Ranking.from_hits(replace(probe, camera=self._camera), hits)
        return decide_matches([ranking], self._get_calibration, self._false_name_rate)[0]


def _group_usable_by_person(recordings: Iterable[EmbeddedRecording]) -> dict[str, list[EmbeddedRecording]]:
    groups = defaultdict(list)
    for recording in recordings:
        if recording.walks:
            groups[recording.metadata.person].append(recording)
    return groups


def _enrol_person(recordings: list[EmbeddedRecording]) -> EnrolledPerson:
    return EnrolledPerson(
        name=recordings[0].metadata.person,
        embeddings=np.concatenate([recording.embeddings for recording in recordings]),
        seconds=np.array([walk.seconds for recording in recordings for walk in recording.walks]),
        segmenter_types=frozenset(recording.segmenter_type for recording in recordings),
    )


def _sample_galleries(person_count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return person indices [galleries, size]: every combination if there are few, otherwise a sample."""
    if math.comb(person_count, size) <= 2 * RANDOM_GALLERY_COUNT:
        return np.array(list(combinations(range(person_count), size)))
    return rng.random((RANDOM_GALLERY_COUNT, person_count)).argsort(axis=1)[:, :size]
