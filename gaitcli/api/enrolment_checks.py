"""Checks that an enrolment does not store two people under one name, and advice on what it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.recognizer import Recognizer
from gaitcli.errors import GaitError
from gaitcli.gallery import people, walks
from gaitcli.perception.results import Track
from gaitcli.recognition.decision import CalibrationLookup, Hit
from gaitcli.recognition.plausibility import compute_plausibility_floor
from gaitcli.recognition.score import Probe, compute_fisher_z
from gaitcli.walk import MAX_FRONTAL_STRIDE, MIN_LATERAL_STRIDE, SILHOUETTE_SIZE, USER_MASK_TYPE, Walk

# A track is also refused if another person's score is within NEAR_MATCH_TOLERANCE of the threshold and
# exceeds the requested person's score by CONFLICT_MARGIN. Both are in Fisher z.
NEAR_MATCH_TOLERANCE, CONFLICT_MARGIN = 0.15, 0.35
RECOMMENDED_SECONDS = 8  # About seven strides.
MAX_STRIDE_BY_DIRECTION = {
    "toward the camera": MAX_FRONTAL_STRIDE,
    "diagonally": MIN_LATERAL_STRIDE - 2,
    "across the frame": SILHOUETTE_SIZE,
}


@dataclass(eq=False)
class SomebodyElse(GaitError):
    """A track matches a different enrolled person, so nothing was stored.

    Attributes:
        video: The input.
        track: The track number.
        name: The requested name.
        other_name: The person whom the track matches.
        score: The track's score against `other_name`.
        threshold: The score that a match requires.
        own_score: The track's score against `name`.
    """

    video: str
    track: int
    name: str
    other_name: str
    score: float
    threshold: float
    own_score: float

    def __post_init__(self) -> None:
        self.parameters, self.operation = ("force",), None

    def __str__(self) -> str:
        return (
            f"{self.video}: track {self.track} walks like '{self.other_name}' (score {self.score:.2f}, "
            f"threshold {self.threshold:.2f}) and not like '{self.name}' (score {self.own_score:.2f}); "
            "nothing was stored; set force to store it anyway"
        )


@dataclass(frozen=True, kw_only=True)
class PendingEnrolment:
    """The `tracks` of one input (`embedded`) that are to be enrolled under `name`."""

    name: str
    embedded: EmbeddedInput
    tracks: list[Track]

    def create_sourced_walks(self, track: Track) -> list[walks.SourcedWalk]:
        """Return the walks of `track` with the provenance that a gallery stores."""
        video, segmenter_type = Path(self.embedded.video), self.embedded.segmenter_type
        resolved = video.resolve()
        source = f"{resolved.parent.name}/{resolved.name}" if segmenter_type == USER_MASK_TYPE else video.name
        return [
            walks.SourcedWalk(
                walk=walk,
                family=segmenter_type,
                source=source,
                content=self.embedded.perception.content_hash,
                start=start,
                path=[point for point in track.path if -0.25 < point[0] - start < walk.seconds + 0.25],
            )
            for walk, start in zip(track.walks, track.walk_starts, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class IdentityConflict:
    """A `track` of the enrolment `pending` that matches the person `other_name`, with the `warning` text."""

    pending: PendingEnrolment
    track: Track
    other_name: str
    warning: str


def find_identity_conflicts(
    recognizer: Recognizer, pending: PendingEnrolment, force: bool
) -> Iterator[IdentityConflict]:
    """Yield the tracks of `pending` that a search with `recognizer` would match to a different person.

    Each track is searched as a whole and walk by walk, because pooling hides a minority of wrong walks.

    Raises:
        SomebodyElse: `pending.name` is already enrolled, a track scores clearly higher against another
            person, and `force` is false.
    """
    video, name = pending.embedded.video, pending.name
    calibration = recognizer.context.model.get_calibration(pending.embedded.segmenter_type)
    for track, probe in _iter_probes(pending):
        ranking = recognizer.rank_gallery(probe)
        (decision,) = recognizer.decide_matches([ranking])
        threshold = decision.threshold
        if threshold is None or (top := ranking.hits[0]).name == name:
            continue
        with recognizer.gallery.read_transaction() as db:
            person_id = people.find_person_id(db, name)
            person = recognizer.searcher.load_enrolled_person(db, person_id) if person_id else None
        if person and not force:
            own = Hit.from_probe(probe, person, calibration)
            is_near_match = top.z >= float(compute_fisher_z(threshold)) - NEAR_MATCH_TOLERANCE
            has_large_margin = is_near_match and top.z - own.z >= CONFLICT_MARGIN
            if top.z > own.z and (decision.passes_threshold or has_large_margin):
                recognizer.tag_input(pending.embedded, top.person.token)
                raise SomebodyElse(video, track.number, name, top.name, top.score, threshold, own.score)
        if decision.passes_threshold:
            recognizer.tag_input(pending.embedded, top.person.token)
            warning = (
                f"{video} strongly matches '{top.name}', who is already enrolled (score {top.score:.2f}, "
                f"threshold {threshold:.2f}); if they are the same person, move or forget the walks"
            )
            yield IdentityConflict(pending=pending, track=track, other_name=top.name, warning=warning)


def _iter_probes(pending: PendingEnrolment) -> Iterator[tuple[Track, Probe]]:
    for track in pending.tracks:
        yield track, (pooled := pending.embedded.create_probe(track))
        if len(track.walks) > 1:
            for walk, embedding in zip(track.walks, pending.embedded.embeddings[track.number], strict=True):
                perturbed = pooled.perturbed_embeddings
                yield track, Probe.from_walks([walk], embedding[None], pooled.segmenter_type, perturbed)


def find_outlier_inputs(inputs: Sequence[PendingEnrolment], get_calibration: CalibrationLookup) -> list[str]:
    """Return a warning for each of one person's `inputs` that is dissimilar to the others.

    An input is compared with those of the same walking direction. If there are none, it is compared with all
    others against a much lower threshold. Inputs for which `get_calibration` returns None are not checked.
    """
    directions = [
        classify_direction(max((walk for track in pending.tracks for walk in track.walks), key=len))
        for pending in inputs
    ]
    enrolled = [pending.embedded.create_enrolled_person(pending.tracks) for pending in inputs]
    outliers = []
    for index, pending in enumerate(inputs):
        calibration = get_calibration(pending.embedded.segmenter_type)
        others = [other for other in range(len(inputs)) if other != index]
        if not calibration or not others:
            continue
        same_direction = [other for other in others if directions[other] == directions[index]]
        references = [enrolled[other] for other in same_direction or others]
        pooled = replace(
            references[0],
            embeddings=np.concatenate([reference.embeddings for reference in references]),
            seconds=np.concatenate([reference.seconds for reference in references]),
        )
        probe = pending.embedded.create_probe(*pending.tracks)
        z = Hit.from_probe(probe, pooled, calibration).z
        if (
            calibration.indicates_different_people(z, probe)
            if same_direction
            else z < compute_plausibility_floor(calibration)
        ):
            outliers.append(pending.embedded.video)
    remedy = "unless clothing or view explains that, list the person's walks and move the incorrect ones"
    if outliers and len(inputs) == 2:  # Either may be the incorrect one.
        return [f"{inputs[1].embedded.video} is unlike {inputs[0].embedded.video}; {remedy}"]
    return [f"{video} is unlike the other inputs; {remedy}" for video in outliers]


def classify_direction(walk: Walk) -> str:
    """Return the key of `MAX_STRIDE_BY_DIRECTION` that fits the apparent stride width of `walk`."""
    stride_width = walk.stride_width
    return next(direction for direction, limit in MAX_STRIDE_BY_DIRECTION.items() if stride_width <= limit)


def generate_advice(recent_walks: Sequence[Walk], seconds: float) -> list[str]:
    """Suggest what to add for a person with these `recent_walks` and `seconds` of walking in total."""
    advice = []
    if seconds < RECOMMENDED_SECONDS:
        advice.append(f"More walking would help: aim for {RECOMMENDED_SECONDS} seconds or more in total.")
    covered = {classify_direction(walk) for walk in recent_walks}
    if missing := [direction for direction in reversed(MAX_STRIDE_BY_DIRECTION) if direction not in covered]:
        advice.append(f"Another direction would help: add a walk {' or '.join(missing)}.")
    return advice
