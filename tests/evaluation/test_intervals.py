import numpy as np
import pytest
from scipy.stats import binomtest

from gaitcli.evaluation.intervals import PersonScores, compute_difference_interval, compute_interval


@pytest.mark.parametrize(("correct_count", "person_count"), [(4, 4), (0, 4), (3, 4), (1, 1), (45, 50)])
def test_binary_scores_give_clopper_pearson_interval(correct_count, person_count):
    labels = np.arange(person_count).repeat(3)  # Repeated probes of a person add no information.
    expected = binomtest(correct_count, person_count).proportion_ci()
    actual = compute_interval(PersonScores.from_probes(labels, labels < correct_count))
    assert actual == pytest.approx([100 * expected.low, 100 * expected.high])


@pytest.mark.parametrize("person_count", [4, 20, 100])
@pytest.mark.parametrize("beta_parameters", [(0.2, 0.01), (20, 1), (2, 2)])
def test_interval_covers_true_rate_with_correlated_probes(person_count, beta_parameters):
    rng, true_rate = np.random.default_rng(0), 100 * beta_parameters[0] / sum(beta_parameters)
    is_covered = []
    for _ in range(300):
        probe_counts = rng.integers(1, 12, person_count)
        correct_counts = rng.binomial(probe_counts, rng.beta(*beta_parameters, person_count))
        lower, upper = compute_interval(PersonScores(correct_counts / probe_counts, probe_counts))
        is_covered.append(lower <= true_rate <= upper)
    assert np.mean(is_covered) >= 0.94


def test_paired_interval_detects_gain_that_separate_intervals_do_not():
    reference = PersonScores(np.linspace(0, 0.9, 100), np.ones(100))
    improved = PersonScores(reference.means + 0.08, reference.weights)
    assert compute_interval(improved)[0] < compute_interval(reference)[1]
    lower, upper = compute_difference_interval(improved, reference)
    assert 0 < lower < 8 < upper


def test_paired_interval_of_equal_small_samples_is_wide():
    scores = PersonScores(np.ones(4), np.ones(4))
    lower, upper = compute_difference_interval(scores, scores)
    assert lower == pytest.approx(-upper) and upper > 50
