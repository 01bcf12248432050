"""The transposition and flips that make a stored image upright."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from gaitcli.video.resampling import Size


class Orientation(NamedTuple):
    """The operations that make a stored image upright, in the order in which they are applied."""

    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_frame(cls, av_frame: Any) -> Orientation:
        """Read the orientation from the display matrix of `av_frame`, an `av.VideoFrame`."""
        matrix = av_frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) -> (ax + cy, bx + dy)
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    @classmethod
    def from_degrees(cls, degrees: int) -> Orientation:
        """Return the clockwise rotation by `degrees`, one of `ROTATIONS`."""
        return cls(degrees in (90, 270), degrees in (90, 180), degrees in (180, 270))

    def orient_image(self, image: np.ndarray) -> np.ndarray:
        """Return `image` upright."""
        image = cv2.transpose(image) if self.transpose else image
        if self.flip_horizontal:
            return cv2.flip(image, -1 if self.flip_vertical else 1)
        return cv2.flip(image, 0) if self.flip_vertical else image

    def orient_size(self, size: Size) -> Size:
        """Convert a stored `size` to an upright one, or the reverse."""
        return size[::-1] if self.transpose else size

    def to_stored_window(self, window: np.ndarray, upright_size: Size) -> np.ndarray:
        """Return the box of the stored image that becomes `window` in an image of `upright_size`."""
        corners = window.reshape(2, 2)
        corners = np.where([self.flip_horizontal, self.flip_vertical], upright_size - corners[::-1], corners)
        return (corners[:, ::-1] if self.transpose else corners).ravel()
