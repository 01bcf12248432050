import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.errors import GaitError, UsageError
from gaitcli.events.database import EventStoreError, UnknownEventError
from gaitcli.events.queries import parse_time_limit
from gaitcli.events.records import Event, generate_ref
from tests.clips import FIXTURES
from tests.events.factories import add_event, create_retained_track, create_thumbnail, get_person
from tests.gallery.factories import enroll_person, execute_sql


def list_refs(manager, **filters):
    return [event.ref for event in manager.list_events(**filters)]


def test_event_and_attachments_are_read_by_another_manager(manager):
    published, store = add_event(manager, 1, candidate="alice"), GalleryManager().events
    stored, expected = store.get_event(published.ref.upper()), create_retained_track(1)
    assert vars(published).items() <= vars(stored).items() and stored.status == "pending"
    assert store.load_thumbnail(published.ref) == create_thumbnail(1)
    retained = store.load_track(published.ref)
    assert np.array_equal(retained.track.walks[0].silhouettes, expected.track.walks[0].silhouettes)
    assert np.array_equal(retained.track.walks[0].keypoints, expected.track.walks[0].keypoints)
    assert np.array_equal(retained.embeddings, expected.embeddings)


def test_each_sink_keeps_its_rows_until_it_acknowledges_them(manager):
    store = manager.events
    events = [
        add_event(manager, seed, name="alice", sinks=["mqtt", "exec"], context={"n": 1}) for seed in (1, 2)
    ]
    first, _ = store.list_outbox("mqtt")
    store.acknowledge(first.id)
    assert [entry.event for entry in store.list_outbox("mqtt")] == events[1:]
    assert [entry.event for entry in store.list_outbox("exec")] == events and first.context == {"n": 1}


def test_source_event_is_delivered_but_not_listed(manager):
    event = manager.events.add_event(Event(event="source", source="door", time="2030-01-01T00:00:00+00:00"))
    assert [entry.event for entry in manager.events.list_outbox("mqtt")] == [event]
    assert manager.list_events() == []


def test_duplicate_ref_is_neither_stored_nor_delivered(manager):
    assert add_event(manager, 1) and add_event(manager, 1) is None
    assert (manager.count_events(), manager.events.count_outbox("mqtt")) == (1, 1)


def test_failed_transaction_stores_none_of_its_events(manager):
    with pytest.raises(ZeroDivisionError), manager.events.transaction():
        add_event(manager, 1)
        add_event(manager, 2 // 0)
    assert (manager.count_events(), manager.events.count_outbox("mqtt")) == (0, 0)


def test_threads_share_one_store(manager):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: add_event(manager, seed, name="bob") and manager.list_events(), range(12)))
    assert list_refs(manager) == [generate_ref(seed) for seed in range(12)]


def test_galleries_have_separate_histories(manager, tmp_path):
    other = GalleryManager(tmp_path / "other.sqlite")
    enroll_person(other.gallery, "alice", [1])
    ref, other_ref = add_event(manager, 1, name="alice").ref, add_event(other, 2, name="alice").ref
    with pytest.raises(UnknownEventError):
        other.dismiss(ref)
    manager.forget("alice")
    assert (list_refs(manager), list_refs(other, who="alice")) == ([], [other_ref])


def test_filters_and_counts_agree(manager):
    noon = datetime(2030, 6, 1, 12).timestamp()
    first = add_event(manager, 1, name="alice", seconds=noon - 86_400).ref
    second = add_event(manager, 2, candidate="alice", source="yard", seconds=noon).ref
    third = add_event(manager, 3, name="alice", source="yard", seconds=noon + 86_400).ref
    for filters, expected in [
        ({"who": "alice"}, [first, third]),
        ({"who": "bob"}, []),
        ({"source": "yard"}, [second, third]),
        ({"pending": True}, [second]),
        ({"since": date(2030, 6, 1), "until": "2030-06-02"}, [second]),
        ({"since": "2030-06-01T12:00", "who": "alice"}, [third]),
    ]:
        assert (list_refs(manager, **filters), manager.count_events(**filters)) == (expected, len(expected))
    assert manager.events.list_sources() == ["door", "yard"]
    assert {name: event.ref for name, event in manager.events.get_last_seen().items()} == {"alice": third}


@given(st.lists(st.sampled_from([0, 0.001, 0.0014, 5.5]), max_size=7), st.integers(1, 3))
def test_pages_contain_each_event_once_despite_equal_times(tmp_path_factory, offsets, page_size):
    manager = GalleryManager(tmp_path_factory.mktemp("pages") / "gallery")
    with manager.events.transaction():
        for seed, offset in enumerate(offsets):
            add_event(manager, seed, seconds=1.9e9 + offset)
    paged = []
    while page := manager.list_events(limit=page_size, before=paged[0].cursor if paged else None):
        paged = page + paged
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gaitcli.api.gallery_manager.EVENT_PAGE_SIZE", page_size)
        assert paged == list(manager.iter_events()) == manager.list_events() and len(paged) == len(offsets)


def test_relative_times_are_measured_from_now():
    assert parse_time_limit("since", "2h") == pytest.approx(parse_time_limit("since", "120m"), abs=60)
    assert parse_time_limit("since", "yesterday") < parse_time_limit("since", "today")
    assert parse_time_limit("since", "0:00") == parse_time_limit("since", "today")


@pytest.mark.parametrize(
    "filters", [{"since": "soon"}, {"since": "9" * 30 + "d"}, {"until": 5}, {"before": "x"}, {"limit": -1}]
)
def test_invalid_filter_is_a_usage_error(manager, filters):
    with pytest.raises(UsageError, match=next(iter(filters))):
        manager.list_events(**filters)


def test_rename_changes_the_history_and_the_outbox(manager):
    add_event(manager, 1, name="alice")
    add_event(manager, 2, candidate="alice")
    manager.rename("alice", "Alice")
    for events in manager.list_events(), [entry.event for entry in manager.events.list_outbox("mqtt")]:
        assert [(event.id, event.candidate) for event in events] == [("Alice", None), (None, "Alice")]


def test_moving_the_last_walk_moves_the_history(manager):
    ref = add_event(manager, 1, name="alice").ref
    manager.move("alice", 1, "bob")
    assert list_refs(manager, who="bob") == []
    manager.move("alice", 2, "bob")
    assert list_refs(manager, who="bob") == [ref]


def test_relabel_changes_the_history_but_not_the_published_event(manager):
    published = add_event(manager, 1, name="alice")
    manager.relabel(published.ref, "bob")
    assert [(event.id, event.status) for event in manager.list_events()] == [("bob", "corrected")]
    manager.relabel(published.ref, None)
    assert [(event.event, event.status) for event in manager.list_events()] == [("unknown", "pending")]
    assert manager.events.list_outbox("mqtt")[0].event == published


def test_revision_is_delivered_under_the_same_ref(manager):
    revised = replace(add_event(manager, 1, name="alice"), event="unknown", id=None, candidate="bob")
    assert manager.events.revise_event(revised, top_person=get_person(manager, "bob")) == revised
    assert manager.events.count_outbox("mqtt") == 2 and list_refs(manager, pending=True) == [revised.ref]


def test_update_does_not_restore_a_dismissed_event(manager):
    ref = add_event(manager, 1, name="alice").ref
    manager.events.update_event(ref, thumbnail=b"complete")
    assert manager.events.load_thumbnail(ref) == b"complete"
    manager.dismiss(ref)
    manager.events.update_event(ref, retained=create_retained_track(2), thumbnail=b"late")
    assert execute_sql(manager.events.database.path, "SELECT * FROM attachments") == []


def test_dismissing_an_unknown_ref_dismisses_nothing(manager):
    ref = add_event(manager, 1).ref
    with pytest.raises(UnknownEventError, match="nonsense"):
        manager.dismiss([ref, "nonsense"])
    assert list_refs(manager, pending=True) == [ref]


def test_replay_needs_the_same_recording_time_and_trajectory(manager):
    ref = add_event(manager, 1, seconds=1001, recording_id="first").ref
    track, find = create_retained_track(1).track, manager.events.find_replayed_event
    tail = replace(track, start=0.4, path=track.path[10:])
    elsewhere = replace(track, path=[[seconds, *np.add(box, 60)] for seconds, *box in track.path])
    assert find("first", tail, 1000).ref == ref
    assert [find("second", track, 1000), find("first", track, 1005), find("first", elsewhere, 1000)] == [
        None
    ] * 3


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX permissions")
def test_store_is_accessible_only_to_the_owner(manager):
    add_event(manager, 1)
    assert manager.events.database.path.stat().st_mode & 0o777 == 0o600


def test_corrupt_walks_are_reported(manager):
    ref, path = add_event(manager, 1).ref, manager.events.database.path
    ((content,),) = execute_sql(path, "SELECT track FROM attachments")
    execute_sql(path, "UPDATE attachments SET track = ?", content[:3000] + bytes(64) + content[3064:])
    with pytest.raises(EventStoreError, match="damaged"):
        manager.events.load_track(ref)


def test_newer_format_is_rejected_and_does_not_stop_other_commands(manager, run_gait):
    add_event(manager, 1)
    execute_sql(manager.events.database.path, "PRAGMA user_version = 2")
    with pytest.raises(GaitError, match="upgrade gait"):
        manager.list_events()
    assert run_gait("list").status == 0
    assert "upgrade gait" in run_gait("doctor").stdout


def test_format_1_fixture_is_read_completely(gait_home):
    """Never regenerate the fixture: a new format gets a new file. It belongs to the format 2 gallery."""
    shutil.copy(FIXTURES / "gallery-format-2.sqlite", gait_home / "gallery.sqlite")
    shutil.copy(FIXTURES / "events-format-1.sqlite", gait_home / "events.sqlite")
    (gait_home / "gait.toml").write_text("retention_days = 100000")
    manager = GalleryManager()
    events = manager.list_events()
    assert [(event.event, event.id, event.candidate, event.status) for event in events] == [
        ("match", "ada", None, None),
        ("unknown", None, "Ben Müller 李", "pending"),
        ("match", "ada", None, "corrected"),
        ("unknown", None, None, "dismissed"),
    ]
    retained, expected = manager.events.load_track(events[1].ref), create_retained_track(2)
    assert np.array_equal(retained.track.walks[0].silhouettes, expected.track.walks[0].silhouettes)
    assert np.allclose(retained.embeddings, expected.embeddings)
    assert manager.events.load_thumbnail(events[1].ref) == create_thumbnail(2)
    assert [entry.event.ref for entry in manager.events.list_outbox("mqtt")] == [events[0].ref]
    assert manager.events.get_source_state("door", "aggregate") == b"state"

    add_event(new_manager := GalleryManager(gait_home / "new.sqlite"), 1)
    query = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    schemas = [execute_sql(item.events.database.path, query) for item in (manager, new_manager)]
    assert schemas[0] == schemas[1], "a change of the schema needs a new format version and a migration"
