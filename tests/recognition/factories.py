"""Probes and in-memory galleries for tests."""

import numpy as np

from gaitcli.recognition.decision import EnrolledPerson, Hit, Ranking, decide_matches
from gaitcli.recognition.score import DESCRIPTOR_SIZE, Probe


def make_probe(embedding, **overrides):
    """Return a two-second side-view probe with `embedding`. `overrides` are fields of `Probe`."""
    defaults = {
        "energy_descriptor": np.zeros(DESCRIPTOR_SIZE, np.float32),
        "seconds": 2.0,
        "is_frontal": False,
        "segmenter_type": "masks",
    }
    return Probe(embedding=np.asarray(embedding, np.float32), **defaults | overrides)


def make_enrolled_person(name, embeddings, segmenter_type="masks"):
    """Return a person with one two-second walk for each row of `embeddings`."""
    return EnrolledPerson(
        name=name,
        embeddings=np.asarray(embeddings, np.float32),
        seconds=np.full(len(embeddings), 2.0),
        segmenter_types=frozenset([segmenter_type]),
    )


def decide_probe(probe, people, calibration):
    """Return the decision for `probe` in a gallery of `people`, at a false name rate of 1%."""
    ranking = Ranking.from_hits(probe, [Hit.from_probe(probe, person, calibration) for person in people])
    return decide_matches([ranking], lambda _: calibration, 0.01)[0]


def identify_probe(probe, people, calibration):
    """Return the name that `decide_probe` accepts, or None."""
    return decide_probe(probe, people, calibration).name
