import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from gaitcli.evaluation import retrieval

RESULTS = retrieval.RetrievalResults(
    label=np.arange(4),
    rank=np.array([1, 1, 1, 2.0]),
    average_precision=np.ones(4),
    inverse_negative_penalty=np.ones(4),
    mate_distance=np.array([1, 2, 5, 9.0]),
    non_mate_distance=np.array([3, 6, 7, 8.0]),
    nearest_label=np.arange(4),
)


def test_fnir_uses_loosest_allowed_threshold():
    # An FPIR below 25% needs a threshold of 3, and 25% allows 6. The last probe is never identified.
    assert retrieval.compute_fnir(RESULTS, np.array([0, 24, 25, 100])).tolist() == [50, 50, 25, 25]


def test_cmc_accumulates_ranks():
    assert retrieval.compute_cmc(RESULTS)[:3] == [75, 100, 100]


@given(
    st.integers(0, 2**32),
    st.integers(2, 30),
    st.sampled_from(retrieval.DISTANCES),
    st.sampled_from([1, 64, 2**22]),
)
def test_search_matches_full_sort(seed, gallery_size, distance, block_elements):
    rng = np.random.default_rng(seed)
    gallery, probes = rng.normal(size=(gallery_size, 3, 4)), rng.normal(size=(7, 3, 4))
    gallery_labels, probe_labels = rng.integers(6, size=gallery_size), rng.integers(6, size=7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(retrieval.MAX_BLOCK_ELEMENTS, "cpu", block_elements)
        searcher = retrieval.RetrievalGallery(gallery, gallery_labels, distance, "cpu")
        results = searcher.search_probes(probes, probe_labels)

    distances = np.mean([cdist(probes[:, part], gallery[:, part], distance) for part in range(3)], axis=0)
    for index, row in enumerate(distances):
        actual, is_mate = results[index], gallery_labels == probe_labels[index]
        ranks = np.flatnonzero(is_mate[row.argsort()]) + 1
        assert actual.non_mate_distance == pytest.approx(row[~is_mate].min(initial=np.inf), abs=1e-4)
        assert actual.rank == (ranks[0] if len(ranks) else np.inf)
        if len(ranks):
            assert actual.average_precision == pytest.approx(np.mean(np.arange(1, len(ranks) + 1) / ranks))
            assert actual.inverse_negative_penalty == pytest.approx(len(ranks) / ranks[-1])
            assert actual.mate_distance == pytest.approx(np.sort(row)[ranks[0] - 1], abs=1e-4)
