"""The transform from a mask and its keypoints to the standard 64x64 gait silhouette."""

import cv2
import numpy as np

from gaitcli.walk import SILHOUETTE_SIZE

MIN_MASK_SUM = 10_000  # the conventional threshold for a blank frame: about 39 pixels at 255

AlignedSilhouette = tuple[np.ndarray, np.ndarray | None]  # uint8 [64, 64], and float32 [17, 3] or None


def align_silhouette(mask: np.ndarray, keypoints: np.ndarray | None = None) -> AlignedSilhouette | None:
    """Scale the body to the silhouette's full height, and centre its median column.

    Published models are trained on exactly these steps, including the truncated width and the grey edge that
    bicubic resizing produces.

    Args:
        mask: uint8 [height, width], from 0 to 255.
        keypoints: [17, 3]: x and y in the mask's pixels (the first pixel's centre is at 0) and a confidence.

    Returns:
        The silhouette and the keypoints in its pixels, or None if the mask is blank.
    """
    row_sums = _sum_pixels(mask, axis=1)
    if row_sums.sum() <= MIN_MASK_SUM:
        return None
    rows = np.flatnonzero(row_sums)
    body = mask[rows[0] : rows[-1] + 1]
    height, width = body.shape
    scaled_width = int(width / height * SILHOUETTE_SIZE)
    if not scaled_width:
        return None
    scaled = cv2.resize(body, (scaled_width, SILHOUETTE_SIZE), interpolation=cv2.INTER_CUBIC)

    cumulative_mass = _sum_pixels(scaled, axis=0).cumsum()
    centre = int(np.argmax(cumulative_mass > cumulative_mass[-1] / 2))
    if not centre:
        return None
    left = centre - SILHOUETTE_SIZE // 2
    cropped = scaled[:, max(left, 0) : left + SILHOUETTE_SIZE]
    silhouette = np.zeros((SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.uint8)
    silhouette[:, max(-left, 0) :][:, : cropped.shape[1]] = cropped

    if keypoints is None:
        return silhouette, None
    transformed = np.array(keypoints, np.float32)
    transformed[:, 0] = (transformed[:, 0] + 0.5) * scaled_width / width - 0.5 - left
    transformed[:, 1] = (transformed[:, 1] - rows[0] + 0.5) * SILHOUETTE_SIZE / height - 0.5
    return silhouette, transformed


def _sum_pixels(image: np.ndarray, axis: int) -> np.ndarray:
    """Return the sums of the uint8 `image` along `axis`. OpenCV is six times as fast as NumPy at this."""
    return cv2.reduce(image, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
