import numpy as np
import pytest

from gaitcli.errors import GaitError
from gaitcli.gallery import people, walks
from gaitcli.walk import FPS, Walk
from tests.gallery.factories import create_random_walk, create_sourced_walk

ORIGINAL = create_random_walk(10, frame_count=30)
DUPLICATES = {
    "copied file": create_sourced_walk(ORIGINAL, "a copy of the file"),
    "other detector": create_sourced_walk(
        Walk((ORIGINAL.silhouettes[4:] * 0.95).astype(np.uint8)), start=4 / FPS
    ),
}


@pytest.fixture
def db(gallery):
    with gallery.write_transaction() as db:
        yield db


def add_walk(db, name, sourced):
    return walks.add_walk(db, people.get_person_id(db, name), sourced)


@pytest.mark.parametrize("has_keypoints", [True, False])
def test_walk_round_trips(db, has_keypoints):
    walk = create_random_walk(10, frame_count=30, has_keypoints=has_keypoints)
    loaded = walks.load_walk(db, add_walk(db, "alice", create_sourced_walk(walk)))
    np.testing.assert_array_equal(loaded.silhouettes, walk.silhouettes)
    np.testing.assert_array_equal(loaded.keypoints, walk.keypoints)


@pytest.mark.parametrize("kind", DUPLICATES)
def test_duplicate_for_same_person_is_skipped(db, kind):
    assert add_walk(db, "alice", create_sourced_walk(ORIGINAL))
    assert add_walk(db, "alice", DUPLICATES[kind]) is None


@pytest.mark.parametrize("kind", DUPLICATES)
def test_duplicate_for_other_person_is_rejected(db, kind):
    add_walk(db, "alice", create_sourced_walk(ORIGINAL))
    with pytest.raises(GaitError, match="already enrolled as 'alice'"):
        add_walk(db, "bob", DUPLICATES[kind])


def test_different_concurrent_walk_is_accepted(db):
    add_walk(db, "alice", create_sourced_walk(ORIGINAL))
    assert add_walk(db, "bob", create_sourced_walk(create_random_walk(11, frame_count=30)))


def test_second_segmenter_is_rejected(db):
    walks.pin_perception_settings(db, {"segmenter": "blazepose", "pose": "blazepose"})
    with pytest.raises(GaitError, match="made with segmenter blazepose"):
        walks.pin_perception_settings(db, {"segmenter": "yolo", "pose": "blazepose"})
