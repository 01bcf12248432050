"""Tensor-based rendering of a scene to aligned silhouettes and exact keypoints, on the training device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gaitcli.synthetic.scene import Scene, sample_scene
from gaitcli.synthetic.skeleton import Bone
from gaitcli.walk import FPS, SILHOUETTE_SIZE, Walk

_RENDER_SIZE = 2 * SILHOUETTE_SIZE  # 2x supersampling, for anti-aliased edges
FIRST_HELD_OUT_ID = 2_000_000  # no shipped model was trained on person IDs from this value up


def render_silhouettes(scene: Scene) -> tuple[Tensor, Tensor]:
    """Render `scene` to aligned silhouettes [walks, frames, 64, 64] and keypoints [walks, frames, 17, 3].

    Silhouette values are from 0 to 1.
    """
    centres, semi_axes = scene.transform_ellipsoids()
    depth = centres[..., 2:]
    centre = centres[..., :2] / depth
    # Each ellipsoid is small, so it projects to an ellipse: p' inverse([[xx, xy], [xy, yy]]) p = 1.
    u, v = ((semi_axes[..., :2] - centre[..., None, :] * semi_axes[..., 2:]) / depth[..., None]).unbind(-1)
    xx, xy, yy = (u * u).sum(-1), (u * v).sum(-1), (v * v).sum(-1).clamp(min=1e-20)
    x, y = centre.unbind(-1)

    worn = xx > 0
    top = (y - yy.sqrt()).where(worn, torch.inf).amin(2, keepdim=True)
    bottom = (y + yy.sqrt()).where(worn, -torch.inf).amax(2, keepdim=True)
    scale = _RENDER_SIZE / (bottom - top)
    left = x[..., :1] - _RENDER_SIZE / 2 / scale

    # Scanline fill: a row intersects an ellipse in one span, recorded as +1 at its start and -1 at its end.
    rows = torch.arange(_RENDER_SIZE, device=x.device)[:, None] + 0.5
    dy = rows - ((y - top) * scale)[:, :, None]  # [walks, frames, rows, ellipsoids]
    centre_x = torch.addcmul(((x - left) * scale)[:, :, None], (xy / yy)[:, :, None], dy)
    max_square = (xx - xy * xy / yy).clamp(min=0) * scale**2
    half_span = torch.addcmul(max_square[:, :, None], (-max_square / yy / scale**2)[:, :, None], dy.square_())
    half_span = half_span.clamp_(min=0).sqrt_()
    # Column-major layout, because a GPU computes cumulative sums slowly along the last axis.
    edges = torch.zeros(*centre_x.shape[:2], _RENDER_SIZE + 1, _RENDER_SIZE, device=x.device).mT
    for edge, change in (centre_x - half_span, 1.0), (centre_x + half_span, -1.0):
        edge_columns = edge.round_().clamp_(0, _RENDER_SIZE).long()
        edges.scatter_add_(3, edge_columns, x.new_full((), change).expand_as(edge))
    mask = (edges.mT.cumsum(2)[:, :, :_RENDER_SIZE] > 0.5).float().mT

    mass = mask.sum(2).cumsum(2)
    shift = (mass <= mass[..., -1:] / 2).sum(2, keepdim=True) - (_RENDER_SIZE // 2 + 1)
    columns = (torch.arange(_RENDER_SIZE, device=x.device) + shift) % _RENDER_SIZE
    silhouettes = functional.avg_pool2d(mask.gather(3, columns[:, :, None].expand_as(mask)), 2)

    joint_x, joint_y = scene.project_keypoints().unbind(-1)
    pixels = [((joint_x - left) * scale - shift) / 2 - 0.5, (joint_y - top) * scale / 2 - 0.5]
    return silhouettes, torch.stack([*pixels, torch.ones_like(joint_x)], dim=-1)


def render_keypoints(scene: Scene) -> Tensor:
    """Return the keypoints of `render_silhouettes(scene)` to within about a pixel, without rasterizing."""
    # The head and feet determine the top and bottom of the silhouette.
    mask = torch.isin(scene.bones, scene.bones.new_tensor([Bone.HEAD, Bone.FOOT, Bone.FOOT + 1]))
    subset = scene._replace(
        bones=scene.bones[mask], centres=scene.centres[:, mask], radii=scene.radii[:, mask]
    )
    centres, semi_axes = subset.transform_ellipsoids()
    rows, extents = centres[..., 1] / centres[..., 2], semi_axes[..., 1].norm(dim=3) / centres[..., 2]
    rows = rows.where(extents > 0, rows[..., :1])  # ignore items that are not worn
    top, bottom = (rows - extents).amin(2, keepdim=True), (rows + extents).amax(2, keepdim=True)
    x, y = scene.project_keypoints().unbind(-1)
    scale, centre_x = SILHOUETTE_SIZE / (bottom - top), x[..., [5, 6, 11, 12]].mean(2, keepdim=True)
    pixels = [(x - centre_x) * scale + SILHOUETTE_SIZE / 2, (y - top) * scale - 0.5]
    return torch.stack([*pixels, torch.ones_like(x)], dim=-1)


def generate_synthetic_walks(people: Sequence[int], frames: int, seed: int = 0) -> list[Walk]:
    """Render one walk per person, each with its own clothing and camera.

    Args:
        people: Non-negative person IDs. They are offset so that no shipped model was trained on them.
        frames: Frame count of each walk.
        seed: Seed of the variation between walks.
    """
    seconds = np.tile(np.arange(frames) / FPS, (len(people), 1))
    person_ids = [FIRST_HELD_OUT_ID + person for person in people]
    scene = sample_scene(person_ids, seconds, np.random.default_rng(seed))
    silhouettes, keypoints = render_silhouettes(scene)
    masks = (silhouettes.numpy() * 255).astype(np.uint8)
    return [Walk(*walk) for walk in zip(masks, keypoints.numpy(), strict=True)]
