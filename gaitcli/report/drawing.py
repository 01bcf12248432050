"""Draws people and text labels on RGB uint8 images of shape [height, width, 3]."""

from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from anyascii import anyascii
from matplotlib import font_manager, get_data_path
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from gaitcli.perception.boxes import compute_intersection_area
from gaitcli.perception.overlay import PersonOverlay

Colour = tuple[int, int, int]
OUTCOME_COLOURS: dict[str, Colour] = {
    "match": (0, 158, 115),
    "unknown": (200, 110, 0),
    "unusable": (110, 110, 120),
}
WHITE = (255, 255, 255)
# Pairs of COCO keypoint indices: arms, legs, torso and head.
SKELETON_EDGES = [(5, 7), (7, 9), (6, 8), (8, 10), (11, 13), (13, 15), (12, 14), (14, 16)]
SKELETON_EDGES += [(5, 6), (5, 11), (6, 12), (11, 12), (0, 3), (0, 4)]
MIN_KEYPOINT_CONFIDENCE = 0.3
MAX_LABEL_LENGTH = 48  # characters
DEFAULT_FONT = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def paste_patch(image: np.ndarray, patch: np.ndarray, left: int, top: int) -> None:
    """Copy `patch` into `image` at (`left`, `top`), shifting it and then cropping it to fit."""
    patch = patch[: image.shape[0], : image.shape[1]]
    height, width = patch.shape[:2]
    left, top = max(min(left, image.shape[1] - width), 0), max(min(top, image.shape[0] - height), 0)
    image[top : top + height, left : left + width] = patch


def find_label_box(
    left: int, top: int, label_shape: tuple[int, ...], image: np.ndarray, occupied: list[np.ndarray]
) -> np.ndarray:
    """Position a label inside `image`, shifting it vertically to avoid other labels.

    Args:
        left: The preferred left edge in pixels.
        top: The preferred top edge in pixels.
        label_shape: The label's array shape, starting with height and width.
        image: The image that will contain the label.
        occupied: The boxes of the labels that are already positioned.

    Returns:
        The box (left, top, right, bottom). It is at the preferred position if every row is occupied.
    """
    height, width = label_shape[:2]
    left, top = np.clip([left, top], 0, np.maximum([image.shape[1] - width, len(image) - height], 0)).tolist()
    rows = [*range(top, -1, -height), *range(top + height, len(image) - height + 1, height)]
    boxes = [np.array([left, row, left + width, row + height]) for row in rows]
    free_boxes = (box for box in boxes if not any(compute_intersection_area(box, b) for b in occupied))
    return next(free_boxes, boxes[0])


def draw_person(image: np.ndarray, person: PersonOverlay, scale: float, colour: Colour) -> None:
    """Draw a person's box, mask contour and skeleton. Lines are thinner for a frame outside any walk.

    Args:
        image: The image to modify.
        person: The geometry, in the coordinates of the analysed frame.
        scale: The size of `image` relative to the analysed frame.
        colour: The colour of the box and the contour.
    """
    left, top, right, bottom = (round(edge * scale) for edge in person.box)
    thickness = max(round(max(image.shape) / 700), 1)
    outline_thickness = 2 * thickness if person.is_in_walk else thickness
    region = image[top:bottom, left:right]
    if person.mask is not None and person.mask.size and region.size:
        # A filled mask would hide the clothing, which a viewer uses to verify the name.
        mask = (cv2.resize(person.mask.astype(np.float32), region.shape[1::-1]) > 0.5).view(np.uint8)
        contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))[0]
        cv2.polylines(image, contours, True, colour, outline_thickness, cv2.LINE_AA)
    cv2.rectangle(image, (left, top), (right, bottom), colour, outline_thickness)
    if person.keypoints is not None:
        points = [(round(x * scale), round(y * scale)) for x, y in person.keypoints[:, :2].tolist()]
        for start, end in SKELETON_EDGES:
            if person.keypoints[[start, end], 2].min() >= MIN_KEYPOINT_CONFIDENCE:
                cv2.line(image, points[start], points[end], WHITE, thickness, cv2.LINE_AA)


@lru_cache(maxsize=256)
def render_label(text: str, height: int, colour: Colour) -> np.ndarray:
    """Return an image, `height` pixels high, of white `text` on a background of `colour`.

    Text that no installed font supports is transliterated to Latin letters.
    """
    if len(text) > MAX_LABEL_LENGTH:
        text = text[: MAX_LABEL_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"
    text, font_path = _select_font(text)
    font = ImageFont.truetype(font_path, round(0.7 * height))
    image = Image.new("RGB", (round(font.getlength(text)) + height // 2, height), colour)
    ImageDraw.Draw(image).text((height // 4, height // 2), text, WHITE, font, anchor="lm")
    return np.asarray(image)


def _select_font(text: str) -> tuple[str, str]:
    """Return the text to draw, transliterated if necessary, and the path of a font that supports it."""
    default_charset = _load_charset(DEFAULT_FONT)
    if set(text) <= default_charset:
        return text, DEFAULT_FONT
    for font_path in sorted(font_manager.findSystemFonts()):
        if set(text) <= _load_charset(font_path) and "LastResort" not in font_path:
            return text, font_path
    return "".join(char if char in default_charset else anyascii(char) for char in text), DEFAULT_FONT


@cache
def _load_charset(font_path: str) -> frozenset[str]:
    try:
        ImageFont.truetype(font_path, 18)  # raises for a fixed-size bitmap font
        return frozenset(map(chr, FT2Font(font_path).get_charmap()))
    except OSError, RuntimeError:
        return frozenset()
