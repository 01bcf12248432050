"""Walkers in camera coordinates: x right, y down, z forward."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaitcli.synthetic.body import Body, build_body
from gaitcli.synthetic.population import CapturePrior, sample_walkers
from gaitcli.synthetic.skeleton import Skeleton, compose_rotations, sample_skeleton

_CAMERA_AXES = np.array([1, -1, -1], np.float32)  # walker axes to those of a camera on the walker's right
_BODY_HEIGHT_METRES = 1.72
_HIP_HEIGHT = 0.53  # body heights
_WALKING_SPEED = 0.75  # body heights per second


class Scene(NamedTuple):
    """A `Skeleton` in camera coordinates and a `Body`, as tensors that are cheap to copy to a GPU."""

    origins: Tensor
    axes: Tensor
    bones: Tensor
    centres: Tensor
    radii: Tensor
    joint_bones: Tensor
    joints: Tensor

    def transform_points(self, bones: Tensor, points: Tensor) -> Tensor:
        """Map `points` [walks, n, 3], local to `bones` [n], to camera coordinates [walks, frames, n, 3]."""
        return self.origins[:, :, bones] + (points[:, None, :, :, None] * self.axes[:, :, bones]).sum(3)

    def transform_ellipsoids(self) -> tuple[Tensor, Tensor]:
        """Return centres [walks, frames, ellipsoids, 3] and semi-axes as rows [..., ellipsoids, 3, 3]."""
        semi_axes = self.radii[:, None, :, :, None] * self.axes[:, :, self.bones]
        return self.transform_points(self.bones, self.centres), semi_axes

    def project_keypoints(self) -> Tensor:
        """Return the keypoints [walks, frames, 17, 2], projected with a focal length of 1."""
        joints = self.transform_points(self.joint_bones, self.joints)
        return joints[..., :2] / joints[..., 2:]


def create_scene(
    skeleton: Skeleton, body: Body, heading: np.ndarray, pitch: np.ndarray, hips: np.ndarray
) -> Scene:
    """Transform walkers to camera coordinates.

    Args:
        skeleton: The walkers' poses.
        body: The walkers' geometry.
        heading: Walking direction in radians, [walks, frames or 1]. 0 is to the right of the image.
        pitch: Downward tilt of the camera in radians, [walks, frames or 1].
        hips: Position of the hips in camera coordinates, [walks, frames or 1, 3].
    """
    view = compose_rotations(("x", pitch), ("y", heading)) * _CAMERA_AXES
    origins = (skeleton.origins @ view + hips[:, :, None]).astype(np.float32)
    axes = (skeleton.axes.reshape(*origins.shape[:2], -1, 3) @ view).reshape(skeleton.axes.shape)
    arrays = origins, axes, body.bones, body.centres, body.radii, body.joint_bones, body.joints
    return Scene(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


def sample_door_views(
    seconds: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample frontal and rear views at a mean distance of 2.4 to 8 m, from a camera 2 to 3 m high.

    Args:
        seconds: Frame times, [walks, frames]. The distance, and so the perspective, changes with them.
        rng: Source of the variation between walks.

    Returns:
        The `heading`, `pitch` and `hips` arguments of `create_scene`.
    """
    shape = (len(seconds), 1)
    heading = np.pi * (rng.integers(2, size=shape) - 0.5) + rng.normal(0, 0.3, shape)
    height_above_hips = rng.uniform(2, 3, shape) / _BODY_HEIGHT_METRES - _HIP_HEIGHT
    mean_distance = np.exp(rng.uniform(np.log(2.4), np.log(8), shape)) / _BODY_HEIGHT_METRES
    pitch = np.arctan2(height_above_hips, mean_distance) + rng.normal(0, 0.1, shape)
    displacement = (_WALKING_SPEED * (seconds - seconds.mean(axis=1, keepdims=True))).clip(-0.6, 0.6)
    distance = mean_distance + displacement * np.sin(heading)
    x = rng.normal(0, 0.12, shape) * mean_distance + displacement * np.cos(heading)
    y = height_above_hips * np.cos(pitch) - distance * np.sin(pitch)
    z = height_above_hips * np.sin(pitch) + distance * np.cos(pitch)
    return heading, pitch, np.stack([x, y, z], axis=2)


def sample_scene(
    people: Sequence[int],
    seconds: np.ndarray,
    rng: np.random.Generator,
    prior: CapturePrior | None = None,
    door_view_share: float = 0.0,
) -> Scene:
    """Sample one walk per person, each with its own clothing and camera.

    Args:
        people: Non-negative person IDs.
        seconds: Frame times, [walks, frames].
        rng: Source of the variation between walks.
        prior: Captured people on which the walkers are conditioned, or None.
        door_view_share: Probability that a walk's camera comes from `sample_door_views`.
    """
    walkers = sample_walkers(people, rng, prior)
    shape = (len(people), 1)
    side_view = np.pi * rng.integers(2, size=shape) + rng.normal(0, 0.3, shape)
    heading = np.where(rng.random(shape) < 0.25, side_view, rng.uniform(0, 2 * np.pi, shape))
    turn_rate = rng.normal(0, 0.15, shape) * np.where(rng.random(shape) < 0.1, 4, 1)  # rad/s
    elevated = rng.random(shape) < 0.15
    pitch = np.radians(np.where(elevated, rng.uniform(15, 50, shape), rng.normal(7, 6, shape)))
    distance = np.exp(rng.uniform(np.log(1.8), np.log(9), shape))  # body heights
    off_centre = rng.normal(0, 0.12, shape)
    hips = np.stack([off_centre * distance, np.zeros(shape), distance], axis=2)
    if door_view_share:  # a share of 0 must not advance `rng`, or seeded runs would change
        is_door_view = rng.random(shape) < door_view_share
        door_heading, door_pitch, door_hips = sample_door_views(seconds, rng)
        heading = np.where(is_door_view, door_heading, heading)
        pitch = np.where(is_door_view, door_pitch, pitch)
        hips = np.where(is_door_view[..., None], door_hips, hips)
    skeleton = sample_skeleton(walkers, seconds, rng)
    return create_scene(skeleton, build_body(walkers), heading + turn_rate * seconds, pitch, hips)
