from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import Track
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.decision import Answer, Hit, Ranking, RejectionReason, decide_matches
from gaitcli.recognition.score import compute_fisher_z
from tests.recognition.factories import make_enrolled_person, make_probe


class FixedCalibration(Calibration):
    """A calibration whose cosine threshold is `tail` minus the false name rate."""

    def compute_threshold(self, false_name_rate, *_):
        return compute_fisher_z(self.tail - false_name_rate)


CALIBRATIONS = {"masks": FixedCalibration(tail=0.5), "yolo": FixedCalibration(tail=0.7)}


def make_ranking(scores, segmenter_type="masks"):
    """Return a ranking with the cosine `scores`, by name, of people enrolled with `segmenter_type`."""
    hits = [
        Hit(
            person=make_enrolled_person(name, [[1]], segmenter_type),
            cumulative_scores=compute_fisher_z([score]),
        )
        for name, score in scores.items()
    ]
    return Ranking.from_hits(make_probe([1]), hits)


def decide_scores(scores, segmenter_type="masks", false_name_rate=0.0):
    return decide_matches([make_ranking(scores, segmenter_type)], CALIBRATIONS.get, false_name_rate)[0]


def decide_tracks(rows, published=()):
    """Decide one track for each of `rows`, which are (start, end, scores by name)."""
    tracks = [Track(number=number, start=start, end=end) for number, (start, end, _) in enumerate(rows, 1)]
    rankings = [make_ranking(scores) for _, _, scores in rows]
    return decide_matches(rankings, CALIBRATIONS.get, 0.0, tracks=tracks, published=published)


def test_score_below_threshold_is_rejected():
    decision = decide_scores({"bob": 0.2, "alice": 0.45})
    assert (decision.name, decision.reason) == (None, RejectionReason.LOW_SCORE)


def test_higher_false_name_rate_lowers_threshold():
    assert decide_scores({"alice": 0.45}, false_name_rate=0.1).name == "alice"


def test_small_top_two_margin_is_rejected():
    decision = decide_scores({"bob": 0.9, "alice": 0.88})
    assert (decision.name, decision.reason) == (None, RejectionReason.SMALL_MARGIN)
    assert decision.message == "the best scores are too close"


def test_empty_gallery_is_rejected():
    assert decide_scores({}).reason is RejectionReason.EMPTY_GALLERY


def test_uncalibrated_segmenter_type_has_candidate_but_no_match():
    decision = decide_scores({"alice": 1.0}, "blazepose")
    assert (decision.name, decision.threshold, decision.candidate) == (None, None, "alice")
    assert decision.reason is RejectionReason.UNCALIBRATED
    assert "not calibrated for blazepose" in decision.message


def test_strictest_threshold_applies_across_segmenter_types():
    decisions = [decide_scores({"a": score}, "yolo") for score in (0.6, 0.8)]
    assert [(decision.name, decision.rounded_threshold) for decision in decisions] == [
        (None, 0.7),
        ("a", 0.7),
    ]


def test_lower_scoring_concurrent_track_gets_no_name():
    lower, higher, later = decide_tracks(
        [(0, 2, {"a": 0.8, "b": 0.7}), (1, 3, {"a": 0.9}), (3, 4, {"a": 0.6})]
    )
    assert (lower.name, higher.name, later.name) == (None, "a", "a")
    assert (lower.reason, lower.matched_track) == (RejectionReason.CONCURRENT_TRACK, 2)
    assert "track 2" in lower.message


def test_published_name_is_unavailable_only_to_concurrent_tracks():
    published = [(Track(number=7, start=0, end=2), "a")]
    concurrent, later = decide_tracks([(1, 3, {"a": 0.9}), (2.5, 4, {"a": 0.6})], published)
    assert (concurrent.reason, concurrent.matched_track) == (RejectionReason.CONCURRENT_TRACK, 7)
    assert later.name == "a"


def test_rankings_without_tracks_are_independent():
    decisions = decide_matches([make_ranking({"a": 0.8}), make_ranking({"a": 0.9})], CALIBRATIONS.get, 0.0)
    assert [decision.name for decision in decisions] == ["a", "a"]


SCORES = st.dictionaries(st.sampled_from("ab"), st.floats(0.3, 1))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 4), SCORES), min_size=3, max_size=8))
def test_concurrent_tracks_never_share_a_name(samples):
    rows = [(start, start + duration, scores) for start, duration, scores in samples]
    decisions = decide_tracks(rows)
    matches = [
        (decision.name, *row[:2]) for decision, row in zip(decisions, rows, strict=True) if decision.name
    ]
    for (name, start, end), (other_name, other_start, other_end) in combinations(matches, 2):
        assert name != other_name or end <= other_start or other_end <= start
    assert bool(matches) == any(decide_scores(scores).name for _, _, scores in rows)


def test_unknown_answer_lists_candidates_and_threshold():
    scores = {"bob": 0.2, "alice": 0.45}
    answer = Answer.from_track(Track(number=1, start=0, end=1), make_ranking(scores), decide_scores(scores))
    assert (answer.outcome, answer.id, answer.threshold) == ("unknown", None, 0.5)
    assert [candidate.id for candidate in answer.candidates] == ["alice", "bob"]


def test_track_without_walk_is_unusable():
    answer = Answer.from_track(Track(number=1, start=0, end=1, reason=DropReason.NOT_WALKING), None, None)
    assert (answer.outcome, answer.reason, answer.candidates) == ("unusable", "not walking", [])
