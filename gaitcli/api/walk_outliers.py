"""Scores each enrolled walk against its owner's other walks, so that a wrong one can be found."""

from collections.abc import Collection
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np

from gaitcli.gallery import index, people
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.plausibility import compute_outlier_threshold
from gaitcli.recognition.score import compute_fisher_z


@dataclass(frozen=True, kw_only=True)
class WalkScore:
    """How well an enrolled walk fits its owner.

    Attributes:
        number: The walk's number, as `Gait.move` and `Gait.forget` take it.
        score: The cosine to the nearest of the person's walks from another input. None if there is none, or
            if the walk has not been embedded with this model.
        is_outlier: Whether another person could have this score. So can a new outfit or view.
    """

    number: int
    score: float | None = None
    is_outlier: bool = False


def score_walks(
    db: Connection, model: GaitModel, name: str, new_numbers: Collection[int] = ()
) -> list[WalkScore]:
    """Score the walks of the person `name`, lowest first, from their stored embeddings for `model`.

    The walks `new_numbers` do not count as references, so that several wrong ones cannot support each other.

    Raises:
        GaitError: Nobody is enrolled as `name`.
    """
    query = """SELECT number, content, family, vector FROM walks
        LEFT JOIN embeddings ON walk = id AND model = ? WHERE person = ? ORDER BY number"""
    rows = db.execute(query, [model.hash, people.get_person_id(db, name)]).fetchall()
    scores = {number: WalkScore(number=number) for number, *_ in rows}
    if embedded_rows := [row for row in rows if row[3] is not None]:
        numbers, contents, segmenter_types, blobs = zip(*embedded_rows, strict=True)
        embeddings, inputs = np.stack(list(map(index.deserialize_embedding, blobs))), np.array(contents)
        is_reference = ~np.isin(numbers, list(new_numbers))
        for segmenter_type in set(segmenter_types):
            calibration = model.get_calibration(segmenter_type)
            projected = calibration.remove_nuisance_components(embeddings) if calibration else embeddings
            for position in np.flatnonzero(np.array(segmenter_types) == segmenter_type):
                cosines = (projected @ projected[position])[is_reference & (inputs != inputs[position])]
                if len(cosines):
                    number, score = numbers[position], float(cosines.max())
                    is_outlier = calibration and compute_fisher_z(score) < compute_outlier_threshold(
                        calibration
                    )
                    scores[number] = WalkScore(
                        number=number, score=round(score, 4), is_outlier=bool(is_outlier)
                    )
    return sorted(scores.values(), key=lambda walk: np.inf if walk.score is None else walk.score)
