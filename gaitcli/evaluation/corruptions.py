"""Synthetic silhouette corruptions. Impostor scores rise when enrolment and probe have the same one."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from gaitcli.evaluation.recordings import Corruption
from gaitcli.perception.silhouettes.masks import clean_mask

# Each silhouette is scaled to BODY_HEIGHT and placed on a WIDTH x HEIGHT canvas, starting at row BODY_TOP.
WIDTH, HEIGHT, BODY_TOP, BODY_HEIGHT = 256, 208, 40, 128
BODY_BOTTOM, CENTRE_X = BODY_TOP + BODY_HEIGHT, WIDTH // 2
MAX_SOURCE_FRAMES = 75


def _map_masks(transform: Callable[[np.ndarray], np.ndarray], speed: float = 1.0) -> Corruption:
    """Return a corruption that resamples a walk at `speed` and applies `transform` to each canvas."""

    def iter_masks(silhouettes: np.ndarray) -> Iterator[np.ndarray]:
        padding = ((BODY_TOP, HEIGHT - BODY_BOTTOM), ((WIDTH - BODY_HEIGHT) // 2,) * 2)
        for index in np.arange(0, min(len(silhouettes), MAX_SOURCE_FRAMES), speed).astype(int):
            resized = cv2.resize(silhouettes[index], (BODY_HEIGHT, BODY_HEIGHT))
            body = cv2.threshold(resized, 127, 255, cv2.THRESH_BINARY)[1]
            yield clean_mask(transform(np.pad(body, padding)))

    return iter_masks


def _change_speed(speed: float) -> Corruption:
    return _map_masks(lambda mask: mask, speed)


def _scale_width(factor: float) -> Corruption:
    return _map_masks(lambda mask: cv2.resize(mask, None, fx=factor, fy=1, interpolation=cv2.INTER_NEAREST))


def _erase_rows(top: float, bottom: float) -> Corruption:
    """Erase the rows from `top` to `bottom`, which are fractions of the body height."""
    rows = (np.arange(HEIGHT)[:, None] - BODY_TOP) / BODY_HEIGHT
    return _map_masks(lambda mask: mask * ((rows < top) | (rows >= bottom)))


def _add_ellipse(x: int, y: int, half_width: int, half_height: int) -> Corruption:
    """Add a filled ellipse whose centre is (`x`, `y`) pixels from the top of the head."""
    centre, semi_axes = (CENTRE_X + x, BODY_TOP + y), (half_width, half_height)
    return _map_masks(lambda mask: cv2.ellipse(mask, centre, semi_axes, 0, 0, 360, [255], -1))


def _warp_perspective(x_shifts: list[int]) -> Corruption:
    """Shift the corners of the body's box by `x_shifts` pixels, clockwise from the top left."""
    left, right = CENTRE_X - 32, CENTRE_X + 32
    box = np.array(
        [[left, BODY_TOP], [right, BODY_TOP], [right, BODY_BOTTOM], [left, BODY_BOTTOM]], np.float32
    )
    matrix = cv2.getPerspectiveTransform(box, box + np.array([[shift, 0] for shift in x_shifts], np.float32))
    return _map_masks(
        lambda mask: cv2.warpPerspective(mask, matrix, (WIDTH, HEIGHT), flags=cv2.INTER_NEAREST)
    )


def _add_reflection(mask: np.ndarray) -> np.ndarray:
    mask[BODY_BOTTOM:][:24] = mask[:BODY_BOTTOM][::-1][:24]
    return mask


def _pixelate_mask(mask: np.ndarray) -> np.ndarray:
    coarse = cv2.resize(mask, (WIDTH // 8, HEIGHT // 8), interpolation=cv2.INTER_AREA) > 127
    return np.kron(coarse, np.full((8, 8), 255)).astype(np.uint8)


def _add_ripple(mask: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(row, round(5 * np.sin(y / 7))) for y, row in enumerate(mask)])


def _add_boundary_noise(mask: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(int(mask.sum()))
    noise = rng.normal(0, 3, (2, HEIGHT // 4, WIDTH // 4)).astype(np.float32)
    map_y, map_x = np.indices(mask.shape, np.float32) + noise.repeat(4, 1).repeat(4, 2)
    return cv2.remap(mask, map_x, map_y, cv2.INTER_NEAREST)


def _add_barrel_distortion(mask: np.ndarray) -> np.ndarray:
    centre = np.array([BODY_TOP + BODY_HEIGHT / 3, CENTRE_X], np.float32)[:, None, None]
    offsets = np.indices(mask.shape, np.float32) - centre
    map_y, map_x = centre + offsets * (0.6 + 0.6 * np.linalg.norm(offsets, axis=0) / BODY_HEIGHT)
    return cv2.remap(mask, map_x, map_y, cv2.INTER_NEAREST)


_ROLL_MATRIX = cv2.getRotationMatrix2D((CENTRE_X, HEIGHT / 2), 18, 1)
_PART_LABELS = (np.arange(HEIGHT)[:, None] * 11 // BODY_BOTTOM % 11 + 1).astype(np.uint8)
_DISC_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))

# The periodicity checks and the out-of-distribution (OOD) score were tuned on these corruptions.
# The names are keys of the open-set record.
TUNING_CORRUPTIONS = {
    "slow motion, 4x": _change_speed(1 / 4),
    "slow motion, 2x": _change_speed(1 / 2),
    "sped up, 1.5x": _change_speed(1.5),
    "stretched, 2x": _scale_width(2),
    "stretched, 4:3 to 16:9": _scale_width(4 / 3),
    "squeezed to half": _scale_width(1 / 2),
    "a 2x2 speck": _map_masks(lambda mask: cv2.rectangle(mask, (CENTRE_X, 8), (CENTRE_X + 1, 9), [255], -1)),
    "a background of 1": _map_masks(lambda mask: mask.clip(1)),
    "body-part labels": _map_masks(lambda mask: (mask > 0) * _PART_LABELS),
    "lost shins": _erase_rows(0.78, 1),
    "a lost head": _erase_rows(0, 0.14),
    "a shadow underfoot": _add_ellipse(12, BODY_HEIGHT, 36, 6),
    "fat masks": _map_masks(lambda mask: cv2.dilate(mask, _DISC_KERNEL)),
    "a steep perspective": _warp_perspective([-16, 16, -12, 12]),
    "a reflection in the floor": _map_masks(_add_reflection),
    "an umbrella": _add_ellipse(0, 2, 30, 9),
    "a trolley": _add_ellipse(26, 84, 20, 20),
    "blocky masks": _map_masks(_pixelate_mask),
    "rippled glass": _map_masks(_add_ripple),
    "a sheared picture": _warp_perspective([22, 22, -22, -22]),
    "hollow masks": _map_masks(lambda mask: mask - cv2.erode(mask, _DISC_KERNEL)),
}
# The OOD score was designed without these. Their results informed only `UNKNOWN_SCENE_OFFSET`.
HELD_OUT_CORRUPTIONS = {
    "a railing in front": _map_masks(lambda mask: mask * (np.arange(WIDTH) % 14 > 2)),
    "motion blur": _map_masks(lambda mask: cv2.dilate(mask, np.ones((1, 13), np.uint8))),
    "a ghost beside them": _map_masks(lambda mask: mask | np.roll(mask, (-4, 14), (0, 1))),
    "ragged edges": _map_masks(_add_boundary_noise),
    "a camera that is not level": _map_masks(
        lambda mask: cv2.warpAffine(mask, _ROLL_MATRIX, (WIDTH, HEIGHT), flags=cv2.INTER_NEAREST)
    ),
    "a fisheye's bulge": _map_masks(_add_barrel_distortion),
    "thin masks": _map_masks(lambda mask: cv2.erode(mask, np.ones((4, 4), np.uint8))),
}
