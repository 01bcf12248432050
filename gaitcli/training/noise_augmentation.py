"""Augmentation that simulates clothing and the errors of segmenters and pose models.

Clips are [walks, frames, 64, 44], from 0 to 1. Keypoints are [walks, frames, 17, 3].
"""

import json
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from gaitcli.models.silhouette_pose import mirror_joints
from gaitcli.training.generator import ClipGenerator
from gaitcli.walk import JOINT_COUNT

SIDE_VIEW_NOSE_OFFSET = 3.5  # horizontal distance from the ears to the nose in a side view, in pixels


def _get_pixel_grid(clips: Tensor) -> tuple[Tensor, Tensor]:
    height, width = clips.shape[2:]
    return torch.arange(height, device=clips.device)[:, None], torch.arange(width, device=clips.device)


def _draw_band(rows: Tensor, top: Tensor | float, bottom: Tensor | float) -> Tensor:
    return ((rows - top) / 3).clamp(0, 1) * (bottom - rows).clamp(0, 1)


def _draw_ellipse(clips: Tensor, x: Tensor, y: Tensor, half_width: Tensor, half_height: Tensor) -> Tensor:
    rows, columns = _get_pixel_grid(clips)
    return (3 - 3 * ((columns - x) / half_width) ** 2 - 3 * ((rows - y) / half_height) ** 2).clamp(0, 1)


def _create_blur_matrix(size: int, sigma: Tensor) -> Tensor:
    """Return a 1D Gaussian blur over `size` pixels as a matrix, one for each walk's `sigma`."""
    positions = torch.arange(size, device=sigma.device)
    weights = torch.exp(-((positions[:, None] - positions) ** 2) / (2 * sigma**2))
    return weights / weights.sum(-1, keepdim=True)


def _blur_horizontally(clips: Tensor, sigma: Tensor) -> Tensor:
    return (clips.flatten(1, 2) @ _create_blur_matrix(clips.shape[3], sigma)[:, 0].mT).view_as(clips)


def add_clothes(clips: Tensor, generator: ClipGenerator, enabled: Tensor) -> Tensor:
    """Add jackets, long coats, wide trousers and bags to `clips` where `enabled` [walks, 1, 1, 1] is 1."""
    rows, columns = _get_pixel_grid(clips)
    widened = (_blur_horizontally(clips, generator.uniform(0.6, 1.7)) * 6 - 0.8).clamp(0, 1)
    uniform, bernoulli = generator.uniform, generator.bernoulli
    jacket = bernoulli(0.3) * _draw_band(rows, uniform(8, 12), uniform(31, 42))
    trousers = bernoulli(0.1) * _draw_band(rows, uniform(30, 45), uniform(58, 62))
    clips = torch.maximum(clips, widened * (enabled * torch.maximum(jacket, trousers)))

    # A long coat fills each row between its leftmost and rightmost foreground pixels.
    prefix_sum = (columns[:, None] <= columns).float()
    filled = torch.minimum(clips @ prefix_sum, clips @ prefix_sum.T).clamp(max=1)
    coat = enabled * bernoulli(0.12) * _draw_band(rows, 33, uniform(39, 51))
    clips = torch.maximum(clips, filled * coat)

    x, y = uniform(14, 29) + generator.normal(0.3, per_frame=True), uniform(17, 44)
    bag = _draw_ellipse(clips, x, y, uniform(3, 6.5), uniform(4, 8))
    return torch.maximum(clips, bag * (enabled * bernoulli(0.15)))


def merge_limbs(clips: Tensor, generator: ClipGenerator, probability: float) -> Tensor:
    """With `probability` per walk, fill gaps of up to 5 pixels beside the arms or between the legs."""
    rows, _ = _get_pixel_grid(clips)
    uniform, bernoulli = generator.uniform, generator.bernoulli
    sigma = uniform(0.8, 2.4)
    dilated = ((_blur_horizontally(clips, sigma) - 0.16) * 6 + 0.5).clamp(0, 1)
    closed = ((_blur_horizontally(dilated, sigma) - 0.84) * 6 + 0.5).clamp(0, 1)
    arms = bernoulli(0.8) * (rows < 38)
    legs = bernoulli(0.8) * _draw_band(rows, 30, uniform(48, 72))
    is_merged = bernoulli(probability) * (uniform(0, 1, per_frame=True) < uniform(0.5, 2))
    return torch.maximum(clips, closed * (is_merged * torch.maximum(arms, legs)))


def damage_head(clips: Tensor, generator: ClipGenerator, probability: float) -> Tensor:
    """With `probability` per walk, erase one ellipse from the head and add another, in some or all frames."""
    uniform, normal = generator.uniform, generator.normal

    def sample_region() -> Tensor:
        x = 21.5 + normal(3) + normal(0.6, per_frame=True)
        y = uniform(-1, 7) + normal(0.5, per_frame=True)
        is_present = generator.bernoulli(0.65) * (uniform(0, 1, per_frame=True) < uniform(0.2, 1.6))
        return is_present * _draw_ellipse(clips, x, y, uniform(2, 6), uniform(1.5, 4))

    is_damaged = generator.bernoulli(probability)
    return torch.maximum(clips * (1 - is_damaged * sample_region()), is_damaged * sample_region())


def add_mask_errors(clips: Tensor, generator: ClipGenerator) -> Tensor:
    """Smooth, erode, dilate and jitter the edges of `clips`, then add shadows, holes and occlusion."""
    size = tuple(clips.shape[2:])
    rows, _ = _get_pixel_grid(clips)
    sigma = generator.uniform(0.45, 1.25)
    blurred = _create_blur_matrix(size[0], sigma) @ _blur_horizontally(clips, sigma)
    threshold = 0.5 + generator.normal(0.09) + 0.05 * generator.smooth_noise((6, 3), size)
    threshold = threshold + generator.uniform(0, 0.12) * generator.smooth_noise((12, 8), size, per_frame=True)
    sharpness = 3 * torch.exp(generator.uniform(0, 1.5) ** 2)  # from a one-pixel soft edge to a binary one
    clips = ((blurred - threshold.clamp(0.17, 0.83)) * sharpness + 0.5).clamp(0, 1)

    x = generator.uniform(14, 30) + generator.normal(2, per_frame=True)
    y = generator.uniform(61, 64)
    shadow = _draw_ellipse(clips, x, y, generator.uniform(4, 12, True), generator.uniform(1, 2.5, True))
    clips = torch.maximum(clips, shadow * generator.bernoulli(0.08))

    noise = generator.smooth_noise((14, 10), size, per_frame=True)
    holes = ((noise - generator.uniform(1.2, 2.2)) * 5).clamp(0, 1)
    top = generator.uniform(0, 60)
    is_occluded = generator.bernoulli(0.1) * generator.bernoulli(0.6, per_frame=True)
    occlusion = is_occluded * _draw_band(rows, top, top + generator.uniform(4, 14))
    return clips * (1 - holes * generator.bernoulli(0.15)) * (1 - occlusion)


def add_keypoint_errors(keypoints: Tensor, generator: ClipGenerator) -> Tensor:
    """Add a constant offset, jitter, missed joints and left-right swaps to `keypoints`."""
    offset = generator.normal(0.7, False, JOINT_COUNT, 2)
    jitter = generator.uniform(0, 1) * generator.normal(0.9, True, JOINT_COUNT, 2)
    detected = 1 - generator.bernoulli(0.3) * generator.bernoulli(0.08, per_frame=True, height=JOINT_COUNT)
    keypoints = torch.cat([keypoints[..., :2] + offset + jitter, keypoints[..., 2:] * detected], dim=-1)
    clip_swapped = generator.bernoulli(0.25)
    swapped = clip_swapped != generator.bernoulli(0.4) * generator.bernoulli(0.15, per_frame=True)
    return torch.where(swapped, mirror_joints(keypoints), keypoints)


@cache
def _load_error_statistics(device: torch.device) -> dict[str, Tensor]:
    entries = json.loads(Path(__file__).with_name("pose_errors.json").read_text(encoding="utf-8"))
    return {name: torch.tensor(value, device=device) for name, value in entries.items()}


def add_blazepose_errors(keypoints: Tensor, generator: ClipGenerator) -> tuple[Tensor, Tensor]:
    """Add to exact `keypoints` the errors of BlazePose that `pose_errors.json` records.

    Returns:
        The keypoints with errors, and the exact joints [walks, frames, 17, 2] with the same alignment noise.
    """
    errors, positions = _load_error_statistics(keypoints.device), keypoints[..., :2]
    x = positions[..., :1]
    nose_offset = (x[:, :, :1] - x[:, :, 3:5].mean(2, keepdim=True)).mean(1, keepdim=True)
    facing = (nose_offset / SIDE_VIEW_NOSE_OFFSET).clamp(-1, 1)  # 1 is to the right

    def get_statistic(name: str) -> Tensor:
        return torch.lerp(mirror_joints(errors[name]), errors[name], (1 + facing) / 2)

    def sample_drift(joint_count: int) -> Tensor:
        """Sample unit-variance AR(1) noise with the measured frame-to-frame correlation."""
        times = torch.arange(generator.frame_count, device=keypoints.device)
        weights = errors["persistence"] ** (times[:, None] - times).abs() * (times[:, None] >= times)
        noise = generator.normal(1, True, joint_count, 2)
        return (weights / weights.norm(dim=1, keepdim=True) @ noise.flatten(2)).view_as(noise)

    def correlate_head(noise: Tensor) -> Tensor:
        return torch.cat([0.9 * noise[:, :, :1] + 0.4 * noise[:, :, 1:6], noise[:, :, 6:]], dim=2)

    # Part of the measured per-walk offset depends on the body and is not random, so it is scaled down.
    offset = correlate_head(generator.normal(1, False, JOINT_COUNT + 1, 2)) * generator.uniform(0.3, 1)
    jitter = correlate_head(sample_drift(JOINT_COUNT + 1))
    positions = positions + get_statistic("bias") * torch.cat([facing, torch.ones_like(facing)], dim=3)
    positions = positions + get_statistic("habit") * offset
    positions = positions + get_statistic("jitter") * jitter * generator.uniform(0.4, 1.3)

    swap_score = (sample_drift(1) + generator.normal(1)) / 2**0.5
    swapped = swap_score < torch.special.ndtri(errors["swapped"])
    upper_body, legs = swapped[..., 1:].expand(-1, -1, 11, -1), swapped[..., :1].expand(-1, -1, 6, -1)
    positions = torch.where(torch.cat([upper_body, legs], dim=2), mirror_joints(positions), positions)

    # Alignment adds scale and position noise, because shadows and leg swing change the mask.
    centre = positions.new_tensor([22, 32])
    size = 1 + generator.normal(0.015, False, 1, 2) + 0.008 * sample_drift(1)[..., :1]
    shift, drift = generator.normal(0.7, False, 1, 2), 0.4 * sample_drift(1)
    noisy, exact = (
        centre + (joints - centre) * size + shift + drift for joints in (positions, keypoints[..., :2])
    )
    return torch.cat([noisy, keypoints[..., 2:]], dim=3), exact
