"""Confirmation, relabelling and undo, on the cached walks and embeddings of the example clips."""

import csv
import io
import time
from dataclasses import replace

import numpy as np
import pytest

from gaitcli import Gait, SomebodyElse
from gaitcli.api.camera_reference import CameraReference
from gaitcli.errors import GaitError, UsageError
from gaitcli.events.retained_track import RetainedTrack
from gaitcli.gallery import eviction
from gaitcli.recognition.camera import CameraAggregate
from gaitcli.recognition.embed import GaitModel
from tests.clips import PEOPLE, get_clip_path
from tests.events.factories import add_event, read_home_bytes
from tests.gallery.factories import read_contents


@pytest.fixture(scope="module")
def retained_tracks(populated_home):
    """Each example clip's track, by person and clip number."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(populated_home))
        gait, tracks = Gait(), {}
        for name in PEOPLE:
            for number in 1, 2:
                embedded = gait._extractor.extract_features(str(get_clip_path(name, number)), perturb=True)
                (track,) = embedded.usable
                tracks[name, number] = RetainedTrack(
                    track=track,
                    segmenter_type=embedded.segmenter_type,
                    network_labels=gait.context.network_labels,
                    model_hash=gait.context.model.hash,
                    embeddings=embedded.embeddings[track.number],
                    perturbed_embeddings=embedded.perturbed_embeddings[track.number],
                )
    return tracks


@pytest.fixture
def gait(monkeypatch, retained_tracks):
    """A `Gait` with an empty gallery, which fails the test if it runs the gait network."""
    monkeypatch.setattr(GaitModel, "embed_walks", lambda *_: pytest.fail("the gait network ran"))
    return Gait()


@pytest.fixture
def add_pass(gait, retained_tracks):
    """A function that stores a clip as an event, and returns its reference."""

    def add(person, number, overrides=None, **options):
        retained = replace(retained_tracks[person, number], **overrides or {})
        return add_event(gait, gait.count_events(), retained=retained, **options).ref

    return add


def list_outcomes(gait):
    return [(event.id, event.status) for event in gait.list_events()]


def test_confirmation_relabels_the_similar_event_without_enrolling_it(gait, add_pass):
    first, second, _ = add_pass("ada", 1), add_pass("ada", 2), add_pass("ben", 1)
    enrolment = gait.confirm(first, "ada", consent="asked")
    assert (enrolment.relabelled, enrolment.person.consent) == ([second], "asked")
    assert list_outcomes(gait) == [("ada", "confirmed"), ("ada", "relabelled"), (None, "pending")]
    assert {walk.ref for walk in gait.list_walks("ada")} == {first}


def test_relabelling_uses_the_rate_of_the_events_source(gait, add_pass):
    first, second = add_pass("ada", 1), add_pass("ada", 2, {"false_name_rate": 1e-9})
    third = add_pass("ada", 2, {"false_name_rate": 0.1})
    gait.confirm(first, "ada")
    assert gait.events.get_event(second).threshold > gait.events.get_event(third).threshold


def test_relabelling_uses_the_camera_aggregate_of_the_events_source(gait, add_pass, monkeypatch):
    aggregate = CameraAggregate(np.zeros(512, np.float32), person_count=40)
    monkeypatch.setattr(
        CameraReference, "load_aggregate", lambda self, *_: aggregate if self._source == "measured" else None
    )
    measured, unmeasured = (add_pass("ada", 2, source=source) for source in ("measured", "unmeasured"))
    gait.confirm(add_pass("ada", 1), "ada")
    assert gait.events.get_event(measured).threshold < gait.events.get_event(unmeasured).threshold - 0.1


def test_simultaneous_events_cannot_be_one_person(gait, add_pass):
    first, second = (add_pass("ada", number, seconds=time.time()) for number in (1, 2))
    with pytest.raises(UsageError, match="in view together"):
        gait.confirm([first, second], "ada")
    assert gait.confirm(first, "ada").relabelled == []
    with pytest.raises(UsageError, match="in view together"):
        gait.confirm(second, "ada")


def test_undo_restores_the_gallery_and_the_relabelled_events(gait, add_pass):
    gait.confirm(add_pass("ben", 1), "ben")
    contents, ref, _ = read_contents(gait.gallery), add_pass("ada", 1), add_pass("ada", 2)
    gait.confirm(ref, "ada")
    gait.undo(ref)
    assert read_contents(gait.gallery) == contents
    assert list_outcomes(gait) == [("ben", "confirmed"), (None, "pending"), (None, "pending")]
    assert gait.confirm(ref, "ada").added


def test_dismissal_is_reverted_only_within_its_undo_period(gait, add_pass):
    hidden, deleted = add_pass("ada", 1), add_pass("ben", 1)
    gait.dismiss(hidden, undo_seconds=3600)
    gait.dismiss(deleted)
    with pytest.raises(GaitError, match="was dismissed"):
        gait.confirm(hidden, "ada")
    with pytest.raises(GaitError, match="cannot be restored"):
        gait.undo(deleted)
    gait.undo(hidden)
    assert gait.confirm(hidden, "ada").added


def test_second_confirmation_corrects_a_wrong_name(gait, add_pass):
    ref, _ = add_pass("ada", 1), add_pass("ada", 2)
    gait.confirm(ref, "mistake")
    assert gait.confirm(ref, "ada").added == 1
    assert [person.id for person in gait.people()] == ["ada"]
    assert list_outcomes(gait) == [("ada", "confirmed"), ("ada", "relabelled")]


def test_moving_or_forgetting_a_confirmed_walk_updates_its_event(gait, add_pass):
    first, second, third = add_pass("ada", 1), add_pass("ben", 1), add_pass("cleo", 1)
    gait.confirm([first, second, third], "ada", force=True)
    gait.move("ada", 2, "ben")
    gait.forget("ada", 3)
    assert list_outcomes(gait) == [("ada", "confirmed"), ("ben", "confirmed"), (None, "dismissed")]
    assert gait.events.load_track(third) is None


def test_refused_confirmation_changes_nothing(gait, add_pass):
    for name in "ada", "ben":
        gait.confirm(add_pass(name, 1), name)
    contents, refs = read_contents(gait.gallery), [add_pass("ada", 2), add_pass("ben", 2)]
    with pytest.raises(SomebodyElse):
        gait.confirm(refs, "ada")
    with pytest.raises(UsageError, match="did you mean 'ada'"):
        gait.confirm(refs[0], "Ada")
    assert read_contents(gait.gallery) == contents and gait.count_events(pending=True) == 2


def test_confirmations_beyond_the_limit_evict_a_walk(gait, add_pass, monkeypatch):
    monkeypatch.setattr(eviction, "MAX_CONFIRMED_WALKS", 1)
    gait.confirm(add_pass("ada", 1), "ada")
    assert gait.confirm(ref := add_pass("ada", 2), "ada").person.walks == 1
    assert gait.list_walks("ada")[0].ref == ref


def test_forget_erases_passes_from_before_the_enrolment(gait, add_pass, retained_tracks, gait_home):
    ref, _ = add_pass("ada", 1), add_pass("ben", 1)  # The second could be ada in another coat.
    gait.confirm(ref, "ada")
    fragments = [retained_tracks[name, 1].embeddings.tobytes()[:32] for name in ("ada", "ben")]
    assert all(fragment in read_home_bytes(gait_home) for fragment in fragments)
    gait.forget("ada")
    assert not any(fragment in read_home_bytes(gait_home) for fragment in fragments)


def test_event_of_another_gait_model_is_embedded_again(gait, add_pass, retained_tracks, monkeypatch):
    def embed_walks(_, walks):
        return retained_tracks["ben", 1].embeddings[[0] * len(walks)]

    monkeypatch.setattr(GaitModel, "embed_walks", embed_walks)
    ref, ben_ref = add_pass("ada", 1, {"model_hash": "other"}), add_pass("ben", 2)
    assert gait.confirm(ref, "ada").relabelled == [ben_ref]


def test_commands_review_and_list_events(run_gait, add_pass):
    refs = [add_pass("ada", 1), add_pass("ada", 2), add_pass("ben", 1), add_pass("cleo", 1)]
    assert "Relabelled 1 pending event as 'ada'" in run_gait("confirm", refs[0], "--id", "ada").stdout
    assert run_gait("dismiss", *refs[2:], "--json").records == [{"dismissed": 2}]
    assert [record["ref"] for record in run_gait("events", "--who", "ada", "--json").records] == refs[:2]
    assert run_gait("events", "--pending").stdout == ""
    assert run_gait("undo", refs[0]).status == 0
    table = run_gait("events", "--pending", "--since", "2d", "--source", "door").stdout
    assert [line.split()[-1] for line in table.splitlines()[2:]] == refs[:2]


def test_table_says_when_it_omits_events(run_gait, add_pass, monkeypatch):
    monkeypatch.setattr("gaitcli.cli.events.DEFAULT_TABLE_ROWS", 1)
    first, second = add_pass("ada", 1), add_pass("ada", 2)
    result = run_gait("events")
    assert second in result.stdout and first not in result.stdout and "1 of 2 events" in result.stderr


def test_csv_has_no_formulas_and_replaces_only_its_own_output(run_gait, gait, add_pass, tmp_path):
    gait.confirm(add_pass("ada", 1, source="@door"), "=1+1")
    path = tmp_path / "events.csv"
    assert [run_gait("events", "--csv", path).status for _ in range(2)] == [0, 0]
    (row,) = csv.DictReader(io.StringIO(path.read_text()))
    assert (row["id"], row["source"]) == ("'=1+1", "'@door")
    assert run_gait("events", "--csv", "-").stdout == path.read_text()
    assert run_gait("events", "--csv", gait.gallery.path).status == 2
