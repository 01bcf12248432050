"""RGB rendering of a synthetic walker, with enough shading and texture for real detectors and segmenters."""

from collections.abc import Iterator

import cv2
import numpy as np

from gaitcli.synthetic.body import build_body
from gaitcli.synthetic.population import Walkers
from gaitcli.synthetic.scene import create_scene
from gaitcli.synthetic.skeleton import Bone, sample_skeleton
from gaitcli.walk import FPS

_LIGHT_DIRECTION = np.array([-0.4, -0.65, -0.65], np.float32)  # toward the light, in camera coordinates
_PITCH = np.radians(5)
_DISTANCE = 4.0  # body heights
_BODY_FRACTION = 0.6  # of the image height


def _render_background(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Return a textured wall and floor, float32 RGB [height, width, 3]."""
    horizon = int(height * 0.62)
    image = np.empty((height, width, 3), np.float32)
    image[:horizon], image[horizon:] = rng.uniform(165, 205, 3), rng.uniform(125, 145, 3)
    for cell, strength in (60, 8), (16, 5), (4, 3):
        noise = rng.normal(0, strength, (height // cell + 1, width // cell + 1)).astype(np.float32)
        image += cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]
    image[horizon - 4 : horizon] *= 0.7
    return image


def _draw_ellipsoids(
    image: np.ndarray, centres: np.ndarray, semi_axes: np.ndarray, colours: np.ndarray
) -> None:
    """Draw ellipsoids into `image` with a depth buffer and diffuse shading. Coordinates are in pixels."""
    depth_buffer = np.full(image.shape[:2], np.inf, np.float32)
    extents = np.linalg.norm(semi_axes, axis=1)[:, :2]
    lows = (centres[:, :2] - extents).clip(0).astype(int)
    highs = np.ceil(centres[:, :2] + extents).clip(0, image.shape[1::-1]).astype(int)
    for centre, axes, colour, low, high in zip(centres, semi_axes, colours, lows, highs, strict=True):
        if not axes.any() or (low >= high).any():
            continue
        quadric = np.linalg.inv(axes.T @ axes)
        window = np.s_[low[1] : high[1], low[0] : high[0]]
        y, x = np.mgrid[window].astype(np.float32) - centre[1::-1, None, None]
        b = quadric[0, 2] * x + quadric[1, 2] * y
        c = quadric[0, 0] * x * x + 2 * quadric[0, 1] * x * y + quadric[1, 1] * y * y - 1
        discriminant = b * b - quadric[2, 2] * c
        z = (-b - np.sqrt(discriminant.clip(0))) / quadric[2, 2]
        visible = (discriminant > 0) & (z + centre[2] < depth_buffer[window])
        normals = np.stack([x[visible], y[visible], z[visible]], axis=1) @ quadric
        light = (normals @ _LIGHT_DIRECTION / np.linalg.norm(normals, axis=1)).clip(0)
        image[window][visible] = colour * (0.45 + 0.7 * light[:, None])
        depth_buffer[window][visible] = z[visible] + centre[2]


def render_footage(
    walker: Walkers,
    rng: np.random.Generator,
    *,
    seconds: float,
    heading: float,
    size: tuple[int, int],
    fps: int = FPS,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Render one walker crossing the image.

    Args:
        walker: Parameters of a single walk.
        rng: Source of the gait phase, colours, background and sensor noise.
        seconds: Duration.
        heading: Walking direction in radians. 0 is to the right of the image.
        size: Image width and height in pixels.
        fps: Frame rate.

    Yields:
        Each frame as uint8 RGB [height, width, 3], and its keypoints [17, 2] in pixels.
    """
    width, height = size
    times = np.arange(round(seconds * fps))[None] / fps
    skeleton, body = sample_skeleton(walker, times, rng), build_body(walker, detail=3)

    ankles = skeleton.origins[0, :, Bone.FOOT : Bone.FOOT + 2]
    speed = 2 * np.ptp(ankles[:, 0, 0]) * walker["cadence"][0]  # body heights per second
    travelled = speed * (times[0] - seconds / 2)
    hip_height = cv2.GaussianBlur(-ankles[..., 1].min(1), (1, 0), 0, sigmaY=1.5).ravel()
    depth = travelled * np.sin(heading)
    hips = [travelled * np.cos(heading), 0.47 - hip_height - depth * np.sin(_PITCH), _DISTANCE + depth]
    angles = np.full((1, 1), heading), np.full((1, 1), _PITCH)
    scene = create_scene(skeleton, body, *angles, np.stack(hips, 1)[None])

    palette = {
        "skin": np.array([225, 172, 142]) * rng.uniform(0.7, 1),
        "hair": np.array([52, 38, 28]),
        "top": rng.permutation([40, 70, 160]),
        "trousers": np.array([45, 55, 85]),
        "shoes": np.array([35, 30, 30]),
        "bag": np.array([110, 70, 40]),
    }
    colours = np.array([palette[name] for name in body.materials]) * rng.normal(1, 0.04, (len(body.bones), 1))
    background = _render_background(rng, 2 * width, 2 * height)  # 2x supersampling
    focal = 2 * height * _BODY_FRACTION * _DISTANCE
    geometry = (*scene.transform_ellipsoids(), scene.project_keypoints())
    for centres, semi_axes, joints in zip(*(tensor[0].numpy() for tensor in geometry), strict=True):
        scale = focal / centres[:, 2:]
        pixels = centres * np.hstack([scale, scale, np.full_like(scale, focal / _DISTANCE)]) + (*size, 0)
        image = background.copy()
        _draw_ellipsoids(image, pixels.astype(np.float32), semi_axes * scale[:, None], colours)
        image = cv2.resize(cv2.GaussianBlur(image, (0, 0), 1), size, interpolation=cv2.INTER_AREA)
        image = (image + rng.normal(0, 1.5, (height, width, 1))).clip(0, 255).astype(np.uint8)
        yield image, (joints * focal + size) / 2
