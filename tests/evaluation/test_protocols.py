import numpy as np
import pytest

from gaitcli.datasets.store import StoredSequence
from gaitcli.errors import GaitError
from gaitcli.evaluation.protocols import PROTOCOLS, EmbeddedTestSet


def run_protocol(dataset, *rows):
    """Each row is (person, condition, view, 1-D embedding). Gait3D's probes have the condition "p"."""
    sequences = [StoredSequence(*row[:3], "test", 0, 1, False, row[1] == "p") for row in rows]
    embeddings = np.array([row[3] for row in rows], np.float32).reshape(-1, 1, 1)
    return PROTOCOLS[dataset](EmbeddedTestSet(sequences, embeddings, "euclidean", "cpu"))


@pytest.fixture
def gait3d_result():
    """The mates of a have ranks 1 and 3, those of b have ranks 2 and 4, and d has no mate."""
    gallery = [("a", "g", "1", 1), ("b", "g", "1", 2), ("a", "g", "2", 3), ("b", "g", "2", 4)]
    probes = [("a", "p", "1", 0), ("b", "p", "1", 6), ("d", "p", "1", 9)]
    return run_protocol("gait3d", *gallery, ("c", "g", "1", 5), *probes)


@pytest.fixture
def grew_result():
    first_person = [("00007", "01", "s", 0), ("00007", "02", "t", 8)]
    second_person = [("00120", "01", "u", 10), ("00120", "02", "v", 11)]
    return run_protocol("grew", *first_person, *second_person, ("probe", "03", "01DdvEHX", 9.5))


def test_gait3d_metrics_match_worked_example(gait3d_result):
    mean_ap, mean_inp = ((1 + 2 / 3) / 2 + (1 / 2 + 2 / 4) / 2) / 2, (2 / 3 + 2 / 4) / 2
    expected = {"rank1": 50, "rank5": 100, "rank10": 100, "map": 100 * mean_ap, "minp": 100 * mean_inp}
    assert gait3d_result.metrics == pytest.approx(expected)


def test_probe_without_mate_is_reported(gait3d_result):
    assert gait3d_result.notes == ["probes skipped because their person is not in the gallery: 1"]


def test_casia_b_excludes_identical_view():
    embeddings = {"000": (0, 10), "090": (10, 0), "180": (0, 10)}  # In view 090, a and b are swapped.
    gallery = [
        (person, "nm-01", view, embedding)
        for view in embeddings
        for person, embedding in zip("ab", embeddings[view], strict=True)
    ]
    probes = [("a", "nm-05", "000", 1), ("a", "nm-06", "090", 9), ("b", "cl-01", "090", 9)]
    result = run_protocol("casia-b", *gallery, *probes)
    assert result.by_view == {"nm": {"000": 50, "090": 0}, "cl": {"090": 100}}
    assert result.metrics == {"nm": 25, "cl": 100}


def test_oumvlp_reports_rank1_with_and_without_unmated_probes():
    gallery = [("a", "01", "090", 0), ("b", "01", "000", 5)]
    result = run_protocol("oumvlp", *gallery, ("a", "00", "000", 1), ("b", "00", "000", 5))
    assert result.metrics == {"rank1": 50, "rank1_valid": 100}


def test_grew_metrics_are_marked_unofficial(grew_result):
    assert grew_result.metrics["rank1"] == 50
    assert "unofficial" in grew_result.notes[0]


def test_grew_submission_ranks_people_by_distance(grew_result):
    header, row = grew_result.submission
    assert header == ["videoId", "rank1", "rank2", "rank3", "rank4"]
    assert (row[0], row[1], row[4]) == ("01DdvEHX", "120", "7")


def test_leave_one_out_excludes_own_recording():
    first_person = [("a", "x", "1", 0), ("a", "x", "2", 0.1), ("a", "y", "1", 5)]
    second_person = [("b", "x", "1", 1), ("b", "y", "1", 1.2)]
    assert run_protocol("folder", *first_person, *second_person).metrics["rank1"] == pytest.approx(40)


def test_tie_counts_against_mate():
    result = run_protocol("gait3d", ("a", "g", "1", 0), ("b", "g", "1", 0), ("a", "p", "1", 0))
    assert result.metrics["rank1"] == 0


@pytest.mark.parametrize("dataset", PROTOCOLS)
def test_insufficient_sequences_raise(dataset):
    with pytest.raises(GaitError, match="nothing to evaluate"):
        run_protocol(dataset, ("a", "01", "000", 0))
