"""`forget` and the retention period."""

import io
import os
import random
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.database import Database
from gaitcli.events.database import EventStoreError
from gaitcli.events.records import generate_ref
from tests.events.factories import (
    add_event,
    collect_event_fragments,
    create_retained_track,
    get_person,
    read_home_bytes,
)
from tests.gallery.factories import collect_stored_fragments, execute_sql

NAME = "Benedikta Quartermaine"


def backdate_events(manager, days):
    execute_sql(manager.events.database.path, "UPDATE events SET stored = stored - ?", days * 86_400)


def count_rows(manager, table):
    return execute_sql(manager.events.database.path, f"SELECT count(*) FROM {table}")[0][0]


def leave_stale_copies(manager):
    """Put copies of all rows in free pages. SQLite leaves a few such copies when it moves rows."""
    with closing(sqlite3.connect(manager.events.database.path)) as db:
        query = "CREATE TABLE copies AS SELECT * FROM events JOIN attachments ON event = id"
        db.executescript(f"PRAGMA secure_delete = OFF; {query}; DROP TABLE copies")


def list_remaining_fragments(fragments, home):
    content = read_home_bytes(home)
    return [fragment for fragment in fragments if fragment in content]


def test_forget_leaves_no_bytes_in_gait_home(manager, gait_home):
    manager.rename("alice", NAME)
    rng, person = random.Random(0), get_person(manager, NAME)
    people = {"match": person, "candidate": person, "nobody": None, "bob": get_person(manager, "bob")}
    kinds = [rng.choice(list(people)) for _ in range(100)]
    with manager.events.transaction():
        for seed, kind in enumerate(kinds):
            add_event(
                manager,
                seed,
                name={"match": NAME, "bob": "bob"}.get(kind),
                candidate=NAME if kind == "candidate" else None,
                reason=f"track 2 was identified as '{NAME}'" if kind == "candidate" else None,
                seconds=rng.uniform(1.8e9, 1.9e9),
                top_person=people[kind],
            )
    leave_stale_copies(manager)
    manager.events.set_source_state("door", "aggregate", aggregate := rng.randbytes(64), 0)
    fragments = collect_stored_fragments(manager.gallery.path, NAME) | {aggregate}
    fragments.update(*(collect_event_fragments(seed) for seed, kind in enumerate(kinds) if kind != "bob"))
    assert len(list_remaining_fragments(fragments, gait_home)) > 0.9 * len(fragments)

    manager.forget(NAME)
    assert list_remaining_fragments(fragments, gait_home) == []
    assert sorted(path.name for path in gait_home.glob("*.sqlite*")) == ["events.sqlite", "gallery.sqlite"]
    assert manager.count_events() == manager.events.count_outbox("mqtt") == len(kinds) - kinds.count("match")
    assert [event.has_walks for event in manager.list_events(who="bob")] == [True] * kinds.count("bob")


def test_next_command_completes_an_interrupted_erasure(manager, run_gait, monkeypatch):
    def fail(_):
        raise EventStoreError("the disk is full")

    add_event(manager, 1, name="alice")
    with monkeypatch.context() as patch, pytest.raises(EventStoreError):
        patch.setattr(
            Database, "finish_erasure", lambda store: count_rows(manager, "erasures") and fail(store)
        )
        manager.forget("alice")
    query = "SELECT * FROM settings WHERE name = 'erasing'"
    assert execute_sql(manager.events.database.path, query)
    run_gait("list")
    assert not execute_sql(manager.events.database.path, query)


def test_forget_removes_the_name_from_an_event_that_was_corrected(manager, gait_home):
    ref, token = add_event(manager, 1, name="alice").ref, get_person(manager, "alice").token
    manager.relabel(ref, "bob")
    manager.forget("alice")
    assert (manager.events.get_event(ref).id, manager.events.count_outbox("mqtt")) == ("bob", 0)
    assert token.encode() not in read_home_bytes(gait_home)


def test_tracks_that_are_open_during_forget_store_nothing_of_the_person(manager, gait_home):
    store, alice = manager.events, get_person(manager, "alice")
    stale = {"erasure_count": store.get_erasure_count(), "top_person": alice}
    announced = add_event(manager, 1, name="alice", **stale)
    GalleryManager().forget("alice")

    store.update_event(announced.ref, retained=create_retained_track(1), erasure_count=stale["erasure_count"])
    assert add_event(manager, 2, name="alice", **stale) is None
    assert add_event(manager, 3, candidate="alice", **stale).candidate is None
    assert not store.set_source_state("door", "aggregate", b"stale", stale["erasure_count"])
    fragments = {alice.token.encode()}.union(*map(collect_event_fragments, (1, 2, 3)))
    assert list_remaining_fragments(fragments, gait_home) == []

    add_event(manager, 4, name="bob", erasure_count=stale["erasure_count"])
    add_event(manager, 5, erasure_count=store.get_erasure_count())
    assert [event.has_walks for event in manager.list_events()] == [False, True, True]


def test_prompt_counts_the_pending_events_that_forget_erases(manager, run_gait, monkeypatch):
    add_event(manager, 1)
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    assert "the walks of 1 pending event?" in run_gait("forget", "bob").stderr


def test_forget_reaches_a_stream_that_has_stored_no_event(manager):
    erasure_count = manager.events.get_erasure_count()
    GalleryManager().forget("alice")
    assert manager.events.load_track(add_event(manager, 1, erasure_count=erasure_count).ref) is None


@pytest.mark.parametrize(
    "command", [["list"], ["events"], ["forget", "bob", "--walk", 1, "--yes"], ["cache"]]
)
def test_every_command_deletes_expired_events_and_cache_entries(manager, run_gait, command, tmp_path):
    other = GalleryManager(tmp_path / "other")
    for item in manager, other:
        add_event(item, 1)
        backdate_events(item, 7.1)
    add_event(manager, 2, seconds=1e9)  # An old recording, read now.
    manager.cache.store("video", "key", {"array": np.zeros(3)})
    for path in manager.cache.directory.rglob("*.zip"):
        os.utime(path, (time.time() - 30 * 86_400,) * 2)
    assert run_gait(*command).status == 0
    assert [count_rows(manager, table) for table in ("events", "attachments", "outbox")] == [1, 1, 1]
    assert count_rows(other, "events") == manager.cache.get_usage().entries == 0


@pytest.mark.parametrize(
    ("text", "age_days", "event_count"),
    [("retention_days = 1", 2, 0), ("retention_days = 30", 20, 1), ("retention_days = 'long'", 20, 1)],
)
def test_configuration_sets_the_retention_period(manager, run_gait, gait_home, text, age_days, event_count):
    add_event(manager, 1)
    backdate_events(manager, age_days)
    (gait_home / "gait.toml").write_text(text)
    result = run_gait("list")
    assert (result.status, count_rows(manager, "events")) == (0, event_count)
    assert ("retention_days" in result.stderr) == ("long" in text)


def test_retention_period_shortens_the_cache_lifetime(run_gait, gait_home):
    (gait_home / "gait.toml").write_text("retention_days = 2")
    assert run_gait("cache", "--json").records[0]["lifetime_days"] == 2


def test_other_commands_keep_the_period_of_a_watch_with_its_own_file(
    manager, run_gait, monkeypatch, tmp_path
):
    add_event(manager, 1)
    with monkeypatch.context() as patch:
        patch.setenv("GAIT_CONFIG", str(tmp_path / "other.toml"))
        manager.events.set_retention_days(30)
    backdate_events(manager, 20)
    assert len(run_gait("events", "--json").records) == 1


def test_long_running_process_deletes_expired_events(manager, monkeypatch):
    add_event(manager, 1)
    backdate_events(manager, 8)
    monkeypatch.setattr("gaitcli.events.store.RETENTION_INTERVAL_SECONDS", 0)
    manager.enforce_retention()
    assert count_rows(manager, "events") == 0


def test_dismissed_data_is_deleted_after_the_undo_period(manager, run_gait):
    manager.dismiss(kept := add_event(manager, 1).ref, undo_seconds=3600)
    manager.dismiss(add_event(manager, 2).ref, undo_seconds=1e-6)
    run_gait("list")
    assert manager.events.load_thumbnail(kept) is None and count_rows(manager, "attachments") == 1


def test_size_limit_deletes_the_oldest_attachments_first(manager, run_gait, monkeypatch):
    with manager.events.transaction():
        for seed in range(60):
            add_event(manager, seed)
    monkeypatch.setenv("GAIT_CACHE_GB", str(manager.events.database.size * 0.9 / 1e9))
    has_walks = [record["has_walks"] for record in run_gait("events", "--json").records]
    assert has_walks == sorted(has_walks) and 0 < sum(has_walks) < 60 == len(has_walks)


def test_cache_clear_erases_attachments_and_keeps_the_history(manager, run_gait, gait_home):
    add_event(manager, 1, name="alice")
    assert run_gait("cache", "clear", "--json").records[0]["events"] == 1
    assert list_remaining_fragments(collect_event_fragments(1), gait_home) == []
    assert manager.events.get_event(generate_ref(1)).id == "alice"
