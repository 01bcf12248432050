"""Cropping and resampling of an array of pixels."""

import cv2
import numpy as np

Size = tuple[int, int]  # width, height


def resample_window(
    pixels: np.ndarray, window: np.ndarray, size: Size, fill_value: int | None, smooth: bool
) -> np.ndarray:
    """Crop `window` from `pixels` and resample it bilinearly.

    Args:
        pixels: uint8 [height, width] or [height, width, channels].
        window: Left, top, right and bottom, in pixels. It may extend beyond `pixels`.
        size: The output width and height.
        fill_value: The value outside `pixels`, or None to repeat the edge.
        smooth: Whether to area-average before downsampling. Aliasing makes contours flicker over time.
    """
    step = (window[2:] - window[:2]).astype(float) / size
    corner = window[:2].astype(float)
    image_size = np.array(pixels.shape[1::-1])
    pyramid_levels = int(np.log2(max(min(*step, *image_size), 1))) if smooth else 0
    if pyramid_levels:
        factor = 2**pyramid_levels
        start = np.clip(corner, 0, image_size - factor).astype(int)
        end = np.minimum(window[2:] + factor, image_size).astype(int)
        reduced_size = np.maximum((end - start) // factor, 1)
        (left, top), (right, bottom) = start, start + reduced_size * factor
        pixels = pixels[top:bottom, left:right]
        # OpenCV's area interpolation is much faster for a factor of 2 than for other factors.
        for level in reversed(range(pyramid_levels)):
            pixels = cv2.resize(pixels, (reduced_size << level).tolist(), interpolation=cv2.INTER_AREA)
        step, corner = step / factor, (corner - start) / factor
    return cv2.warpAffine(
        pixels,
        np.column_stack([np.diag(step), corner + step / 2 - 0.5]),
        size,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE if fill_value is None else cv2.BORDER_CONSTANT,
        borderValue=(fill_value or 0,) * 4,
    )
