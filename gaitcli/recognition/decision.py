"""The open-set decision: whether the top candidate for a probe is accepted as a match.

Files, streams and the evaluation all call `decide_matches`. It reads no gallery and stores nothing, and it
gets every threshold from a `Calibration`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal, Self

import numpy as np

from gaitcli.perception.results import Track
from gaitcli.recognition.calibration import NO_OOD, Calibration, SearchConditions
from gaitcli.recognition.score import Probe, compute_cumulative_scores

CANDIDATE_COUNT = 5
COHORT_SIZE = 32  # People whose scores estimate how well a probe matches an arbitrary person.
# Minimum top-two margin, as a cosine. One person's score varies by about this much between walks.
MIN_MARGIN = 0.05
# A passer-by is weaker evidence than an enrolled person, whose walk is the one nearest to the probe's view.
PASSERBY_WEIGHT = 0.25
QUERY_INTERVAL_SECONDS = 0.4  # Time between queries of a live track.
QUERY_WINDOW_SECONDS = 5  # A live query uses only this much recent walking, which bounds its cost.

# Maps a segmenter type to its calibration, or to None if the model has none for that type.
CalibrationLookup = Callable[[str], Calibration | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class EnrolledPerson:
    """A person's enrolled walks, in order of enrolment.

    Attributes:
        name: The person's name.
        token: The random identifier that tags the person's cache entries.
        embeddings: float32 [walks, dimensions], of unit length.
        seconds: [walks], the duration of each walk.
        segmenter_types: The segmenter types that produced the walks' silhouettes.
        walk_ids: The walks' row IDs in the gallery.
        first_walk_by_camera: For each camera from which a walk was confirmed, the index of the first one.
    """

    name: str
    token: str = ""
    embeddings: np.ndarray
    seconds: np.ndarray
    segmenter_types: frozenset[str]
    walk_ids: tuple[int, ...] = ()
    first_walk_by_camera: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Hit:
    """An enrolled person's scores against one probe, as returned by `compute_cumulative_scores`."""

    person: EnrolledPerson
    cumulative_scores: np.ndarray

    @classmethod
    def from_probe(cls, probe: Probe, person: EnrolledPerson, calibration: Calibration | None) -> Self:
        """Score `person` against `probe`, without the nuisance components that `calibration` defines."""
        project = calibration.remove_nuisance_components if calibration else np.asarray
        embedding, enrolled = project(probe.embedding), project(person.embeddings)
        scores = compute_cumulative_scores(embedding, enrolled, person.seconds)
        return cls(person=person, cumulative_scores=scores)

    @property
    def name(self) -> str:
        """The person's name."""
        return self.person.name

    @property
    def z(self) -> float:
        """The score over all the person's walks, in Fisher z."""
        return float(self.cumulative_scores[-1])

    @property
    def score(self) -> float:
        """The score as reported to users: a cosine from -1 to 1."""
        return float(np.tanh(self.z))


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The result of searching a gallery with one probe.

    Attributes:
        probe: The probe.
        hits: The top candidates, in descending order of score. Empty if the gallery is empty.
        gallery_size: The number of people who could have matched.
        cohort: Hits for people other than the top candidate, selected independently of the probe.
    """

    probe: Probe
    hits: list[Hit]
    gallery_size: int
    cohort: list[Hit]

    @classmethod
    def from_hits(cls, probe: Probe, hits: Sequence[Hit]) -> Self:
        """Rank an in-memory gallery. `hits` has the score of `probe` for each person, in enrolment order."""
        candidates = sorted(hits, key=lambda hit: -hit.z)[:CANDIDATE_COUNT]
        cohort = [hit for hit in hits[-COHORT_SIZE:] if hit is not candidates[0]]
        return cls(probe=probe, hits=candidates, gallery_size=len(hits), cohort=cohort)


class RejectionReason(Enum):
    """Why a probe has no match. Each value is the template of the message shown to users."""

    EMPTY_GALLERY = "nobody is enrolled, or everyone has expired"
    UNCALIBRATED = "the model is not calibrated for {segmenter_type}; calibrate it first"
    LOW_SCORE = "nobody scores high enough"
    OUT_OF_DISTRIBUTION = "the walk is unlike any that the model knows, so it needs a higher score"
    SMALL_MARGIN = "the best scores are too close"
    CONCURRENT_TRACK = "track {matched_track}, in view at the same time, was identified as '{candidate}'"


@dataclass(frozen=True, kw_only=True)
class MatchDecision:
    """The decision for one probe.

    Attributes:
        candidate: The name of the top candidate, or None if the gallery is empty.
        threshold: The cosine score that the top candidate must reach, or None if it cannot be computed.
        reason: Why the top candidate was rejected, or None for a match.
        segmenter_type: For `UNCALIBRATED`, the segmenter type that has no calibration.
        matched_track: For `CONCURRENT_TRACK`, the number of the track that has the name.
    """

    candidate: str | None = None
    threshold: float | None = None
    reason: RejectionReason | None = None
    segmenter_type: str | None = None
    matched_track: int | None = None

    @property
    def name(self) -> str | None:
        """The matched person's name, or None if there is no match."""
        return None if self.reason else self.candidate

    @property
    def message(self) -> str | None:
        """The text for `reason`, or None for a match."""
        return self.reason.value.format_map(vars(self)) if self.reason else None

    @property
    def passes_threshold(self) -> bool:
        """Whether the top score reaches `threshold`, even if another rule rejected the candidate."""
        return self.reason in (None, RejectionReason.SMALL_MARGIN, RejectionReason.CONCURRENT_TRACK)

    @property
    def rounded_threshold(self) -> float | None:
        """`threshold` with the four decimals that results report."""
        return None if self.threshold is None else round(self.threshold, 4)


def decide_matches(
    rankings: Sequence[Ranking],
    get_calibration: CalibrationLookup,
    false_name_rate: float,
    *,
    tracks: Sequence[Track] = (),
    published: Iterable[tuple[Track, str]] = (),
) -> list[MatchDecision]:
    """Accept or reject the top candidate of each ranking.

    A candidate must reach the calibrated threshold and exceed the second candidate by `MIN_MARGIN`.

    Tracks that are visible at the same time cannot have the same name. Names are assigned to the `published`
    tracks first, because an event cannot be retracted, and then in descending order of score. A track that
    loses its top candidate does not get its second, for whom the threshold was not computed.

    Args:
        rankings: The rankings to decide together.
        get_calibration: Returns the calibration for a segmenter type.
        false_name_rate: The target false positive identification rate (FPIR).
        tracks: The track of each ranking. If empty, the probes are decided independently.
        published: Other tracks of the same source, each with the name that was already reported for it.

    Returns:
        One decision for each ranking, in the same order.
    """
    decisions = [_evaluate_top_candidate(ranking, get_calibration, false_name_rate) for ranking in rankings]
    assigned = list(published)
    accepted = [index for index in range(len(tracks)) if not decisions[index].reason]
    for index in sorted(accepted, key=lambda index: -rankings[index].hits[0].z):
        track, candidate = tracks[index], rankings[index].hits[0].name
        conflicts = [other for other, name in assigned if name == candidate and other.overlaps(track)]
        if conflicts:
            decisions[index] = replace(
                decisions[index], reason=RejectionReason.CONCURRENT_TRACK, matched_track=conflicts[0].number
            )
        else:
            assigned.append((track, candidate))
    return decisions


def _evaluate_top_candidate(
    ranking: Ranking, get_calibration: CalibrationLookup, false_name_rate: float
) -> MatchDecision:
    """Apply the threshold and margin rules. Of several segmenter types, the strictest threshold applies."""
    if not ranking.hits:
        return MatchDecision(reason=RejectionReason.EMPTY_GALLERY)
    (top, *others), probe = ranking.hits, ranking.probe
    calibrations = []
    for segmenter_type in sorted({probe.segmenter_type, *top.person.segmenter_types}):
        if (calibration := get_calibration(segmenter_type)) is None:
            reason = RejectionReason.UNCALIBRATED
            return MatchDecision(candidate=top.name, reason=reason, segmenter_type=segmenter_type)
        calibrations.append(calibration)

    searches = [(calibration, _describe_search(ranking, calibration)) for calibration in calibrations]
    required_score = max(_compute_required_score(top, *search, false_name_rate) for search in searches)
    decision = MatchDecision(candidate=top.name, threshold=float(np.tanh(required_score)))
    if top.z < required_score:
        in_distribution_score = max(
            _compute_required_score(top, calibration, conditions._replace(ood_terms=NO_OOD), false_name_rate)
            for calibration, conditions in searches
        )
        if top.z >= in_distribution_score:
            return replace(decision, reason=RejectionReason.OUT_OF_DISTRIBUTION)
        return replace(decision, reason=RejectionReason.LOW_SCORE)
    if others and top.score - others[0].score < MIN_MARGIN and top.z - others[0].z < 4 * MIN_MARGIN:
        return replace(decision, reason=RejectionReason.SMALL_MARGIN)
    return decision


def _describe_search(ranking: Ranking, calibration: Calibration) -> SearchConditions:
    """Return the conditions of `ranking` as they were after each of the top candidate's walks.

    The camera offset is the mean score of the cohort against the probe, and of the passers-by against the
    candidate. A cohort member who was never confirmed on one of the candidate's cameras cannot show that
    camera's offset, and is not counted from then on.
    """
    candidate = ranking.hits[0].person
    indices = np.arange(len(candidate.embeddings))
    reference_count, total = np.zeros((2, len(indices)))
    for hit in ranking.cohort:
        unshared = candidate.first_walk_by_camera.keys() - hit.person.first_walk_by_camera.keys()
        counted = slice(min((candidate.first_walk_by_camera[camera] for camera in unshared), default=None))
        reference_count[counted] += 1
        total[counted] += hit.cumulative_scores.take(indices[counted], mode="clip")
    offset = total / reference_count.clip(1)
    if camera := ranking.probe.camera:
        enrolled = calibration.remove_nuisance_components(candidate.embeddings)
        # The limit protects a resident whose unidentified outfits make up most of the aggregate.
        passerby_score = compute_cumulative_scores(camera.mean, enrolled, candidate.seconds).clip(
            max=calibration.coefficients.allowance
        )
        passerby_count = PASSERBY_WEIGHT * camera.person_count
        reference_count += passerby_count
        offset = np.maximum((total + passerby_count * passerby_score) / reference_count, passerby_score)
    return calibration.describe_probe(ranking.probe)._replace(
        gallery_size=ranking.gallery_size, reference_count=reference_count, camera_offset=offset
    )


def _compute_required_score(
    top: Hit, calibration: Calibration, conditions: SearchConditions, false_name_rate: float
) -> float:
    """Return the score, in Fisher z, that `top` must reach under the `conditions` of `_describe_search`.

    The lowest requirement over the candidate's walks applies. Enrolling another walk therefore cannot turn a
    match into a rejection.
    """
    thresholds = calibration.compute_threshold(false_name_rate, conditions)
    return top.z + float((thresholds - top.cumulative_scores).min())


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An enrolled person's name (`id`) and cosine `score` against a track."""

    id: str
    score: float


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The identification result for one track.

    Attributes:
        track: The track number, from 1 in order of appearance.
        start: The track's start, in seconds from the start of the input.
        end: The track's end, in seconds.
        outcome: "unusable" if the track contains no usable walk, otherwise "match" or "unknown".
        id: The matched person's name.
        reason: Why there is no match.
        candidates: The top candidates, in descending order of score.
        threshold: The score that the top candidate must reach.
        seconds: The duration of usable walking.
        dropped: The number of excluded frames, by reason.
        path: The trajectory, as rows of time, left, top, right and bottom.
    """

    track: int
    start: float
    end: float
    outcome: Literal["match", "unknown", "unusable"]
    id: str | None = None
    reason: str | None = None
    candidates: list[Candidate] = field(default_factory=list)
    threshold: float | None = None
    seconds: float = 0.0
    dropped: dict[str, int] = field(default_factory=dict)
    path: list[list[float]] = field(default_factory=list, repr=False)

    @classmethod
    def from_track(cls, track: Track, ranking: Ranking | None, decision: MatchDecision | None) -> Self:
        """Build the answer for `track`. `ranking` and `decision` are None if it has no usable walk."""
        answer = cls(
            track=track.number,
            start=round(track.start, 2),
            end=round(track.end, 2),
            outcome="unusable",
            seconds=round(track.walking_seconds, 2),
            dropped={str(reason): count for reason, count in track.dropped.items()},
            path=track.path,
        )
        if ranking is None or decision is None:
            return replace(answer, reason=str(track.reason))
        return replace(
            answer,
            outcome="unknown" if decision.reason else "match",
            id=decision.name,
            reason=decision.message,
            candidates=[Candidate(id=hit.name, score=round(hit.score, 4)) for hit in ranking.hits],
            threshold=decision.rounded_threshold,
        )
