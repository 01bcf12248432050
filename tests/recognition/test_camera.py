"""The camera aggregate, and the evidence that the decision takes from it and from the cohort."""

from dataclasses import replace

import numpy as np
import pytest

from gaitcli.recognition.calibration import Calibration, ImpostorTail
from gaitcli.recognition.camera import MIN_PEOPLE, CameraEstimator
from gaitcli.recognition.score import normalize_l2
from tests.recognition.factories import decide_probe, identify_probe, make_enrolled_person, make_probe

CALIBRATION = Calibration(tail=ImpostorTail(0.3, 0.06))
CAMERA_DIRECTION = np.eye(64)[0]


def sample_walks(seed, person_count, walk_count=1, offset=0.0):
    """Return embeddings [people, walks, 64] with a mean impostor cosine of `offset`."""
    rng = np.random.default_rng(seed)
    identities = rng.normal(size=(person_count, 1, 64))
    walks = normalize_l2(identities + 0.4 * rng.normal(size=(person_count, walk_count, 64)))
    return normalize_l2(np.sqrt(1 - offset) * walks + np.sqrt(offset) * CAMERA_DIRECTION)


def estimate_camera(*embeddings):
    estimator = CameraEstimator()
    for embedding in np.concatenate([array.reshape(-1, 64) for array in embeddings]):
        estimator.add_pass(embedding)
    return estimator.aggregate


def measure_fpir(gallery, offset, camera=None):
    probes = (make_probe(walks[0], camera=camera) for walks in sample_walks(9, 300, offset=offset))
    return np.mean([identify_probe(probe, gallery, CALIBRATION) is not None for probe in probes])


def test_too_few_people_give_no_aggregate():
    assert estimate_camera(sample_walks(0, MIN_PEOPLE - 1, 20)) is None


def test_resident_who_passes_a_hundred_times_counts_as_one_person():
    resident, others = sample_walks(0, 1, 100), sample_walks(1, 20)
    aggregate = estimate_camera(others, resident)
    assert aggregate.person_count == pytest.approx(21, abs=0.3)
    assert aggregate.mean @ resident[0, 0] < 0.1


def test_earlier_aggregate_outlasts_a_weaker_estimate():
    earlier = estimate_camera(sample_walks(0, 20))
    estimator = CameraEstimator(earlier)
    assert not any(estimator.add_pass(walks[0]) for walks in sample_walks(1, 10))
    assert estimator.aggregate is earlier


def test_threshold_falls_as_more_people_pass():
    walk = sample_walks(0, 1)[0]
    probes = [make_probe(walk[0], camera=estimate_camera(sample_walks(1, count))) for count in (1, 8, 40)]
    gallery = [make_enrolled_person("ada", walk)]
    unmeasured, few, many = (decide_probe(probe, gallery, CALIBRATION).threshold for probe in probes)
    assert unmeasured > few + 0.05 > many + 0.1


@pytest.fixture
def mixed_gallery():
    """Ada was enrolled on a camera with an offset, and eight others on a camera without one."""
    others = [make_enrolled_person(str(index), walks) for index, walks in enumerate(sample_walks(0, 8))]
    return [make_enrolled_person("ada", sample_walks(1, 1, offset=0.45)[0]), *others]


def test_passersby_reveal_offset_that_cohort_does_not_share(mixed_gallery):
    camera = estimate_camera(sample_walks(2, 20, offset=0.45))
    assert measure_fpir(mixed_gallery, 0.45, camera) <= 0.01 < 0.2 < measure_fpir(mixed_gallery, 0.45)


def test_cohort_is_no_evidence_for_camera_on_which_it_was_not_confirmed(mixed_gallery):
    mixed_gallery[0] = replace(mixed_gallery[0], first_walk_by_camera={"door": 0})
    assert measure_fpir(mixed_gallery, 0.45) <= 0.01
