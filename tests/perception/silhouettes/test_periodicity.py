import lzma

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes.alignment import align_silhouette
from gaitcli.perception.silhouettes.mask_directory import build_track, iter_mask_samples
from gaitcli.perception.silhouettes.periodicity import (
    detect_anomaly,
    estimate_periodicity,
    find_walking_frames,
)
from tests.footage import draw_stick_runner, draw_stick_walker
from tests.miniatures import align_masks


def classify_masks(masks):
    return find_walking_frames(np.array([align_silhouette(mask)[0] for mask in masks]))


def get_drop_reason(masks, cropped=False):
    return build_track(iter_mask_samples(masks, 25, cropped)).reason


@given(st.floats(1.2, 2.6), st.integers(15, 45), st.integers(24, 80))
def test_any_normal_cadence_is_walking(steps_per_second, stride, frame_count):
    assert classify_masks(draw_stick_walker(frame_count, 25, steps_per_second, stride)).all()


def test_frontal_view_is_walking():
    assert classify_masks(draw_stick_walker(60, stride=0, foot_lift=22)).all()


@pytest.mark.parametrize("motion", [{"stride": 0}, {"stride": 0, "arm_swing": 70}, {"steps_per_second": 0.2}])
def test_standing_waving_and_stretching_are_not_walking(motion):
    assert not classify_masks(draw_stick_walker(80, **motion)).any()


def test_only_the_moving_part_of_a_track_is_walking():
    masks = draw_stick_walker(75)
    is_walking = classify_masks(np.concatenate([masks[:1].repeat(75, axis=0), masks]))
    assert not is_walking[:70].any() and is_walking[90:].all()


@given(st.floats(2.3, 3.2))
def test_running_is_dropped_even_at_a_brisk_walking_cadence(steps_per_second):
    reason = get_drop_reason(draw_stick_runner(60, steps_per_second))
    assert reason in (DropReason.RUNNING, DropReason.NOT_WALKING)


@given(st.floats(2.3, 2.55))
def test_brisk_walking_is_accepted(steps_per_second):
    assert get_drop_reason(draw_stick_walker(60, steps_per_second=steps_per_second, foot_lift=4)) is None


def test_slow_motion_is_dropped():
    assert get_drop_reason(draw_stick_walker(200, fps=100)) is DropReason.SLOW_MOTION


def test_stretched_video_is_dropped():
    assert get_drop_reason(draw_stick_walker(60).repeat(2, axis=2)) is DropReason.STRETCHED


def test_slow_short_steps_are_accepted():
    assert get_drop_reason(draw_stick_walker(100, steps_per_second=1.1, stride=14), cropped=True) is None


def draw_repeated_frames(repeat_count, start):
    return draw_stick_walker(125)[start + np.arange(100) // repeat_count * repeat_count]


@given(st.integers(1, 5), st.integers(0, 24))
def test_frames_repeated_up_to_five_times_are_accepted(repeat_count, start):
    assert get_drop_reason(draw_repeated_frames(repeat_count, start), cropped=True) is None


@given(st.integers(10, 14), st.integers(0, 24))
def test_frames_repeated_ten_times_are_dropped(repeat_count, start):
    assert get_drop_reason(draw_repeated_frames(repeat_count, start), cropped=True) is not None


def test_aperiodic_leg_motion_is_accepted_only_if_the_box_moves():
    """This happens when passing people merge with the mask of a standing person."""
    poses, accepted = draw_stick_walker(7), []
    for rng in map(np.random.default_rng, range(10)):
        stationary = poses[rng.integers(7, size=18)].repeat(4, axis=0)
        moving = [np.pad(mask, ((0, 0), (4 * i, 400 - 4 * i))) for i, mask in enumerate(stationary)]
        accepted.append([get_drop_reason(stationary) is None, get_drop_reason(moving) is None])
    stationary_count, moving_count = np.sum(accepted, axis=0)
    assert stationary_count <= 3 and moving_count >= 8


def iter_real_walks(directory, subjects):
    index = np.genfromtxt(directory / "index.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
    for subject in np.unique(index["subject"])[subjects]:
        packed = np.frombuffer(lzma.decompress((directory / f"{subject:03}.xz").read_bytes()), np.uint8)
        frames = np.unpackbits(packed.reshape(6, 64, -1).transpose(2, 1, 0), axis=2) * 255
        for row in index[(index["subject"] == subject) & (index["frames"] >= 40)]:
            yield frames[row["first_frame"] :][: row["frames"]]


@pytest.mark.parametrize(
    ("dataset", "subjects", "max_drop_rate"),
    [("casia-b", slice(60, 62), 0.03), ("casia-c", slice(None), 0.01), ("tum-iitkgp", slice(None), 0.01)],
)
def test_real_walks_are_accepted_from_every_view(shared_directory, dataset, subjects, max_drop_rate):
    walks = iter_real_walks(shared_directory / "data" / dataset, subjects)
    assert np.mean([get_drop_reason(walk, cropped=True) is not None for walk in walks]) <= max_drop_rate


def test_uneven_steps_are_distinguished_from_slow_motion():
    """One of the stick walker's steps is shorter, so its silhouette repeats only once per stride."""
    normal, slow = align_masks(draw_stick_walker(75)), align_masks(draw_stick_walker(150, fps=75))
    assert detect_anomaly(normal, estimate_periodicity(normal)) is None
    assert detect_anomaly(slow, estimate_periodicity(slow)) is DropReason.SLOW_MOTION


@given(st.floats(0.8, 1.0))
def test_still_figure_under_camera_shake_is_not_running(frequency):
    pose = draw_stick_walker(8, stride=25)[7]
    transforms = (cv2.getRotationMatrix2D((80, 120), 2 * np.sin(frequency * index), 1) for index in range(80))
    masks = [cv2.warpAffine(pose, transform, pose.shape[::-1]) for transform in transforms]
    assert get_drop_reason(masks) is DropReason.NOT_WALKING


def break_masks(masks, rng):
    """Erase a band across the legs of each mask, and often the feet or the head, four frames at a time."""
    for start in range(0, len(masks), 4):
        top = rng.integers(130, 170)
        masks[start : start + 4, top : top + 8] = 0
        masks[start : start + 4, rng.choice([175, 240]) :] = 0
        masks[start : start + 4, : rng.choice([0, 50])] = 0
    return masks


@given(st.integers(0, 100))
def test_rough_masks_of_a_walk_are_accepted(seed):
    masks = break_masks(draw_stick_walker(80, stride=0, foot_lift=22), np.random.default_rng(seed))
    assert get_drop_reason(masks, cropped=True) is not DropReason.NOT_WALKING
