"""The errors of background subtraction, added to clean masks."""

import cv2
import numpy as np

SCALE, MARGIN = 2, 16


def damage_masks(masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the aligned `masks` [frames, 64, 64] enlarged, with holes, broken legs and ragged contours.

    The walk has one severity. Its defects last from one to six frames on average.
    """
    severity, renewal_rate, damaged = rng.uniform(0.3, 1.3), rng.uniform(0.17, 0.8), []
    height = SCALE * masks.shape[1]
    size = height + 2 * MARGIN
    is_intact = np.ones((size, size), bool)
    for index, mask in enumerate(masks):
        if index == 0 or rng.random() < renewal_rate:
            is_intact = _sample_intact_pixels(height, severity, rng)
        body = np.pad(cv2.resize(mask, None, fx=SCALE, fy=SCALE), MARGIN).astype(np.float32)
        roughness = cv2.resize(rng.normal(0, 50 * severity, (size // 4,) * 2), (size, size)).clip(-120, 120)
        damaged.append((cv2.blur(body, (3, 3)) + roughness > 127) & is_intact)
    return np.array(damaged, np.uint8) * 255


def _sample_intact_pixels(height: int, severity: float, rng: np.random.Generator) -> np.ndarray:
    size = height + 2 * MARGIN
    intact = np.ones((size, size), np.uint8)
    for _ in range(rng.poisson(5 * severity)):  # holes, also through the contour
        centre = size // 2 + rng.integers(-16, 17), MARGIN + rng.integers(8, height)
        cv2.ellipse(intact, centre, rng.integers(2, 12, 2).tolist(), 0, 0, 360, 0, -1)
    for _ in range(rng.poisson(1.5 * severity)):  # a band across one leg or both
        top, sides = MARGIN + rng.integers(height * 0.55, height), (slice(size // 2), slice(size // 2, None))
        intact[top : top + rng.integers(3, 16), (*sides, slice(None))[rng.integers(3)]] = 0
    if rng.random() < 0.3 * severity:  # lost feet, which change the alignment
        intact[MARGIN + int(height * rng.uniform(0.8, 0.95)) :] = 0
    if rng.random() < 0.1 * severity:  # a lost head
        intact[: MARGIN + int(height * rng.uniform(0.05, 0.14))] = 0
    return intact.view(bool)
