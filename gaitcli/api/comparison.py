"""Operations that need no gallery: the embeddings of an input, and verification of two inputs."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.track_selection import find_track_ambiguity
from gaitcli.errors import InputError
from gaitcli.recognition.decision import CalibrationLookup, Hit, Ranking, decide_matches
from gaitcli.recognition.score import compute_fisher_z
from gaitcli.walk import Walk


@dataclass(frozen=True, kw_only=True, eq=False)
class Embedding:
    """The embedding of one usable track.

    Attributes:
        track: The track number.
        start: The track's start, in seconds from the start of the input.
        end: The track's end, in seconds.
        vector: float32 [dimensions], of unit length.
        walks: The walks that `vector` was computed from.
    """

    track: int
    start: float
    end: float
    vector: np.ndarray = field(repr=False)
    walks: list[Walk] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Whether two inputs show the same person.

    Attributes:
        outcome: "same" or "unknown". "unknown" does not prove that the people differ.
        score: The cosine score.
        threshold: The score that "same" requires, or None if the model is not calibrated.
        reason: Why the outcome is "unknown".
    """

    outcome: Literal["same", "unknown"]
    score: float
    threshold: float | None
    reason: str | None


def list_embeddings(embedded: EmbeddedInput) -> list[Embedding]:
    """Return one `Embedding` for each usable track of `embedded`."""
    return [
        Embedding(
            track=track.number,
            start=track.start,
            end=track.end,
            vector=embedded.create_probe(track).embedding,
            walks=list(track.walks),
        )
        for track in embedded.usable
    ]


def compare_inputs(
    first: EmbeddedInput, second: EmbeddedInput, get_calibration: CalibrationLookup, false_name_rate: float
) -> Comparison:
    """Search with each input in a gallery that contains only the other, and return the weaker result.

    The result is therefore symmetric in `first` and `second`, which must include perturbed embeddings.
    `get_calibration` and `false_name_rate` are passed to `decide_matches`.

    Raises:
        InputError: An input has no usable walk, or may show several people.
    """
    for embedded in (first, second):
        if embedded.error:
            raise InputError(f"{embedded.video}: {embedded.error}", parameters=embedded.error_parameters)
        if reason := find_track_ambiguity(embedded, get_calibration(embedded.segmenter_type)):
            raise InputError(f"{embedded.video}: {reason}; each input must show one person")
    results = []
    for reference, query in (first, second), (second, first):
        probe, person = query.create_probe(*query.usable), reference.create_enrolled_person(reference.usable)
        hit = Hit.from_probe(probe, person, get_calibration(probe.segmenter_type))
        (decision,) = decide_matches([Ranking.from_hits(probe, [hit])], get_calibration, false_name_rate)
        results.append((hit, decision))
    hit, decision = min(results, key=lambda pair: pair[0].z - float(compute_fisher_z(pair[1].threshold or 0)))
    return Comparison(
        outcome="unknown" if decision.reason else "same",
        score=round(hit.score, 4),
        threshold=decision.rounded_threshold,
        reason=decision.message,
    )
