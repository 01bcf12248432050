"""Identity checks, names and confirmations, on stored walks that are replayed through streams."""

import time
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from gaitcli import Gait, SomebodyElse, WhichTrack
from gaitcli.api.live_track import VERIFICATION_INTERVAL_SECONDS
from gaitcli.bench.households import HouseholdReplay, Pass
from gaitcli.bench.replay import MemoizedModel, RecordedClip, ReplayContext, ReplayPipeline
from gaitcli.cache import Cache
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.overlay import PersonOverlay
from gaitcli.recognition.identity_switch import SwitchDetector
from gaitcli.report.video import _assign_track
from gaitcli.video.images import ArrayFrame
from tests.clips import PEOPLE, get_clip_path, write_masks
from tests.tracks import concatenate_walks, create_clip, create_track, list_frames

EPOCH = time.time()


@pytest.fixture(scope="module")
def context(populated_home):
    """Models that embed each window only once in this module."""
    return ReplayContext(None, PerceptionSettings(device="cpu"), None)


@pytest.fixture(scope="module")
def walks(populated_home):
    """Two seconds of each example clip, by its stem. The first clip of each person is the enrolled one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(populated_home))
        extractor = Gait().context.walk_extractor
        paths = [get_clip_path(name, number) for name in PEOPLE for number in (1, 2)]
        tracks = {path.stem: extractor.extract_from_video(path).tracks[0] for path in paths}
    return {stem: track.walks[0].select_frames(slice(50)) for stem, track in tracks.items()}


@pytest.fixture
def gait(enrolled_gallery, context):
    gait = Gait()
    gait.context = context
    return gait


def replay_tracks(stream, *tracks, epoch=EPOCH):
    return create_clip(*tracks).replay(stream, epoch)


def load_frames(gait, event):
    return list_frames(*gait.events.load_track(event.ref).track.walks)


def start_replay(stream, track):
    """Return the events of `track` up to its last query round. `stream.close()` then finishes it."""
    clip, image = create_clip(track), np.zeros((2, 2, 3), np.uint8)
    stream.reset(ReplayPipeline(clip))
    frames = (ArrayFrame.from_array(image, seconds) for seconds in clip.round_times)
    return [event for frame in frames for event in stream.process_frame(frame, EPOCH)]


@pytest.mark.parametrize("forgotten", [(), ("ben",), ("ada",), ("ada", "ben")])
def test_each_walker_of_a_swap_gets_an_event_with_only_their_frames(gait, walks, forgotten):
    for name in forgotten:
        gait.forget(name)
    events = replay_tracks(gait.stream(), create_track(concatenate_walks(walks["ada-2"], walks["ben-2"])))
    events.sort(key=lambda event: event.time)
    assert [event.id for event in events] == [None if name in forgotten else name for name in ("ada", "ben")]
    assert sorted(event.track for event in events) == [1, 2]
    for event, stem in zip(events, ["ada-2", "ben-2"], strict=True):
        assert load_frames(gait, event) <= list_frames(walks[stem]) and len(load_frames(gait, event)) >= 35


def test_named_track_is_split_after_a_gap_while_it_is_open(gait, walks):
    track = create_track(walks["ada-2"], walks["ben-2"], walks["ben-1"], gap=0.4)
    stream = gait.stream()
    assert [event.id for event in start_replay(stream, track)] == ["ada", "ben"]
    assert stream.visible_labels == ["ben"] and stream.close() == []


def test_named_track_costs_one_window_for_each_verification(gait, walks, monkeypatch):
    window_counts, embed_walks = [], MemoizedModel.embed_walks
    monkeypatch.setattr(
        MemoizedModel,
        "embed_walks",
        lambda self, batch: window_counts.append(len(batch)) or embed_walks(self, batch),
    )
    short, long = create_track(walks["ada-2"]), create_track(walks["ada-2"], walks["ada-1"], walks["ada-2"])
    counts = []
    for track in short, long:
        window_counts.clear()
        assert [event.id for event in start_replay(gait.stream(), track)] == ["ada"]
        counts.append(sum(window_counts))
    assert 0 < counts[1] - counts[0] <= (long.end - short.end) / VERIFICATION_INTERVAL_SECONDS + 1


def test_switch_between_walks_that_both_match_gives_no_second_event(gait, walks, monkeypatch):
    monkeypatch.setattr(SwitchDetector, "find_switches", lambda _, track: [2.0] if track.end > 3.9 else [])
    events = replay_tracks(gait.stream(), create_track(walks["ada-2"], walks["ada-1"]))
    assert [event.id for event in events] == ["ada"]


def test_swap_in_a_file_gives_two_tracks(gait, walks, tmp_path):
    masks = write_masks(tmp_path / "swap", concatenate_walks(walks["ada-2"], walks["ben-2"]))
    gait.context = replace(gait.context, cache=Cache(tmp_path / "cache"))
    result = gait.identify(masks, silhouettes=True)
    first, second = result.tracks
    assert [answer.candidates[0].id for answer in result.tracks] == ["ada", "ben"]
    assert abs(first.end - walks["ada-2"].seconds) <= 0.2 and second.start == first.end
    assert gait.identify(masks, silhouettes=True).tracks == result.tracks  # from the cache
    with pytest.raises(WhichTrack, match="different people"):
        gait.enroll(masks, "dan", silhouettes=True)

    overlay = PersonOverlay(track_number=1, box=(0, 0, 1, 1), mask=None, keypoints=None, is_in_walk=True)
    assigned = [_assign_track(overlay, result.embedded_input, seconds) for seconds in (1, first.end, 3)]
    assert [(item.track_number, item.is_in_walk) for item in assigned] == [(1, True), (2, False), (2, True)]


@pytest.mark.parametrize("min_margin", [0.01, 1], ids=["while open", "at the end"])
@pytest.mark.parametrize("finished_first", [1, 2])
def test_later_track_with_higher_score_takes_the_name(gait, walks, monkeypatch, min_margin, finished_first):
    monkeypatch.setattr("gaitcli.api.stream.MIN_MARGIN", min_margin)
    # The enrolled clip scores higher than the person's other one.
    clip = create_clip(create_track(walks["ada-2"]), create_track(walks["ada-1"], start=1.2, track_id=2))
    *snapshots, finished = clip.track_lists
    earlier = finished.pop(finished_first - 1)
    clip = RecordedClip([*clip.round_times, 4.0], [*snapshots, [earlier], [], finished])
    events = clip.replay(gait.stream(sinks=["test"]), EPOCH)
    announced, *_, revised, winner = events
    assert [(event.track, event.id) for event in (announced, revised, winner)] == [
        (1, "ada"),
        (1, None),
        (2, "ada"),
    ]
    assert (revised.ref, revised.event, revised.candidate) == (announced.ref, "unknown", None)
    assert {event.track: event.id for event in gait.list_events()} == {1: None, 2: "ada"}
    assert [entry.event.ref for entry in gait.events.list_outbox("test")] == [event.ref for event in events]


@pytest.mark.parametrize("stems", [("ada-1", "ada-2"), ("ada-2", "ada-2")])
def test_later_track_without_higher_score_stays_unknown(gait, walks, stems):
    tracks = create_track(walks[stems[0]]), create_track(walks[stems[1]], start=0.8, track_id=2)
    assert [(event.track, event.id) for event in replay_tracks(gait.stream(), *tracks)] == [
        (1, "ada"),
        (2, None),
    ]


@pytest.mark.parametrize("false_name_rate", [0.01, 1e-9], ids=["named", "unnamed"])
def test_forget_while_in_view_leaves_no_walk(gait, walks, false_name_rate):
    stream = gait.stream(false_name_rate=false_name_rate)
    events = start_replay(stream, create_track(walks["ada-2"]))
    assert [event.id for event in events] == (["ada"] if false_name_rate == 0.01 else [])
    Gait().forget("ada")
    events += stream.close()
    assert len(events) == 1 and gait.events.load_track(events[0].ref) is None
    assert gait.events.load_thumbnail(events[0].ref) is None
    assert not any(event.id or event.candidate for event in gait.list_events())

    (later,) = replay_tracks(stream, create_track(walks["ben-2"]), epoch=EPOCH + 60)
    assert gait.events.load_track(later.ref) and gait.events.load_thumbnail(later.ref)


def test_candidate_is_offered_only_if_plausible(gait, walks):
    stream = gait.stream(false_name_rate=1e-9)
    (resident,) = replay_tracks(stream, create_track(walks["ben-2"]))
    gait.forget("ben")
    (impostor,) = replay_tracks(stream, create_track(walks["ben-2"]), epoch=EPOCH + 60)
    assert [(event.event, event.candidate) for event in (resident, impostor)] == [
        ("unknown", "ben"),
        ("unknown", None),
    ]


@pytest.mark.parametrize("false_name_rate", [0.01, 1e-9], ids=["named", "unnamed"])
def test_pass_that_is_read_again_has_one_event(gait, walks, false_name_rate):
    track = create_track(walks["ada-2"], start=0.4)
    counts = []
    for recording_id, offset in (
        ("a", 0),
        ("a", 0.4),
        ("b", 0),
        (None, 0),
    ):  # A restart shifts the source's clock.
        stream = gait.stream(false_name_rate=false_name_rate)
        stream.recording_id = recording_id
        shifted = create_track(walks["ada-2"], start=track.start + offset)
        counts.append(len(replay_tracks(stream, shifted, epoch=EPOCH - offset)))
    assert counts == [1, 0, 1, 1] and len(gait.list_events()) == 3


def test_pending_since_precedes_every_unfinished_track(gait, walks):
    stream = gait.stream()
    start_replay(stream, create_track(walks["ada-2"], walks["ada-2"], start=2.0, gap=1.2))
    assert stream.pending_since == pytest.approx(EPOCH + 2, abs=0.01)
    stream.close()
    assert stream.pending_since is None


def test_confirmed_impostor_is_reported_listed_first_and_removable(gait, walks, run_gait):
    gait.forget("ben")
    stream = gait.stream(false_name_rate=1e-9)
    own, *impostors = (
        replay_tracks(stream, create_track(walks[stem]), epoch=EPOCH + 60 * index)[0]
        for index, stem in enumerate(["ada-2", "ben-1", "ben-2"])
    )
    enrolment = gait.confirm(own.ref, "ada")
    assert (enrolment.walk_numbers, enrolment.outlier_walks, enrolment.warnings) == ([2], [], [])

    enrolment = gait.confirm([event.ref for event in impostors], "ada")  # They resemble each other.
    assert (
        enrolment.outlier_walks == [3, 4]
        and enrolment.conflicts
        and impostors[0].ref in "".join(enrolment.warnings)
    )
    gait.undo([event.ref for event in impostors])
    assert "gait forget ada --walk 3" in run_gait("confirm", impostors[0].ref, "--id", "ada").stderr
    scores = gait.score_walks("ada")
    assert scores[0].number == 3 and [walk.is_outlier for walk in scores] == [True, False, False]
    gait.forget("ada", 3)
    assert not any(walk.is_outlier for walk in gait.score_walks("ada"))


def test_confirm_refuses_one_walk_of_another_person_in_a_track(gait, walks, monkeypatch):
    monkeypatch.setattr(SwitchDetector, "find_switches", lambda *_: [])
    track = create_track(walks["ada-2"], walks["ada-2"], walks["ben-2"], gap=0.4)
    (event,) = replay_tracks(gait.stream(), track)
    with pytest.raises(SomebodyElse, match="walks like 'ben'"):
        gait.confirm(event.ref, "ada")


def test_household_replay_confirms_early_misses_and_counts_outcomes(gait, walks):
    gait.forget("cleo")
    # In the new scene, ada walks as nobody in the gallery does. So does the impostor.
    new_walks = [walks["cleo-1"], walks["cleo-2"], walks["cleo-2"].select_frames(slice(5, None))]
    clips = {
        Pass(None, "ada", "yard", index): create_clip(create_track(walk))
        for index, walk in enumerate(new_walks)
    }
    clips[Pass(None, "dan", "yard", 0)] = create_clip(create_track(walks["cleo-2"]))
    counts = defaultdict(Counter)
    HouseholdReplay(gait, ["ada", "ben"], clips, counts).replay_scenes({"door"})
    assert counts["pass 1"].total() == 1 and not counts["pass 1"]["identified"]
    assert counts["passes 1-2"]["identified"] == counts["passes 3+"]["identified"] == 1
    assert (counts["confirmations"], counts["impostors"]) == ({"outlier": 1}, {"misidentified": 1})
