import json
import shutil

import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.errors import UsageError
from tests.clips import get_clip_path, write_side_by_side
from tests.command import run_command
from tests.miniatures import create_miniature_dataset, write_file


def test_corrupt_and_multi_person_videos_are_excluded_with_notes(tmp_path):
    (tmp_path / "ada").mkdir()
    (tmp_path / "nobody").mkdir()
    shutil.copy(get_clip_path("ada", 1), tmp_path / "ada/hall.mp4")
    write_side_by_side(tmp_path / "ada/with ben.mp4", get_clip_path("ada", 2), get_clip_path("ben", 2))
    (tmp_path / "ada/broken.mp4").write_bytes(b"not a video")
    store = prepare_dataset("folder", tmp_path)
    assert [
        (sequence.person, sequence.condition, sequence.has_keypoints) for sequence in store.sequences
    ] == [("ada", "hall.mp4", True)]
    notes = "\n".join(store.notes)
    assert "broken.mp4" in notes and "at once: 1" in notes and "no recording: 1 (nobody)" in notes
    assert len(store.exclusion_notes) == 3  # concurrent walkers, no usable walk, unreadable


def test_partition_file_in_root_sets_test_split(tmp_path, capsys):
    root = create_miniature_dataset("folder", tmp_path)
    write_file(root / "partition.json", {"TRAIN_SET": ["person 0"], "TEST_SET": ["person 1", "person 2"]})
    assert run_command("prepare", "--dataset", "folder", "--root", root, "--json") == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["train"]["sequences"], record["test"]["people"]) == (2, 2)


def test_empty_root_error_shows_layout(tmp_path):
    with pytest.raises(UsageError, match=r"Expected PERSON/clip\.mp4"):
        prepare_dataset("folder", tmp_path)
