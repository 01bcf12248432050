"""Decides by gait whether an imported person is the enrolled person of the same name."""

from collections.abc import Sequence

import numpy as np

from gaitcli.gallery.walks import SourcedWalk
from gaitcli.recognition.decision import EnrolledPerson, Hit, Ranking, decide_matches
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe

FALSE_MERGE_RATE = 0.01  # The target rate at which two different people are accepted as one.


def is_same_person(
    model: GaitModel, enrolled: Sequence[SourcedWalk], imported: Sequence[SourcedWalk]
) -> bool:
    """Return whether `model` matches at least one of the `imported` walks to the `enrolled` ones."""
    person = EnrolledPerson(
        name="enrolled",
        embeddings=model.embed_walks([sourced.walk for sourced in enrolled]),
        seconds=np.array([sourced.walk.seconds for sourced in enrolled]),
        segmenter_types=frozenset(sourced.family for sourced in enrolled),
    )
    for sourced in imported:
        walks = [sourced.walk]
        probe = Probe.from_walks(
            walks, model.embed_walks(walks), sourced.family, model.embed_perturbed_walks(walks)
        )
        hit = Hit.from_probe(probe, person, model.get_calibration(sourced.family))
        rankings = [Ranking.from_hits(probe, [hit])]
        if decide_matches(rankings, model.get_calibration, FALSE_MERGE_RATE / len(imported))[0].name:
            return True
    return False
