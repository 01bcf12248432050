import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets import source
from gaitcli.datasets.store import Store
from gaitcli.errors import GaitError, UsageError
from tests.clips import FIXTURES
from tests.miniatures import align_masks, create_miniature_dataset, render_walker, write_file


@pytest.fixture
def root(tmp_path):
    return create_miniature_dataset("casia-b", tmp_path / "set", pickled=True)


def read_contents(store):
    return [
        (sequence[:4], store.load_walk(index).silhouettes.tobytes())
        for index, sequence in enumerate(store.sequences)
    ]


def prepare_and_count(root, **options):
    """Prepare CASIA-B from `root`, and return the number of sequences loaded and the store."""
    calls = []
    store = prepare_dataset(
        "casia-b", root, progress=lambda completed, total: calls.append(completed), **options
    )
    return len(calls), store


def test_parallel_and_serial_writes_are_equal(root, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MIN_SOURCES_PER_PROCESS", 1)
    assert read_contents(
        prepare_dataset("casia-b", root, store_directory=tmp_path / "two", workers=2)
    ) == read_contents(prepare_dataset("casia-b", root, workers=1))


KILLED_RUN_SCRIPT = """
import os, sys
from pathlib import Path
from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets import writer
writer.JOURNAL_INTERVAL_SECONDS = 0
prepare_dataset("casia-b", Path(sys.argv[1]), progress=lambda completed, _: completed == 20 and os._exit(9))
"""


def test_killed_run_resumes_from_journal(root, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, root]).returncode == 9
    count, store = prepare_and_count(root)
    assert count == 48 - 19
    assert read_contents(store) == read_contents(
        prepare_dataset("casia-b", root, store_directory=tmp_path / "unbroken")
    )


def test_only_new_sequences_are_loaded(root):
    assert prepare_and_count(root)[0] == 48
    assert prepare_and_count(root)[0] == 0
    write_file(root / "009/nm-01/000/000.pkl", align_masks(render_walker(9)[0]))
    assert prepare_and_count(root)[0] == 1


def test_root_is_not_modified(root):
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    prepare_dataset("casia-b", root)
    prepare_dataset("casia-b", root)
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_default_store_is_owner_only_in_data_directory(root, gait_home):
    directory = prepare_dataset("casia-b", root).directory
    assert directory.parent == gait_home / "stores"
    assert directory.stat().st_mode & 0o077 == 0


def test_changed_sequence_is_reloaded(root):
    prepare_dataset("casia-b", root)
    write_file(root / "001/bg-01/000/000.pkl", align_masks(render_walker(9, frames=5)[0]))
    assert len(prepare_dataset("casia-b", root).load_walk(0)) == 5


def test_removed_person_is_erased_from_store(root):
    before = prepare_dataset("casia-b", root)
    shutil.rmtree(root / "001")
    frame = before.load_walk(0).silhouettes[0].tobytes()
    assert frame in (before.directory / "silhouettes.u8").read_bytes()
    assert frame not in (prepare_dataset("casia-b", root).directory / "silhouettes.u8").read_bytes()


def test_corrupt_sequence_is_reported_and_retried(root):
    (root / "001/bg-01/000/000.pkl").write_bytes(b"damaged")
    prepare_dataset("casia-b", root)
    count, store = prepare_and_count(root)
    assert (count, len(store.sequences)) == (1, 47)
    assert any("001/bg-01/000/000.pkl: not a pickled array" in note for note in store.notes)


def test_truncated_store_is_rejected_and_rebuilt(root):
    store = prepare_dataset("casia-b", root)
    expected = read_contents(store)
    (store.directory / "silhouettes.u8").write_bytes(b"short")
    with pytest.raises(GaitError, match="not a complete store"):
        Store(store.directory)
    assert read_contents(prepare_dataset("casia-b", root)) == expected


def test_store_is_accepted_as_root(root):
    store = prepare_dataset("casia-b", root)
    assert read_contents(prepare_dataset("casia-b", store.directory)) == read_contents(store)


def test_store_is_pickled_by_path(root):
    store = prepare_dataset("casia-b", root)
    assert read_contents(pickle.loads(pickle.dumps(store))) == read_contents(store)
    assert len(pickle.dumps(store)) < 1000
    assert isinstance(store.silhouettes, np.memmap)


def test_store_of_other_dataset_is_rejected(root):
    store = prepare_dataset("casia-b", root)
    with pytest.raises(UsageError, match="is a store of casia-b"):
        prepare_dataset("grew", store.directory)


def test_newer_format_is_rejected(root):
    index = prepare_dataset("casia-b", root).directory / "store.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 2}))
    with pytest.raises(GaitError, match="later release"):
        Store(index.parent)


def test_nonempty_store_directory_is_rejected(root):
    with pytest.raises(UsageError, match="contains other files"):
        prepare_dataset("casia-b", root, store_directory=root)


def test_format_1_fixture_opens():
    store = prepare_dataset("gait3d", FIXTURES / "store-format-1")
    assert [(sequence.person, sequence.split, sequence.has_keypoints) for sequence in store.sequences] == [
        ("0000", "train", True),
        ("0001", "test", False),
    ]
    assert np.array_equal(store.load_walk(1).silhouettes, align_masks(render_walker(1, frames=3)[0]))
    assert store.load_walk(0).keypoints[..., 2].all()
