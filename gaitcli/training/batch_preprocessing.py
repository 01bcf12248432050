"""Conversion of a `Batch` to network input. It runs on the training device, so loading is no bottleneck."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gaitcli.cores import count_usable_cores
from gaitcli.recognition.sequence_embedding import load_pose_estimator
from gaitcli.synthetic.scene import Scene
from gaitcli.synthetic.silhouettes import render_keypoints, render_silhouettes
from gaitcli.training import geometric_augmentation as geometry
from gaitcli.training import noise_augmentation as noise
from gaitcli.training.batches import Batch, BatchDataset
from gaitcli.training.generator import ClipGenerator
from gaitcli.training.recipe import Recipe

MAX_LOADER_WORKERS = 4  # data loader processes per GPU


class Clips(NamedTuple):
    """The network input and regression targets of one batch."""

    silhouettes: Tensor  # [walks, frames, 64, 44]; empty if the recipe has `skeletons_only`
    keypoints: Tensor  # [walks, frames, 17, 3]
    target_joints: Tensor | None = None  # [walks, frames, 17, 2]; None unless the recipe has `skeletons_only`


def load_batches(batches: BatchDataset, steps: range, device: torch.device) -> Iterable[Batch]:
    """Return a loader of the `batches` of `steps`. It uses worker processes if `device` is a GPU."""
    on_gpu = device.type == "cuda"
    worker_count = min(MAX_LOADER_WORKERS, count_usable_cores()) if on_gpu else 0
    return DataLoader(batches, batch_size=None, sampler=steps, num_workers=worker_count, pin_memory=on_gpu)


@torch.no_grad()
def preprocess_batch(
    batch: Batch, recipe: Recipe, seed: int, device: torch.device, estimate_keypoints: bool
) -> Clips:
    """Render the synthetic walks of a batch and augment all of its walks.

    Args:
        batch: The sampled batch.
        recipe: Selects the augmentation.
        seed: Seed of the augmentation.
        device: The training device.
        estimate_keypoints: Whether to estimate missing keypoints from the silhouettes and, for the "wild"
            augmentation, to add keypoint errors.
    """
    scene = Scene(*(tensor.to(device, non_blocking=True) for tensor in batch.scene)) if batch.scene else None
    if scene and recipe.skeletons_only:
        empty = torch.empty(*scene.origins.shape[:2], 0, 0, device=device)
        silhouettes, keypoints = geometry.crop_clips(empty, render_keypoints(scene))
        return Clips(silhouettes, *noise.add_blazepose_errors(keypoints, ClipGenerator(seed, keypoints)))

    silhouettes = batch.silhouettes.to(device, non_blocking=True) / 255
    keypoints = batch.keypoints.to(device, non_blocking=True)
    stored_count = len(silhouettes)
    if batch.warps.any():
        silhouettes, keypoints = geometry.warp_clips(silhouettes, keypoints, batch.warps.to(device))
    if scene:
        rendered, joints = render_silhouettes(scene)
        silhouettes, keypoints = torch.cat([silhouettes, rendered]), torch.cat([keypoints, joints])

    generator, wild = ClipGenerator(seed, silhouettes), recipe.augmentation == "wild"
    if recipe.augmentation == "none":
        silhouettes, keypoints = geometry.crop_clips(silhouettes, keypoints)
    else:
        sample_homography = geometry.sample_wild_homography if wild else geometry.sample_paper_homography
        matrices = sample_homography(generator)
        silhouettes, keypoints = geometry.apply_homography(silhouettes, keypoints, matrices)
    if wild:
        # Synthetic walkers are rendered with clothes already.
        is_stored = (torch.arange(generator.walk_count, device=device) < stored_count).view(-1, 1, 1, 1)
        silhouettes = noise.add_clothes(silhouettes, generator, is_stored)
        if probability := recipe.segmenter_error_share:  # a share of 0 must not advance `generator`
            silhouettes = noise.merge_limbs(silhouettes, generator, probability)
            silhouettes = noise.damage_head(silhouettes, generator, probability / 2)
        silhouettes = noise.add_mask_errors(silhouettes, generator)

    has_all_keypoints = (
        batch.keypoints[..., 2].amax((1, 2)).all()
    )  # on the host, so a GPU is not synchronized
    if estimate_keypoints and (wild or not has_all_keypoints):
        lengths = [generator.frame_count] * generator.walk_count
        estimated = load_pose_estimator(str(device))(silhouettes.flatten(0, 1), lengths)
        use_estimate = keypoints[..., 2:].amax((1, 2), keepdim=True) == 0
        add_errors = wild and not recipe.exact_keypoints
        if add_errors:
            use_estimate |= generator.bernoulli(0.3).bool()
        keypoints = torch.where(use_estimate, estimated.view_as(keypoints), keypoints)
        if add_errors:
            keypoints = noise.add_keypoint_errors(keypoints, generator)
    return Clips(silhouettes, keypoints)
