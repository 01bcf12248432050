"""Switch detection and track splitting, with embeddings that are read from the silhouettes' pixel values."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.silhouettes.walk_builder import MIN_WALK_FRAMES
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.identity_switch import GUARD_SECONDS, MIN_PART_FRAMES, SwitchDetector, split_track
from gaitcli.recognition.score import normalize_l2
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.walk import FPS, Walk
from tests.tracks import create_track


def create_walk(degrees):
    """Return a walk in which each frame's embedding has the angle in `degrees`."""
    silhouettes = np.zeros((len(degrees), 64, 64), np.uint8)
    silhouettes[:, 0, 0] = degrees
    return Walk(silhouettes)


def embed_walks(walks):
    angles = np.radians([walk.silhouettes[:, 0, 0].astype(float) for walk in walks])
    return normalize_l2(np.stack([np.cos(angles), np.sin(angles)], axis=-1).mean(axis=1))


@pytest.fixture(scope="module")
def detector():
    calibration = replace(GaitModel().get_calibration("blazepose"), statistics=None)
    return SwitchDetector(WindowCache(embed_walks).embed_windows, calibration)


@given(st.lists(st.integers(36, 150), min_size=1, max_size=4))
def test_every_switch_is_found_within_the_guard(detector, frame_counts):
    degrees = np.repeat(np.arange(len(frame_counts)) % 2 * 110, frame_counts)
    switches = detector.find_switches(create_track(create_walk(degrees)))
    assert switches == pytest.approx(np.cumsum(frame_counts)[:-1] / FPS, abs=GUARD_SECONDS)


def test_user_masks_are_split_only_at_a_clear_switch(detector):
    tracks = [create_track(create_walk(np.repeat([0, degrees], 60))) for degrees in (76, 110)]
    assert [len(detector.find_switches(track)) for track in tracks] == [1, 1]
    assert [len(replace(detector, has_user_masks=True).find_switches(track)) for track in tracks] == [0, 1]


def test_gradual_change_is_not_a_switch(detector):
    assert detector.find_switches(create_track(create_walk(np.linspace(0, 180, 200)))) == []


@given(st.lists(st.integers(24, 80), min_size=1, max_size=3), st.sets(st.integers(1, 99), max_size=3))
def test_parts_partition_the_track(frame_counts, percentages):
    track = create_track(*(create_walk(np.zeros(count)) for count in frame_counts), start=1.0, gap=0.4)
    frames = {
        round((track.start + (track.end - track.start - 0.2) * value / 100) * FPS) + 2
        for value in percentages
    }
    switches = [frame / FPS for frame in sorted(frames)]
    parts = split_track(track, switches)
    assert [part.start for part in parts] == pytest.approx([track.start, *switches])
    assert [part.end for part in parts] == pytest.approx([*switches, track.end])
    kept_count = sum(len(walk) for part in parts for walk in part.walks)
    assert kept_count + sum(sum(part.dropped.values()) for part in parts) == sum(frame_counts)
    assert all(bool(part.walks) != bool(part.reason) for part in parts)
    assert not any(
        part.is_walking_at(switch + offset)
        for part in parts
        for switch in switches
        for offset in (-0.16, 0.16)
    )


def test_parts_have_the_minimum_length_of_a_walk():
    assert MIN_PART_FRAMES == MIN_WALK_FRAMES


def test_window_cache_embeds_each_window_once_and_is_bounded():
    batch_sizes = []
    cache = WindowCache(lambda windows: batch_sizes.append(len(windows)) or embed_walks(windows), max_count=3)
    for frame_count in 60, 90, 120:
        cache.embed_walks([create_walk(np.arange(frame_count))])
    assert batch_sizes == [2, 1, 1] and len(cache.embeddings) == 3
