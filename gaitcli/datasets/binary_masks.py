"""A faster `read_mask` for binary greyscale PNG files, of which a published data set has millions."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL.PngImagePlugin import PngImageFile

from gaitcli.perception.silhouettes.masks import clean_mask, read_mask
from gaitcli.video.inputs import MAX_IMAGE_BYTES, check_file, check_image_size


def read_binary_mask(path: Path) -> np.ndarray:
    """Return `read_mask(path)`, without cleaning a mask that is one white component on black.

    Raises:
        InputError: The file is not a readable image.
    """
    if (image := _decode_greyscale_png(path)) is None:
        return read_mask(path)
    left, top, width, height = cv2.boundingRect(image)
    body = image[top : top + height, left : left + width]
    if not body.size or cv2.countNonZero(body) != np.count_nonzero(body == 255):
        return read_mask(path)
    has_black_border = top > 0 and left > 0 and left + width < image.shape[1]
    is_clean = has_black_border and cv2.connectedComponents(body)[0] == 2  # the background is a label too
    return image if is_clean else clean_mask(image)


def _decode_greyscale_png(path: Path) -> np.ndarray | None:
    """Return the pixels at `path`, or None for another format or a damaged file. Pillow outruns OpenCV."""
    check_file(path, MAX_IMAGE_BYTES)
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(path) as image:
        check_image_size(path, *image.size)
        if image.mode == "L" and "transparency" not in image.info:
            return np.asarray(image)
    return None
