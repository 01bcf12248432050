"""Geometric augmentation, applied jointly to silhouettes and keypoints.

A homography maps output to input coordinates, both normalized to -1..1 about the image centre.
A warped copy is a new identity derived from a real person by a fixed change of proportions, posture and pace.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gaitcli.models.silhouette_pose import mirror_joints
from gaitcli.training.generator import ClipGenerator
from gaitcli.walk import CROP_MARGIN, SILHOUETTE_SIZE

_HALF_SIZE = SILHOUETTE_SIZE / 2
_CENTRE = _HALF_SIZE - 0.5

# Standard deviations between warped copies: heights and leans in half body heights, the rest in log units.
_HEIGHTS, _WIDTHS, _LEANS, _PACE = (0.035, 0.02), (0.05, 0.05, 0.04), (0.02, 0.012), (0.06,)
_WARP_STDS = np.array([*_HEIGHTS, *_WIDTHS, *_LEANS, *_PACE], np.float32)
WARP_SIZE = len(_WARP_STDS)  # parameters per warp


def _stack_matrix(rows: list[list[Tensor | float]]) -> Tensor:
    """Broadcast `rows` of constants and `ClipGenerator` samples to [walks, frames or 1, 3, 3]."""
    entries = [entry for row in rows for entry in row]
    zeros = torch.zeros_like(torch.broadcast_tensors(*filter(torch.is_tensor, entries))[0])
    return torch.cat([entry + zeros for entry in entries], dim=3).view(*zeros.shape[:2], 3, 3)


def _create_rotation(angle: Tensor, mirror: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    return _stack_matrix([[mirror * cos, -mirror * sin, 0], [sin, cos, 0], [0, 0, 1]])


def sample_paper_homography(generator: ClipGenerator) -> Tensor:
    """Sample HiH's perspective, flip and rotation, each with probability 0.2: [walks, 1, 3, 3]."""
    skewed = generator.bernoulli(0.2)
    top_left, top_right, bottom_left, bottom_right = (
        1 - skewed * generator.uniform(0, CROP_MARGIN / _HALF_SIZE) for _ in range(4)
    )
    # Half widths of the top and bottom edges of the source quadrilateral.
    top, bottom = (top_left + top_right) / 2, (bottom_left + bottom_right) / 2
    top_centre, bottom_centre = (top_right - top_left) / 2, (bottom_right - bottom_left) / 2
    tilt = (top - bottom) / (top + bottom)
    top_centre, bottom_centre = top_centre * (1 - tilt), bottom_centre * (1 + tilt)
    first_row = bottom * (1 + tilt), (bottom_centre - top_centre) / 2, (bottom_centre + top_centre) / 2
    perspective = _stack_matrix([[*first_row], [0, 1, tilt], [0, tilt, 1]])
    angle = generator.bernoulli(0.2) * generator.uniform(-1, 1) * math.radians(10)
    return perspective @ _create_rotation(angle, 1 - 2 * generator.bernoulli(0.2))


def sample_wild_homography(generator: ClipGenerator) -> Tensor:
    """Sample a flip, camera roll and tilt, and per-frame alignment jitter: [walks, frames, 3, 3]."""
    width = 1 + generator.normal(0.035)
    tilt = generator.bernoulli(0.5) * generator.normal(0.04)
    shear, shift = generator.normal(0.015), generator.normal(0.012)
    camera = _stack_matrix([[width, shear, shift], [0, 1, tilt], [0, tilt, 1]])
    # A mask that lacks the head or feet, or includes a shadow, makes alignment rescale the body.
    jitter = generator.uniform(0, 1) ** 2
    head_crop = generator.bernoulli(0.05) * generator.bernoulli(0.3, per_frame=True)
    head_crop = head_crop * generator.uniform(0, 0.25, per_frame=True)
    top = head_crop - 1 + generator.normal(0.008) + jitter * generator.normal(0.012, per_frame=True)
    feet_crop = generator.bernoulli(0.15) * generator.bernoulli(0.3, per_frame=True)
    feet_crop = feet_crop * generator.uniform(0, 0.14, per_frame=True)
    bottom = 1 + generator.normal(0.015) + jitter * generator.normal(0.02, per_frame=True) - feet_crop
    scale = (bottom - top) / 2
    x_offset = jitter * generator.normal(0.015, per_frame=True)
    alignment = _stack_matrix([[scale, 0, x_offset], [0, scale, (bottom + top) / 2], [0, 0, 1]])
    angle = generator.normal(math.radians(1.5)) * (1 + 2 * generator.bernoulli(0.15))
    return alignment @ camera @ _create_rotation(angle, 1 - 2 * generator.bernoulli(0.5))


def _project_points(matrices: Tensor, x: Tensor, y: Tensor) -> Tensor:
    u, v, w = (
        row[..., :1, None] * x + (row[..., 1:2, None] * y + row[..., 2:, None]) for row in matrices.unbind(2)
    )
    return torch.stack([u / w, v / w], dim=-1)


def crop_clips(silhouettes: Tensor, keypoints: Tensor) -> tuple[Tensor, Tensor]:
    """Crop `silhouettes` from 64x64 to the network's 64x44, and shift `keypoints` to match."""
    shifted = torch.cat([keypoints[..., :1] - CROP_MARGIN, keypoints[..., 1:]], dim=-1)
    return silhouettes[..., CROP_MARGIN:-CROP_MARGIN], shifted


def apply_homography(silhouettes: Tensor, keypoints: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Transform clips and crop them to 64x44.

    Args:
        silhouettes: [walks, frames, 64, 64].
        keypoints: [walks, frames, 17, 3].
        matrices: Homographies, [walks, frames or 1, 3, 3].

    Returns:
        The silhouettes and keypoints. A reflection also swaps the left and right joints.
    """
    pixels = (torch.arange(SILHOUETTE_SIZE, device=matrices.device) - _CENTRE) / _HALF_SIZE
    grid = _project_points(matrices, pixels[CROP_MARGIN:-CROP_MARGIN], pixels[:, None]).flatten(0, 1)
    # Frames that share a grid are treated as channels.
    images = silhouettes.reshape(len(grid), -1, SILHOUETTE_SIZE, SILHOUETTE_SIZE)
    transformed = functional.grid_sample(images, grid, align_corners=False).view(*silhouettes.shape[:3], -1)

    # The adjugate is the inverse up to a scale, which a homography ignores.
    adjugate = torch.linalg.cross(matrices.roll(-1, 2), matrices.roll(-2, 2)).mT
    x, y = ((keypoints[..., None, :2] - _CENTRE) / _HALF_SIZE).unbind(-1)
    positions = _project_points(adjugate, x, y)[:, :, :, 0] * _HALF_SIZE + _CENTRE
    joints = torch.cat([positions, keypoints[..., 2:]], dim=-1)
    joints[..., 0] -= CROP_MARGIN
    return transformed, torch.where(matrices[..., :1, :1] < 0, mirror_joints(joints), joints)


def sample_warp_parameters(labels: np.ndarray) -> np.ndarray:
    """Return warp parameters [labels, WARP_SIZE], seeded by each of the class `labels`."""
    generators = (np.random.default_rng([0xC0B1, label]) for label in labels)
    samples = [rng.standard_normal(WARP_SIZE, np.float32) for rng in generators]
    return np.reshape(samples, (-1, WARP_SIZE)).astype(np.float32) * _WARP_STDS


def get_speed_factors(parameters: np.ndarray) -> np.ndarray:
    """Return the source frames per output frame, [walks, 1], of the warp `parameters`."""
    return np.exp(parameters[:, -1:])


def _map_rows(parameters: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source row, horizontal scale and shift of each normalized output row `y` [walks, n]."""
    p, angle = parameters[:, :, None].unbind(1), (y + 1) * torch.pi / 2
    source = y + p[0] * angle.sin() + p[1] * (2 * angle).sin()
    scale = torch.exp(p[2] + p[3] * angle.cos() + p[4] * (2 * angle).cos())
    return source, scale, p[5] * angle.cos() + p[6] * (2 * angle).cos()


def warp_clips(silhouettes: Tensor, keypoints: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return warped copies of `silhouettes` [walks, frames, 64, 64] and `keypoints` [walks, frames, 17, 3].

    `parameters` is [walks, WARP_SIZE]. Zeros give the identity warp.
    """
    pixels = (torch.arange(SILHOUETTE_SIZE, device=parameters.device) + 0.5) * 2 / SILHOUETTE_SIZE - 1
    row_mapping = _map_rows(parameters, pixels.expand(len(parameters), -1))
    rows, scale, shift = (values[..., None] for values in row_mapping)
    grid = torch.stack([pixels * scale + shift, rows.expand(-1, -1, SILHOUETTE_SIZE)], dim=-1)

    x, source_y = ((keypoints[..., :2] + 0.5) * 2 / SILHOUETTE_SIZE - 1).flatten(1, 2).unbind(-1)
    y = source_y
    for _ in range(4):  # fixed-point iteration, which converges quickly because the displacement is small
        y = y + source_y - _map_rows(parameters, y)[0]
    _, scale, shift = _map_rows(parameters, y)
    transformed = torch.stack([(x - shift) / scale, y], dim=-1).view_as(keypoints[..., :2])
    keypoints = torch.cat([(transformed + 1) * SILHOUETTE_SIZE / 2 - 0.5, keypoints[..., 2:]], dim=-1)
    return functional.grid_sample(silhouettes, grid, align_corners=False), keypoints
