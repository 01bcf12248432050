"""The walk (gait sequence): the form to which every input is converted, and which every gait model reads."""

import functools
import zlib
from dataclasses import dataclass

import numpy as np

FPS = 25
SILHOUETTE_SIZE = 64  # the side of an aligned silhouette, in pixels
CROP_MARGIN = 10  # columns cropped from each side before a network, which leaves 64x44
MIN_NETWORK_FRAMES = 9  # a shorter walk is repeated, so that temporal pooling leaves at least one frame
# Limits of `Walk.stride_width` for frontal and lateral views. On CASIA-B its median is 12 pixels at
# 0 degrees, 18 at 18, 23 at 36, 29 at 54, and 33 or more from 72 to 108.
MAX_FRONTAL_STRIDE, MIN_LATERAL_STRIDE = 19, 29
USER_MASK_TYPE = "masks"  # the segmenter type of user-provided masks; the other types are backend names
JOINT_COUNT = 17  # COCO order: nose, then left and right eye, ear, shoulder, elbow, wrist, hip, knee, ankle
_FOOT_ROWS = slice(SILHOUETTE_SIZE * 3 // 4, SILHOUETTE_SIZE)


@dataclass(frozen=True, eq=False)
class Walk:
    """A contiguous sequence of one person walking, at `FPS` frames per second.

    Attributes:
        silhouettes: uint8 [frames, 64, 64], from 0 to 255, with at least one frame.
        keypoints: float32 [frames, 17, 3], or None: x and y in silhouette pixels (the first pixel's centre
            is at 0) and a confidence from 0 to 1.

    Raises:
        ValueError: An array has the wrong shape, or `silhouettes` has the wrong dtype.
    """

    silhouettes: np.ndarray
    keypoints: np.ndarray | None = None

    def __post_init__(self) -> None:
        size, dtype, shape = SILHOUETTE_SIZE, self.silhouettes.dtype, self.silhouettes.shape
        if dtype != np.uint8 or shape[1:] != (size, size) or not len(self):
            raise ValueError(f"silhouettes must be uint8 [frames, {size}, {size}], got {dtype} {list(shape)}")
        expected_shape = [len(self), JOINT_COUNT, 3]
        if self.keypoints is not None and list(self.keypoints.shape) != expected_shape:
            raise ValueError(f"keypoints must be {expected_shape}, got {list(self.keypoints.shape)}")

    def __len__(self) -> int:
        return len(self.silhouettes)

    @property
    def seconds(self) -> float:
        """The duration."""
        return len(self) / FPS

    @property
    def stride_width(self) -> float:
        """The 90th percentile of the leg spread in pixels, which is largest in a lateral view."""
        return float(np.percentile(measure_leg_spreads(self.silhouettes), 90))

    def select_frames(self, indices: slice | np.ndarray) -> Walk:
        """Return the walk that consists of the frames at `indices`."""
        return Walk(self.silhouettes[indices], None if self.keypoints is None else self.keypoints[indices])


def measure_leg_spreads(silhouettes: np.ndarray, rows: slice = _FOOT_ROWS) -> np.ndarray:
    """Return the body's width in pixels within `rows`, for each frame of `silhouettes` [frames, 64, 64]."""
    is_body = silhouettes[:, rows].max(axis=1) > 127  # [frames, columns]
    return (SILHOUETTE_SIZE - is_body[:, ::-1].argmax(axis=1) - is_body.argmax(axis=1)) * is_body.any(axis=1)


class PackedWalk(Walk):
    """A walk whose silhouettes stay zlib-compressed until they are read. Uncompressed, an hour is 370 MB."""

    packed: bytes
    frame_count: int

    def __init__(self, packed: bytes, frame_count: int, keypoints: np.ndarray | None) -> None:
        self.__dict__.update(packed=packed, frame_count=frame_count, keypoints=keypoints)

    @classmethod
    def from_walk(cls, walk: Walk) -> PackedWalk:
        """Return `walk` compressed, or `walk` itself if it already is."""
        if isinstance(walk, cls):
            return walk
        return cls(zlib.compress(walk.silhouettes.tobytes(), 1), len(walk), walk.keypoints)

    @property
    def silhouettes(self) -> np.ndarray:
        return _decompress_silhouettes(self.packed)

    def __len__(self) -> int:
        return self.frame_count


@functools.lru_cache(maxsize=2)
def _decompress_silhouettes(packed: bytes) -> np.ndarray:
    pixels = np.frombuffer(bytearray(zlib.decompress(packed)), np.uint8)
    return pixels.reshape(-1, SILHOUETTE_SIZE, SILHOUETTE_SIZE)
