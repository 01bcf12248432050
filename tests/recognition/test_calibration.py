"""Properties of the thresholds, on random embeddings and on real walks with the shipped calibration."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gaitcli.evaluation.corruptions import TUNING_CORRUPTIONS
from gaitcli.perception.silhouettes.mask_directory import build_track, iter_mask_samples
from gaitcli.recognition.calibration import NO_OOD, Calibration, ImpostorTail, SearchConditions
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.embedding_statistics import EmbeddingStatistics
from gaitcli.recognition.score import Probe, normalize_l2
from tests.perception.silhouettes.test_periodicity import iter_real_walks
from tests.recognition.factories import decide_probe, identify_probe, make_enrolled_person, make_probe

CALIBRATION = Calibration(tail=ImpostorTail(0.44, 0.09))


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_enrolling_more_walks_for_everyone_preserves_matches(seed, person_count):
    rng = np.random.default_rng(seed)
    identities, views = rng.normal(size=(person_count, 1, 128)), rng.normal(size=(person_count, 3, 128))
    view_offsets = 0.7 * views[:, rng.integers(3, size=12)]
    embeddings = normalize_l2(identities + view_offsets + 0.55 * rng.normal(size=(person_count, 12, 128)))
    galleries = [
        [make_enrolled_person(str(index), walks[:walk_count]) for index, walks in enumerate(embeddings)]
        for walk_count in range(1, 10)
    ]
    for probe in map(make_probe, embeddings[0, 9:]):
        matches = [identify_probe(probe, gallery, CALIBRATION) == "0" for gallery in galleries]
        assert matches == sorted(matches)


def test_enrolled_walk_matches_despite_many_walks_of_another_view():
    front, side = np.eye(2, 64)
    gallery = [make_enrolled_person("ada", [front] * 30 + [side])]
    assert identify_probe(make_probe(side), gallery, CALIBRATION) == "ada"


CONDITIONS = st.builds(
    SearchConditions()._replace,
    gallery_size=st.integers(1, 10**6),
    reference_count=st.floats(0, 64),
    camera_offset=st.floats(-1, 2),
    ood_terms=st.tuples(*[st.floats(0, 1)] * 3).map(np.array),
)


@given(st.floats(1e-9, 0.5), CONDITIONS)
def test_threshold_rises_as_false_name_rate_falls(rate, conditions):
    assert CALIBRATION.compute_threshold(rate, conditions) < CALIBRATION.compute_threshold(
        rate / 2, conditions
    )


@pytest.mark.parametrize(
    ("field", "sign"), [("gallery_size", 1), ("camera_offset", 1), ("ood_terms", 1), ("reference_count", -1)]
)
@given(CONDITIONS)
def test_threshold_is_monotonic_in_each_condition(field, sign, conditions):
    if field == "camera_offset":  # A higher offset explains more of an anomaly.
        conditions = conditions._replace(ood_terms=NO_OOD)
    increased = conditions._replace(**{field: getattr(conditions, field) + 0.5})
    change = CALIBRATION.compute_threshold(0.01, increased) - CALIBRATION.compute_threshold(0.01, conditions)
    assert sign * change >= -1e-9


@given(st.floats(1e-9, 0.01), CONDITIONS)
def test_threshold_covers_ood_score_that_cohort_does_not_share(rate, conditions):
    conditions = conditions._replace(camera_offset=0)
    ood_score = CALIBRATION.coefficients.compute_ood_score(conditions.ood_terms)
    minimum = CALIBRATION.tail.compute_upper_quantile(rate) + ood_score
    assert CALIBRATION.compute_threshold(rate, conditions) >= minimum - 1e-3


@given(CONDITIONS)
@example(
    SearchConditions(gallery_size=5, reference_count=30, camera_offset=0.5, ood_terms=np.array([0, 2, 0]))
)
def test_minimum_threshold_is_a_lower_bound_for_any_camera(conditions):
    statistics = SimpleNamespace(compute_ood_terms=lambda _: conditions.ood_terms)
    calibration = Calibration(tail=CALIBRATION.tail, statistics=statistics)
    minimum = calibration.compute_minimum_threshold(0.01, make_probe([1]))
    assert minimum <= calibration.compute_threshold(0.01, conditions) + 1e-9


def test_mean_over_outfits_matches_outfit_that_no_single_one_does():
    identity, new_outfit, *outfits = np.eye(6, 8)
    walks = normalize_l2(1.4 * identity + np.array(outfits))
    probe = make_probe(normalize_l2(1.4 * identity + new_outfit))
    assert identify_probe(probe, [make_enrolled_person("ada", walks[:1])], CALIBRATION) is None
    assert identify_probe(probe, [make_enrolled_person("ada", walks)], CALIBRATION) == "ada"


@pytest.mark.parametrize("overrides", [{"is_frontal": True}, {"seconds": 7.0}, {"queried_seconds": 2.0}])
def test_frontal_long_or_live_probe_has_higher_threshold(overrides):
    enrolled, embedding = np.eye(2, 8)
    gallery = [make_enrolled_person("ada", [enrolled])]
    baseline = decide_probe(make_probe(embedding), gallery, CALIBRATION).threshold
    assert decide_probe(make_probe(embedding, **overrides), gallery, CALIBRATION).threshold > baseline


def test_oldest_metadata_format_is_supported():
    calibration = Calibration.from_metadata({"alone": [0.5031, 0.069], "above_others": [0.2213, 0.0684]})
    assert calibration.tail.compute_upper_quantile(0.05) == pytest.approx(0.2213)
    assert calibration.compute_threshold(0.01, SearchConditions()) > 0.6


@pytest.mark.parametrize("corruption", ["blocky masks", "a steep perspective", "rippled glass"])
def test_ood_score_rejects_impostors_who_share_a_corruption(shared_directory, monkeypatch, corruption):
    model, probes = GaitModel(), []
    for subject in range(106, 124):
        masks = next(iter_real_walks(shared_directory / "data" / "casia-b", slice(subject, subject + 1)))
        if walks := build_track(iter_mask_samples(TUNING_CORRUPTIONS[corruption](masks), 25, True)).walks:
            embeddings, perturbed_embeddings = model.embed_walks(walks), model.embed_perturbed_walks(walks)
            probes.append(Probe.from_walks(walks, embeddings, "masks", perturbed_embeddings))
    pairs = [
        (probe, make_enrolled_person("x", [other.embedding])) for probe, other in permutations(probes, 2)
    ]
    calibration = model.get_calibration("masks")

    def measure_false_match_rate():
        return np.mean([identify_probe(probe, [person], calibration) == "x" for probe, person in pairs])

    assert len(pairs) > 50
    assert measure_false_match_rate() <= 0.02
    monkeypatch.setattr(EmbeddingStatistics, "compute_ood_terms", lambda *_: NO_OOD)
    assert measure_false_match_rate() > 0.2
