import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.synthetic.scene import sample_scene
from gaitcli.synthetic.silhouettes import render_keypoints
from gaitcli.training import geometric_augmentation, noise_augmentation
from gaitcli.training.generator import ClipGenerator


@pytest.mark.parametrize(
    "sample_homography",
    [geometric_augmentation.sample_paper_homography, geometric_augmentation.sample_wild_homography],
)
@given(seed=st.integers(0, 10_000))
def test_homography_moves_silhouettes_and_keypoints_together(sample_homography, seed):
    silhouettes, keypoints = torch.zeros(8, 2, 64, 64), torch.zeros(8, 2, 17, 3)
    silhouettes[..., 19:22, 25:28] = 1
    keypoints[..., 5, :] = torch.tensor([26.0, 20, 1])  # the left shoulder
    matrices = sample_homography(ClipGenerator(seed, silhouettes))
    transformed, joints = geometric_augmentation.apply_homography(silhouettes, keypoints, matrices)

    centroids = [
        (transformed * coordinates).sum((2, 3)) / transformed.sum((2, 3))
        for coordinates in (torch.arange(44), torch.arange(64)[:, None])
    ]
    torch.testing.assert_close(
        joints[..., 5:7, :].mul(joints[..., 5:7, 2:]).sum(2)[..., :2],
        torch.stack(centroids, 2),
        atol=0.2,
        rtol=0,
    )
    # A reflection moves the confidence from the left shoulder (5) to the right one (6).
    assert torch.equal(joints[..., 6, 2] == 1, (matrices[..., 0, 0] < 0).expand(8, 2))


def test_paper_homography_is_the_identity_for_about_half_of_the_walks():
    matrices = geometric_augmentation.sample_paper_homography(ClipGenerator(0, torch.empty(4000, 1)))
    identity_fraction = (matrices == torch.eye(3)).all(-1).all(-1).float().mean()
    assert identity_fraction.item() == pytest.approx(0.8**3, abs=0.03)


def test_warp_moves_silhouettes_and_keypoints_together():
    silhouettes, keypoints = torch.zeros(8, 1, 64, 64), torch.tensor([40.0, 20, 1]).expand(8, 1, 17, 3)
    silhouettes[..., 19:22, 39:42] = 1
    parameters = 2 * torch.from_numpy(geometric_augmentation.sample_warp_parameters(np.arange(8)))
    warped, joints = geometric_augmentation.warp_clips(silhouettes, keypoints, parameters)
    moments = torch.stack([warped.sum(axis) @ torch.arange(64.0) for axis in (2, 3)], 2)
    centroids = moments / warped.sum((2, 3))[..., None]
    assert (centroids - joints[:, :, 0, :2]).abs().max() < 0.3
    assert (joints - keypoints).abs().max() > 2


def test_simulated_blazepose_errors_are_about_one_pixel():
    scene = sample_scene(range(16), np.tile(np.arange(10) / 25, (16, 1)), np.random.default_rng(0))
    exact = render_keypoints(scene)
    noisy, targets = noise_augmentation.add_blazepose_errors(exact, ClipGenerator(0, exact))
    errors = (noisy - exact)[..., :2].abs()
    assert 0.5 < errors.median() < 2
    # The targets share the alignment noise, which the correction network cannot observe.
    assert 0.3 < (noisy[..., :2] - targets).abs().median() < errors.median()


@pytest.fixture
def clips():
    """64 clips of a vertical bar."""
    clips = torch.zeros(64, 3, 64, 44)
    clips[..., 17:27] = 1
    return clips


def test_clothes_add_foreground_only_where_enabled(clips):
    enabled = (torch.arange(64) < 32).view(-1, 1, 1, 1)
    clothed = noise_augmentation.add_clothes(clips, ClipGenerator(0, clips), enabled)
    assert torch.equal(clothed[32:], clips[32:])
    assert (clothed >= clips).all() and clothed.sum() > clips.sum()


def test_mask_errors_change_masks_but_preserve_most_overlap(clips):
    generator = ClipGenerator(0, clips)
    noisy = noise_augmentation.add_mask_errors(clips, generator)
    iou = torch.minimum(noisy, clips).sum((1, 2, 3)) / torch.maximum(noisy, clips).sum((1, 2, 3))
    assert noisy.min() == 0 and noisy.max() == 1
    assert iou.min() > 0.6 and iou.mean() < 0.99


def test_merge_limbs_fills_narrow_gaps_and_keeps_the_outer_contour():
    clips = torch.zeros(64, 4, 64, 44)
    clips[..., 10:, 14:21] = clips[..., 10:, 23:30] = 1
    merged = noise_augmentation.merge_limbs(clips, ClipGenerator(0, clips), probability=1)
    assert merged[..., 20:45, 21:23].mean() > 0.5
    assert merged[..., :13].max() == merged[..., 31:].max() == 0
    assert torch.equal(noise_augmentation.merge_limbs(clips, ClipGenerator(0, clips), probability=0), clips)


def test_damage_head_changes_only_the_top_rows(clips):
    difference = noise_augmentation.damage_head(clips, ClipGenerator(0, clips), probability=1) - clips
    assert difference.min() == -1 and difference.max() == 1
    assert not difference[:, :, 14:].any()
