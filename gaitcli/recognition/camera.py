"""Estimates what a camera adds to everybody's embedding, from the unidentified people who pass it.

Walks that one camera films share a component, mostly along one direction, which raises every score on that
camera. The mean embedding of different people retains that component and averages out their identities.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

WINDOW_PASSES = 128  # The estimate follows a camera that is moved or whose light changes with the season.
# An aggregate of fewer people would reveal them, and one resident's outfits could pass for as many.
MIN_PEOPLE = 5
# Between these cosines, the weight with which two passes count as one person rises from 0 to 1.
DIFFERENT_PEOPLE_COSINE, SAME_PERSON_COSINE = 0.6, 0.8


class CameraAggregate(NamedTuple):
    """The mean embedding of the people who passed a camera, in one class of views.

    Attributes:
        mean: [dimensions], the mean of unit embeddings after nuisance removal. Its dot product with an
            enrolled walk is the mean cosine that those people have to that walk.
        person_count: The effective number of different people, at least `MIN_PEOPLE`.
    """

    mean: np.ndarray
    person_count: float


class CameraEstimator:
    """Maintains a `CameraAggregate` over the latest passes, which it holds only in memory.

    Args:
        aggregate: An earlier estimate. It is kept until the new passes give more evidence or fill the window.
    """

    def __init__(self, aggregate: CameraAggregate | None = None) -> None:
        self.aggregate = aggregate
        self._passes: deque[np.ndarray] = deque(maxlen=WINDOW_PASSES)

    def add_pass(self, embedding: np.ndarray) -> CameraAggregate | None:
        """Add the unit `embedding` of an unidentified pass, and return the new `aggregate`, if it changed.

        Each pass is weighted by the inverse of the number of passes that resemble it, so somebody who passes
        a hundred times is one person's evidence.
        """
        self._passes.append(embedding)
        passes = np.stack(self._passes)
        similarity = np.interp(passes @ passes.T, (DIFFERENT_PEOPLE_COSINE, SAME_PERSON_COSINE), (0, 1))
        weights = 1 / similarity.sum(axis=1)
        person_count = float(weights.sum())
        is_window_full = len(passes) == WINDOW_PASSES
        earlier_count = self.aggregate.person_count if self.aggregate and not is_window_full else 0
        if person_count < max(MIN_PEOPLE, earlier_count):
            return None
        self.aggregate = CameraAggregate((weights @ passes / person_count).astype(np.float32), person_count)
        return self.aggregate
