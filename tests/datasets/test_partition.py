import json

import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.errors import GaitError
from tests.miniatures import create_miniature_dataset


def test_partition_file_assigns_splits_and_reports_mismatches(tmp_path):
    root = create_miniature_dataset("gait3d", tmp_path, pickled=True)
    content = {
        "TRAIN_SET": ["0001", "0777"],
        "TEST_SET": ["0000"],
        "PROBE_SET": ["0000-camid0_videoid2-seq1"],
    }
    (root / "Gait3D.json").write_text(json.dumps(content), encoding="utf-16")
    store = prepare_dataset("gait3d", root)
    assert {(sequence.person, sequence.split) for sequence in store.sequences} == {
        ("0000", "test"),
        ("0001", "train"),
    }
    assert [sequence[:3] for sequence in store.sequences if sequence.probe] == [
        ("0000", "camid0_videoid2", "seq1")
    ]
    assert any("who were not found: 1 (0777)" in note for note in store.notes)
    assert any("does not name them: 4" in note for note in store.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "put Gait3D.json in"),
        ("{", "not JSON"),
        ('{"TRAIN_SET": [1], "TEST_SET": []}', "list of strings"),
        ('{"TRAIN_SET": ["0001"], "TEST_SET": ["0001"]}', "in both"),
        ('{"TRAIN_SET": ["x"], "TEST_SET": []}', "names none of the people"),
    ],
)
def test_invalid_partition_file_is_rejected(content, message, tmp_path):
    root = create_miniature_dataset("gait3d", tmp_path / "set", pickled=True)
    (root / "Gait3D.json").unlink()
    if content:
        (root / "Gait3D.json").write_text(content)
    with pytest.raises(GaitError, match=message):
        prepare_dataset("gait3d", root)
