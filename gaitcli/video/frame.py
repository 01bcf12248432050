"""Base classes for a frame and a finite sequence of frames, their rotation, and a frame-rate check."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from gaitcli.video.inputs import MIN_FPS
from gaitcli.video.orientation import Orientation
from gaitcli.video.resampling import Size as Size
from gaitcli.video.resampling import resample_window

MAX_WORKING_SIDE = 1920  # pixels; larger frames are downscaled, since a silhouette is only 64 pixels tall
THUMBNAIL_SIDE = 240  # pixels; a person of a tenth of a 16:9 frame's height still covers 12 rows
MAX_DUPLICATE_DIFFERENCE = 20  # gray levels; no thumbnail pixel of a duplicated frame changes by more


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame(ABC):
    """One timestamped image. Color conversion is lazy, because most frames never reach a network.

    Attributes:
        time: Seconds from the start of the source.
        size: Upright size with square pixels, limited to `MAX_WORKING_SIDE`.
        source_size: Upright size in the source's pixels.
        is_damaged: Whether the frame depends on lost or corrupt data. See `DamageMonitor`.
    """

    time: float
    size: Size
    source_size: Size
    is_damaged: bool = False

    @abstractmethod
    def to_rgb(self) -> np.ndarray:
        """Return the image at `size`, as RGB uint8 [height, width, 3]."""

    @abstractmethod
    def to_small_grayscale(self) -> np.ndarray:
        """Return the luminance at thumbnail size, as uint8 [height, width]."""

    def crop(
        self, window: np.ndarray, size: Size, *, repeat_edge: bool = False, smooth: bool = True
    ) -> np.ndarray:
        """Return `crop_window` of the result of `to_rgb`. A subclass may avoid converting the whole frame."""
        return crop_window(self.to_rgb(), window, size, repeat_edge=repeat_edge, smooth=smooth)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the result of `to_rgb`."""
        return self.size[1], self.size[0], 3

    @cached_property
    def thumbnail(self) -> np.ndarray:
        """The blurred result of `to_small_grayscale`, for motion detection."""
        return cv2.blur(self.to_small_grayscale(), (3, 3))


Image = np.ndarray | Frame  # an array is RGB uint8 [height, width, 3]


def to_rgb(image: Image) -> np.ndarray:
    """Return the whole of `image` as RGB uint8 [height, width, 3]."""
    return image.to_rgb() if isinstance(image, Frame) else image


def crop_window(
    image: Image, window: np.ndarray, size: Size, *, repeat_edge: bool = False, smooth: bool = True
) -> np.ndarray:
    """Return the box `window` of `image`, resampled to RGB uint8 [size[1], size[0], 3].

    The area outside `image` is black, or with `repeat_edge` has its edge pixels. See `resample_window`.
    """
    if isinstance(image, Frame):
        return image.crop(window, size, repeat_edge=repeat_edge, smooth=smooth)
    return resample_window(image, window, size, None if repeat_edge else 0, smooth)


class Recording(ABC):
    """A finite source of frames. Iterating over it yields them at a rate of at most `FPS`.

    Attributes:
        declared_seconds: The duration according to the header, if known.
        recorded: The wall-clock time of the first frame in ISO 8601, if known.
        seconds: The decoded duration. It is valid once iteration has finished.
        notes: Warnings for the user. They are complete once iteration has finished.
    """

    declared_seconds: float | None = None
    recorded: str | None = None

    def __init__(self) -> None:
        self.seconds = 0.0
        self.notes: list[str] = []

    @abstractmethod
    def __iter__(self) -> Generator[Frame]: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class _RotatedFrame(Frame):
    original: Frame
    orientation: Orientation

    def to_rgb(self) -> np.ndarray:
        return self.orientation.orient_image(self.original.to_rgb())

    def to_small_grayscale(self) -> np.ndarray:
        return self.orientation.orient_image(self.original.to_small_grayscale())

    def crop(
        self, window: np.ndarray, size: Size, *, repeat_edge: bool = False, smooth: bool = True
    ) -> np.ndarray:
        orientation = self.orientation
        window, size = orientation.to_stored_window(window, self.size), orientation.orient_size(size)
        return orientation.orient_image(
            self.original.crop(window, size, repeat_edge=repeat_edge, smooth=smooth)
        )


class _RotatedRecording(Recording):
    def __init__(self, original: Recording, degrees: int) -> None:
        super().__init__()
        self._original, self._degrees = original, degrees
        self.declared_seconds, self.recorded = original.declared_seconds, original.recorded

    def __iter__(self) -> Generator[Frame]:
        with closing(iter(self._original)) as frames:
            yield from (rotate_frame(frame, self._degrees) for frame in frames)
        self.seconds, self.notes = self._original.seconds, self._original.notes


def rotate_frame(frame: Frame, degrees: int) -> Frame:
    """Return `frame` turned clockwise by `degrees`, one of `ROTATIONS`. Its pixels are rotated lazily."""
    if not degrees:
        return frame
    orientation = Orientation.from_degrees(degrees)
    return _RotatedFrame(
        time=frame.time,
        size=orientation.orient_size(frame.size),
        source_size=orientation.orient_size(frame.source_size),
        is_damaged=frame.is_damaged,
        original=frame,
        orientation=orientation,
    )


def rotate_recording(recording: Recording, degrees: int) -> Recording:
    """Return `recording` with each frame turned clockwise by `degrees`, one of `ROTATIONS`."""
    return _RotatedRecording(recording, degrees) if degrees else recording


class FrameRateMonitor:
    """Measures the rate of distinct frames, since recorders duplicate frames to reach a standard rate."""

    def __init__(self) -> None:
        self._previous_frame: Frame | None = None
        self._distinct_times: deque[float] = deque(maxlen=MIN_FPS + 1)
        self._reached_min_fps = False

    def add_frame(self, frame: Frame) -> None:
        """Count `frame` if it differs from the previous frame."""
        if self._reached_min_fps:
            return
        previous, self._previous_frame = self._previous_frame, frame
        if previous is None or previous.size != frame.size:
            return
        if np.max(cv2.absdiff(previous.thumbnail, frame.thumbnail)) > MAX_DUPLICATE_DIFFERENCE:
            times = self._distinct_times
            times.append(frame.time)
            self._reached_min_fps = len(times) > MIN_FPS and frame.time - times[0] < 1.1

    @property
    def is_too_slow(self) -> bool:
        """Whether the frames changed, but never at a rate of `MIN_FPS` or more."""
        return len(self._distinct_times) > 2 and not self._reached_min_fps


def resize_to_thumbnail(image: np.ndarray) -> np.ndarray:
    """Downscale `image` by an integer factor to at most `THUMBNAIL_SIDE` pixels per side.

    Bilinear interpolation reads four pixels per output pixel, which is much cheaper than area averaging.
    """
    height, width = image.shape[:2]
    factor = -(-max(height, width) // THUMBNAIL_SIDE)
    return cv2.resize(image, (max(width // factor, 1), max(height // factor, 1)))


def compute_working_size(width: int, height: int, pixel_aspect: float = 1) -> Size:
    """Return the size at which a frame of `width` x `height` pixels is processed.

    One axis is stretched by `pixel_aspect` (pixel width / pixel height) to make the pixels square without
    losing detail. The result is then limited to `MAX_WORKING_SIDE`.
    """
    display_width, display_height = width * max(pixel_aspect, 1), height / min(pixel_aspect, 1)
    scale = min(MAX_WORKING_SIDE / max(display_width, display_height), 1)
    return max(round(display_width * scale), 2), max(round(display_height * scale), 2)
