import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.errors import UsageError
from gaitcli.perception.silhouettes.alignment import align_silhouette
from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.motion_capture import load_capture_prior
from gaitcli.synthetic.population import sample_walkers
from gaitcli.synthetic.scene import sample_door_views, sample_scene
from gaitcli.synthetic.silhouettes import render_keypoints, render_silhouettes
from tests.synthetic.kinect_data import write_kinect_dataset

PERSON_IDS = st.integers(0, 2**31)


def render_walk(person, seed):
    scene = sample_scene([person], np.array([[0, 0.2, 0.4]]), np.random.default_rng(seed))
    return [tensor[0].numpy() for tensor in render_silhouettes(scene)]


@given(PERSON_IDS)
def test_bone_lengths_are_per_person_and_clothing_is_per_walk(person):
    walkers = sample_walkers([person, person, person + 1], np.random.default_rng(0))
    assert walkers["thigh"][0] == walkers["thigh"][1] != walkers["thigh"][2]
    assert walkers["coat"][0] != walkers["coat"][1]


def test_gait_varies_more_between_people_than_between_walks():
    first, second = (
        sample_walkers(range(200), np.random.default_rng(seed)).curves["knee"] for seed in (0, 1)
    )
    assert abs(first - second).mean() < abs(first[1:] - second[:-1]).mean() / 2


@given(PERSON_IDS, st.integers(0, 1000))
def test_rendered_silhouettes_are_aligned(person, seed):
    silhouettes, keypoints = render_walk(person, seed)
    for silhouette, joints in zip(silhouettes, keypoints, strict=True):
        _, aligned = align_silhouette(
            np.pad((silhouette * 255).astype(np.uint8), 20), joints + np.array([20, 20, 0])
        )
        np.testing.assert_allclose(aligned, joints, atol=1.01)


@given(PERSON_IDS, st.integers(0, 1000))
def test_limb_joints_lie_inside_the_silhouette(person, seed):
    silhouettes, keypoints = render_walk(person, seed)
    x, y = keypoints[:, [5, 6, 7, 8, 11, 12, 13, 14, 15, 16], :2].round().astype(int).transpose(2, 0, 1)
    assert (silhouettes[np.arange(3)[:, None], y, x] >= 0.5).all()


def test_projected_keypoints_match_the_rasterized_ones():
    scene = sample_scene(range(16), np.tile(np.arange(10) / 25, (16, 1)), np.random.default_rng(0))
    assert (render_keypoints(scene) - render_silhouettes(scene)[1]).abs().mean() < 0.4


def test_capture_prior_determines_cadence_and_thigh_amplitude(tmp_path):
    prior = load_capture_prior(write_kinect_dataset(tmp_path))
    walkers = sample_walkers(range(300), np.random.default_rng(0), prior)
    for values in walkers["cadence"], np.abs(walkers.curves["thigh"][:, 0, 1]):
        assert values[2::3].mean() > 1.08 * values[::3].mean()


def test_capture_prior_rejects_a_directory_without_people(tmp_path):
    with pytest.raises(UsageError, match="no Kinect walks"):
        load_capture_prior(write_kinect_dataset(tmp_path) / "Person0")


def test_rendered_walker_moves_along_the_heading():
    walker = sample_walkers([7], np.random.default_rng(0))
    for heading, sign in (0, 1), (np.pi, -1):
        (first, _), *_, (last, _) = render_footage(
            walker, np.random.default_rng(0), seconds=0.6, heading=heading, size=(96, 64)
        )
        before, after = (np.nonzero(frame[:38].min(2) < 70)[1].mean() for frame in (first, last))
        assert sign * (after - before) > 5


def test_door_views_are_frontal_or_rear_from_an_elevated_camera():
    heading, pitch, hips = sample_door_views(np.tile([0, 1.2], (200, 1)), np.random.default_rng(0))
    assert np.abs(np.sin(heading)).mean() > 0.9
    assert np.array_equal(hips[:, 1, 2] > hips[:, 0, 2], np.sin(heading[:, 0]) > 0)
    camera_heights = 1.72 * (0.53 + hips[..., 1] * np.cos(pitch) + hips[..., 2] * np.sin(pitch))
    assert camera_heights.min() >= 2 and camera_heights.max() <= 3
