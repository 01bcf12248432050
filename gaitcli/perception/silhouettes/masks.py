"""Reading and normalization of mask images from data sets and other segmenters."""

from pathlib import Path

import cv2
import numpy as np

from gaitcli.video.images import read_image
from gaitcli.walk import SILHOUETTE_SIZE

MAX_LABEL_COUNT = 32  # of body parts; a mask with more distinct values has soft edges
MIN_COMPONENT_FRACTION = 0.005  # of the total area; smaller components are noise
MAX_COMPONENT_GAP = 0.12  # of the height: how far a head or a foot may be detached in a noisy mask


def read_mask(path: Path, keep_aligned: bool = False) -> np.ndarray:
    """Return the image at `path`, normalized by `clean_mask`.

    With `keep_aligned`, an 8-bit greyscale image of a silhouette's size is returned unchanged, as the
    data set's authors aligned it.

    Raises:
        InputError: The file is not a readable image.
    """
    image = read_image(path)
    has_silhouette_format = image.shape == (SILHOUETTE_SIZE, SILHOUETTE_SIZE) and image.dtype == np.uint8
    if keep_aligned and has_silhouette_format and image.max() == 255:
        return image
    return clean_mask(image, lossy=path.suffix.lower() in {".jpeg", ".jpg", ".webp"})


def is_mask(image: np.ndarray) -> bool:
    """Return whether `image` has an alpha matte, few values, or one soft-edged value on black or white."""
    if _has_alpha_matte(image):
        return True
    step = max(image.size >> 18, 1)
    pixels = image.reshape(image.shape[0] * image.shape[1], -1)[::step, :3].astype(np.int64)
    colour_codes = pixels @ (1 << 16) ** np.arange(pixels.shape[1])
    values, first_indices, counts = np.unique(colour_codes, return_index=True, return_counts=True)
    if len(values) <= MAX_LABEL_COUNT:
        return True
    max_value = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 255
    background = pixels[first_indices[counts.argmax()]]
    contrast = np.abs(pixels - background).max(axis=1)
    foreground = np.median(pixels[contrast > 0.8 * contrast.max()], axis=0)
    is_uniform = np.abs(pixels[contrast > contrast.max() / 8] - foreground).max(axis=1) < contrast.max() / 12
    is_black_or_white = background.max() < max_value / 8 or background.min() > max_value * 7 / 8
    return bool(is_black_or_white and is_uniform.mean() > 0.4)


def clean_mask(image: np.ndarray, lossy: bool = False) -> np.ndarray:
    """Return `image` as uint8 [height, width], with the body at 255 and everything else at 0.

    Args:
        image: The body as 1, 255, a colour, part labels or opacity, on any uniform background.
        lossy: Whether to binarize the mask, to remove compression artefacts. Otherwise soft edges remain.
    """
    mask = _extract_foreground(image)
    if lossy:
        mask = cv2.threshold(mask, 127, 255, cv2.THRESH_BINARY)[1]
    return _remove_stray_components(mask)


def _has_alpha_matte(image: np.ndarray) -> bool:
    return bool(image.ndim == 3 and image.shape[2] == 4 and np.ptp(image[..., 3]) > 0)


def _extract_foreground(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3:
        image = image[..., 3] if _has_alpha_matte(image) else image[..., :3]
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    # A tight crop's border is partly body, so only a nearly uniform border indicates a non-zero background.
    low, high = np.percentile(border, [10, 90], axis=0, method="nearest")
    if np.any(low) and np.all(high - low <= 0.05 * high):
        image = cv2.absdiff(image, np.full_like(image, np.median(border, axis=0)))
    mask = cv2.max(cv2.max(image[..., 0], image[..., 1]), image[..., 2]) if image.ndim == 3 else image
    max_value = float(mask.max())
    if max_value > 0 and (max_value != 255 or mask.dtype != np.uint8):
        mask = cv2.convertScaleAbs(mask, alpha=255 / max_value)
    mask = np.ascontiguousarray(mask, np.uint8)
    min_label = 255 // MAX_LABEL_COUNT
    if 3 <= np.count_nonzero(cv2.calcHist([mask], [0], None, [256], [0, 256])[min_label:]) <= MAX_LABEL_COUNT:
        # Part labels form flat regions below 255, whereas soft edges do not.
        flat = mask[cv2.erode(mask, np.ones((3, 3), np.uint8)) == cv2.dilate(mask, np.ones((3, 3), np.uint8))]
        if np.count_nonzero((flat >= min_label) & (flat < 255)) > 0.1 * np.count_nonzero(flat == 255):
            return cv2.threshold(mask, min_label - 1, 255, cv2.THRESH_BINARY)[1]
    return cv2.threshold(mask, min_label - 1, 255, cv2.THRESH_TOZERO)[1]


def _remove_stray_components(mask: np.ndarray) -> np.ndarray:
    """Erase, in place, the noise and distant blobs that alignment would treat as the head or the feet."""
    left, top, width, height = cv2.boundingRect(mask)
    region = mask[top : top + height, left : left + width]
    if not region.size:
        return mask
    _, labels, stats, _ = cv2.connectedComponentsWithStats((region > 127).view(np.uint8))
    areas, starts = stats[1:, cv2.CC_STAT_AREA], stats[1:, :2]
    if not len(areas):
        return np.zeros_like(mask)
    ends = starts + stats[1:, 2:4]
    is_large, is_body = areas >= MIN_COMPONENT_FRACTION * areas.sum(), areas == areas.max()
    while True:  # grow the body outwards from the largest component
        start, end = starts[is_body].min(axis=0), ends[is_body].max(axis=0)
        max_gap = MAX_COMPONENT_GAP * max(end[1] - start[1], 2 * np.sqrt(areas[is_large].sum()))
        is_near = (np.maximum(starts - end, start - ends) <= max_gap).all(axis=1)
        is_in_column = (starts[:, 0] < end[0]) & (ends[:, 0] > start[0]) & (areas > 0.15 * areas.max())
        is_added = is_large & (is_near | is_in_column) & ~is_body
        if not is_added.any():
            break
        is_body |= is_added
    body = (labels > 0 if is_body.all() else np.append(False, is_body)[np.asarray(labels, int)]).view(
        np.uint8
    )
    region *= cv2.dilate(body, np.ones((5, 5), np.uint8)) & ((labels == 0) | body)
    return mask
