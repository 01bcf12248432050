"""Frames from NumPy arrays and from image files."""

import warnings
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from gaitcli.errors import InputError, UsageError
from gaitcli.video.clock import downsample_frames
from gaitcli.video.frame import Frame, Recording, compute_working_size, resize_to_thumbnail
from gaitcli.video.inputs import MAX_IMAGE_BYTES, MAX_SIDE, SourceError, check_file, check_image_size
from gaitcli.walk import FPS


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrayFrame(Frame):
    """A frame backed by `pixels`, an RGB uint8 array [height, width, 3] at the working size."""

    pixels: np.ndarray

    @classmethod
    def from_array(cls, image: np.ndarray, seconds: float) -> ArrayFrame:
        """Wrap `image`, a result of `copy_validated_image`, as the frame at `seconds`. It is not copied."""
        source_size = (image.shape[1], image.shape[0])
        size = compute_working_size(*source_size)
        pixels = image if size == source_size else cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        return cls(time=seconds, size=size, source_size=source_size, pixels=pixels)

    def to_rgb(self) -> np.ndarray:
        return self.pixels

    def to_small_grayscale(self) -> np.ndarray:
        return cv2.cvtColor(resize_to_thumbnail(self.pixels), cv2.COLOR_RGB2GRAY)


class ArrayRecording(Recording):
    """A recording of `images` (RGB uint8 arrays [height, width, 3]) captured at `fps` frames per second."""

    def __init__(self, images: Iterable[object], fps: float) -> None:
        super().__init__()
        self._images, self._fps = images, fps

    def __iter__(self) -> Generator[Frame]:
        for seconds, image in downsample_frames(self._iter_timed_images()):
            yield ArrayFrame.from_array(image, seconds)

    def _iter_timed_images(self) -> Generator[tuple[float, np.ndarray]]:
        for index, image in enumerate(self._images):
            self.seconds = (index + 1) / self._fps
            yield index / self._fps, copy_validated_image(image)


class ImageSequence(ArrayRecording):
    """A recording of the photographs in `paths`, captured at `fps` frames per second (`FPS` if None)."""

    def __init__(self, paths: list[Path], fps: float | None) -> None:
        super().__init__((read_image(path, cv2.IMREAD_COLOR)[..., ::-1] for path in paths), fps or FPS)
        self.declared_seconds = len(paths) / (fps or FPS)
        if fps is None:
            self.notes = [f"assumed {FPS} frames per second for the photographs; set fps to override"]


def copy_validated_image(image: object) -> np.ndarray:
    """Return a copy of `image`, because frames are buffered and the caller may reuse its array.

    Raises:
        UsageError: `image` is not a non-empty uint8 array [height, width, 3] within `MAX_SIDE`.
    """
    requirement = "a frame must be an RGB array of uint8 [height, width, 3]"
    if not isinstance(image, np.ndarray):
        raise UsageError(f"{requirement}, got {type(image).__name__}")
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise UsageError(f"{requirement}, got {image.dtype} {list(image.shape)}")
    try:
        check_image_size("frame", image.shape[1], image.shape[0])
    except InputError as error:
        raise UsageError(str(error)) from None
    return image.copy()


def read_image(path: Path, flags: int = cv2.IMREAD_UNCHANGED) -> np.ndarray:
    """Decode the image file at `path` with OpenCV's `IMREAD_*` `flags`. Color images are BGR or BGRA.

    The dimensions in the header are checked first, because a small file can decompress to gigabytes.

    Raises:
        SourceError: The file is unreadable, not an image, or over a size limit.
    """
    check_file(path, MAX_IMAGE_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as header:
            check_image_size(path, *header.size)
        # `cv2.imread` cannot open non-ASCII paths on Windows.
        image = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    except Image.DecompressionBombError as error:
        raise SourceError(path, f"over the limit of {MAX_SIDE} pixels per side") from error
    except (OSError, ValueError, cv2.error) as error:
        raise SourceError(path, getattr(error, "strerror", None) or "not a readable image") from error
    if image is None:
        raise SourceError(path, "not a readable image")
    return image


def is_photograph(path: Path) -> bool:
    """Return whether the image at `path` is a photograph rather than a mask.

    A mask has a varying alpha channel or a few dominant gray levels. A photograph has a broad histogram.
    """
    image = read_image(path)
    if image.ndim == 3 and image.shape[2] == 4 and np.ptp(image[..., 3]):
        return False
    gray = image[..., :3].max(axis=2) if image.ndim == 3 else image
    counts = np.sort(np.histogram(gray, 64)[0])
    return bool(counts[-4:].sum() < 0.6 * gray.size or (counts[-1] < 0.5 * gray.size and counts[-20] > 20))
