import os
import stat
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gaitcli.cache import UNATTRIBUTED_TAG, Cache
from gaitcli.errors import UsageError

ARRAYS = {"boxes": np.arange(12.0).reshape(3, 4), "note": np.array("überall")}


def list_files(cache):
    return [path for path in cache.directory.rglob("*") if path.is_file()]


def backdate_files(cache, days):
    for path in list_files(cache):
        os.utime(path, (time.time(), path.stat().st_mtime - days * 86_400))


def test_entry_is_loaded_only_under_its_key(tmp_path):
    cache = Cache(tmp_path / "cache")
    cache.store("../video", "../key", ARRAYS)
    assert cache.load("../video", "other") is None
    np.testing.assert_equal(cache.load("../video", "../key"), ARRAYS)


def test_entries_are_readable_only_by_their_owner(tmp_path):
    Cache(tmp_path / "cache").store("../video", "../key", ARRAYS)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in tmp_path.rglob("*"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.floats(0, 0.999), st.integers(0, 8))
def test_corrupt_entry_is_never_returned(tmp_path, relative_offset, bit):
    cache = Cache(tmp_path)
    cache.store("video", "key", ARRAYS)
    (path,) = list_files(cache)
    data = bytearray(path.read_bytes())
    index = int(relative_offset * len(data))
    data[index:] = b"" if bit == 8 else bytes([data[index] ^ 1 << bit]) + data[index + 1 :]
    path.write_bytes(data)
    if (loaded := cache.load("video", "key")) is not None:
        np.testing.assert_equal(loaded, ARRAYS)


def test_expired_entries_are_removed_with_their_tags(tmp_path):
    cache = Cache(tmp_path, days=7)
    cache.store("old", "key", ARRAYS)
    cache.add_tag("old", "ada")
    backdate_files(cache, 8)
    assert Cache(tmp_path, days=7).load("another", "key") is None
    assert list(tmp_path.iterdir()) == []


def test_oldest_entries_are_evicted_at_the_size_limit(tmp_path):
    cache = Cache(tmp_path, gigabytes=35_000 / 1e9)
    for index in range(6):
        backdate_files(cache, 0.01)
        cache.store(str(index), "key", {"noise": np.random.default_rng(0).integers(0, 256, 10_000, np.uint8)})
    assert [cache.load(str(index), "key") is not None for index in range(6)] == [False] * 3 + [True] * 3
    assert cache.get_usage().bytes <= 35_000


def test_removal_by_hash_or_tag_keeps_other_inputs(tmp_path):
    cache = Cache(tmp_path)
    for content_hash in "abc":
        cache.store(content_hash, "key", ARRAYS)
    cache.add_tag("b", "ada")
    cache.add_tag("c", "ben")
    cache.create_attachment_path("b", "tracks.png").write_bytes(b"picture")
    cache.remove_input("a")
    cache.remove_tagged_inputs("ada")
    assert len(list_files(cache)) == 2 and cache.load("c", "key")


def test_removal_by_tag_includes_inputs_that_may_show_anybody(tmp_path):
    cache = Cache(tmp_path)
    for content_hash in "ab":
        cache.store(content_hash, "key", ARRAYS)
    for tag in "ben", UNATTRIBUTED_TAG:
        cache.add_tag("b", tag)
    cache.remove_tagged_inputs("ada")
    assert list_files(cache) == []


def test_large_cache_is_scanned_once_per_interval(tmp_path, monkeypatch):
    monkeypatch.setattr("gaitcli.cache.MAX_INPUTS_PER_COMMAND", 0)
    for content_hash, expected_count in ("a", 0), ("b", 1):
        Cache(tmp_path).store(content_hash, "key", ARRAYS)
        Cache(tmp_path, days=0).remove_expired_entries()
        assert Cache(tmp_path).get_usage().entries == expected_count


def test_clear_keeps_unrelated_files(tmp_path):
    cache = Cache(tmp_path)
    cache.store("video", "key", ARRAYS)
    (tmp_path / "thesis").mkdir()
    cache.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis"]


def test_unwritable_cache_causes_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file")
    cache.store("video", "key", ARRAYS)
    cache.add_tag("video", "ada")
    assert cache.load("video", "key") is None


def test_invalid_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("GAIT_CACHE_GB", "plenty")
    with pytest.raises(UsageError, match="GAIT_CACHE_GB"):
        Cache(tmp_path)
