"""Frames that keep the decoder's YUV planes, and convert to RGB only the pixels that are requested."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import av
import cv2
import numpy as np

from gaitcli.video.frame import Frame, Size, compute_working_size, resize_to_thumbnail
from gaitcli.video.orientation import Orientation
from gaitcli.video.resampling import resample_window

MAX_WHOLE_CONVERSION_PIXELS = 640 * 480  # a smaller frame converts faster than three planes are resampled

_PLANAR_PIXEL_FORMATS = {"yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "gray"}
_BT709, _FULL_RANGE = 1, 2  # values of AVColorSpace and AVColorRange
# The weights of red and blue in luma, by AVColorSpace. FFmpeg's scaler rejects the others, such as YCgCo.
_LUMA_WEIGHTS = dict.fromkeys((0, 2, 5, 6), (0.299, 0.114)) | {
    _BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
_BLACK_YUV = (0, 128, 128)


class _ThreadState(threading.local):
    """One reusable reformatter per thread: creating one costs more than converting a small frame."""

    def __init__(self) -> None:
        self.reformatter = av.video.reformatter.VideoReformatter()


_thread_state = _ThreadState()


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodedFrame(Frame):
    """A frame backed by `av_frame`, an `av.VideoFrame` in 8-bit planar YUV before `orientation` applies."""

    av_frame: Any
    orientation: Orientation

    def to_rgb(self) -> np.ndarray:
        rgb_frame = _thread_state.reformatter.reformat(self.av_frame, format="rgb24", threads=1)
        return self.orientation.orient_image(rgb_frame.to_ndarray())

    def to_small_grayscale(self) -> np.ndarray:
        return self.orientation.orient_image(resize_to_thumbnail(_view_plane(self.av_frame.planes[0])))

    def crop(
        self, window: np.ndarray, size: Size, *, repeat_edge: bool = False, smooth: bool = True
    ) -> np.ndarray:
        av_frame, orientation = self.av_frame, self.orientation
        if av_frame.width * av_frame.height <= MAX_WHOLE_CONVERSION_PIXELS or len(av_frame.planes) == 1:
            return super().crop(window, size, repeat_edge=repeat_edge, smooth=smooth)
        window, size = orientation.to_stored_window(window, self.size), orientation.orient_size(size)
        channels = []
        for plane, black in zip(av_frame.planes, _BLACK_YUV, strict=True):
            subsampling = (round(av_frame.width / plane.width), round(av_frame.height / plane.height)) * 2
            fill_value = None if repeat_edge else black
            channels.append(
                resample_window(_view_plane(plane), window / subsampling, size, fill_value, smooth)
            )
        is_full_range = av_frame.color_range == _FULL_RANGE or av_frame.format.name.startswith("yuvj")
        matrix = _compute_rgb_matrix(av_frame.colorspace, is_full_range)
        return orientation.orient_image(cv2.transform(cv2.merge(channels), matrix))


def convert_frames(
    timed_frames: Iterable[tuple[float, Any]], pixel_aspect: float, is_damaged: Callable[[float], bool]
) -> Iterator[Frame]:
    """Scale each frame to its working size, which changes at a concatenation or a camera reset.

    Args:
        timed_frames: Pairs of seconds and an `av.VideoFrame`.
        pixel_aspect: The width of a pixel divided by its height.
        is_damaged: Returns `Frame.is_damaged` for a frame's seconds.
    """
    reformatter = av.video.reformatter.VideoReformatter()
    source_size = (0, 0)
    for seconds, av_frame in timed_frames:
        if source_size != (av_frame.width, av_frame.height):
            source_size, orientation = (av_frame.width, av_frame.height), Orientation.from_frame(av_frame)
            size = compute_working_size(*source_size, pixel_aspect)
        if av_frame.colorspace not in _LUMA_WEIGHTS:
            av_frame.colorspace = _BT709  # shifts the hues but preserves the luminance
        if source_size != size or av_frame.format.name not in _PLANAR_PIXEL_FORMATS:
            av_frame = reformatter.reformat(av_frame, *size, "yuv420p", interpolation="BILINEAR")
        yield DecodedFrame(
            time=seconds,
            size=orientation.orient_size(size),
            source_size=orientation.orient_size(source_size),
            is_damaged=is_damaged(seconds),
            av_frame=av_frame,
            orientation=orientation,
        )


def _view_plane(plane: Any) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]


@cache
def _compute_rgb_matrix(colorspace: int, is_full_range: bool) -> np.ndarray:
    """Return the affine transform [3, 4] from 8-bit YUV to RGB."""
    red, blue = _LUMA_WEIGHTS[colorspace]
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    ranges, black_level = ((255, 255, 255), 0) if is_full_range else ((219, 224, 224), 16)
    to_rgb = np.linalg.inv(to_yuv) * 255 / ranges
    return np.column_stack([to_rgb, -to_rgb @ (black_level, 128, 128)])
