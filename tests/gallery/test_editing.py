import random

import pytest

from gaitcli.cache import Cache
from gaitcli.errors import GaitError
from gaitcli.gallery import people, walks
from gaitcli.gallery.database import Gallery
from tests.gallery.factories import collect_stored_fragments, enroll_person, forget_person, read_contents


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def test_forget_leaves_no_residual_bytes(tmp_path, cache):
    """These names make SQLite move a row between pages, which leaves a stale copy."""
    gallery = Gallery(tmp_path / "gallery")
    rng = random.Random(0)
    names = [f"<{rng.random()}{'x' * rng.randrange(60)}>" for _ in range(200)]
    for seed, name in enumerate(names):
        enroll_person(gallery, name, [seed])
    rng.shuffle(names)
    for name in names[:100]:
        fragments = collect_stored_fragments(gallery.path, name)
        before = gallery.path.read_bytes()
        assert sum(fragment in before for fragment in fragments) > len(fragments) / 2
        forget_person(gallery, cache, name)
        after = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert [fragment for fragment in fragments if fragment in after] == []
    assert len(read_contents(gallery)[1]) == 100


def test_forget_erases_previous_name(gallery, cache):
    people.rename_person(gallery, "alice", "ada")
    forget_person(gallery, cache, "ada")
    assert b"alice" not in gallery.path.read_bytes()


def test_forgetting_walk_keeps_other_walk_numbers(gallery, cache):
    assert forget_person(gallery, cache, "bob", 2) == 1
    assert [(row[0], row[3]) for row in read_contents(gallery)[1]][2:] == [("bob", 1), ("bob", 3)]


def test_forgetting_same_walk_twice_raises(gallery, cache):
    forget_person(gallery, cache, "bob", 2)
    with pytest.raises(GaitError, match="has no walk 2"):
        forget_person(gallery, cache, "bob", 2)


def test_forgetting_last_walk_removes_person(gallery, cache):
    for number in (2, 1, 3):
        forget_person(gallery, cache, "bob", number)
    assert {row[0] for row in read_contents(gallery)[1]} == {"alice"}


def test_perception_settings_are_cleared_with_last_person(gallery, cache):
    with gallery.write_transaction() as db:
        walks.pin_perception_settings(db, {"segmenter": "yolo"})
    forget_person(gallery, cache, "alice")
    assert read_contents(gallery)[0] == {"segmenter": "yolo"}
    forget_person(gallery, cache, "bob")
    assert read_contents(gallery) == ({}, [])
