from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.video.decoded_frame import DecodedFrame, convert_frames
from gaitcli.video.frame import crop_window, rotate_frame
from gaitcli.video.orientation import Orientation
from gaitcli.video.rotation import ROTATIONS

IMAGE = cv2.resize(np.random.default_rng(0).integers(30, 226, (12, 16, 3), np.uint8), (800, 450))


def create_frame(pixel_format="yuv420p", colorspace=2, color_range=0):
    av_frame = av.VideoFrame.from_ndarray(IMAGE, "rgb24").reformat(format=pixel_format)
    av_frame.colorspace, av_frame.color_range = colorspace, color_range
    return next(convert_frames([(0, av_frame)], 1, lambda seconds: False))


def measure_crop_error(frame, window, size, **options):
    expected = crop_window(frame.to_rgb(), window, size, **options)
    return cv2.absdiff(crop_window(frame, window, size, **options), expected).mean()


FRAME = create_frame()


@pytest.mark.parametrize(
    "pixel_format", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "nv12", "gray", "rgb24"]
)
@pytest.mark.parametrize("colorspace", [1, 2, 8, 9])
@pytest.mark.parametrize("color_range", [0, 2])
def test_crop_has_the_colours_of_the_whole_frame(pixel_format, colorspace, color_range):
    frame = create_frame(pixel_format, colorspace, color_range)
    assert measure_crop_error(frame, np.array([100.0, 50, 400, 350]), (128, 128)) < 1.5


@given(
    st.builds(Orientation, st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from(ROTATIONS),
    st.tuples(st.floats(-80, 400), st.floats(-80, 400)),
    st.floats(100, 300),
    st.booleans(),
)
def test_crop_has_the_geometry_of_the_upright_frame(orientation, degrees, corner, width, repeat_edge):
    frame = replace(FRAME, orientation=orientation, size=orientation.orient_size(FRAME.size))
    frame, window = rotate_frame(frame, degrees), np.add(corner * 2, [0, 0, width, 1.5 * width])
    assert frame.shape == frame.to_rgb().shape
    assert measure_crop_error(frame, window, (96, 144), repeat_edge=repeat_edge) < 3


def test_crop_of_a_large_frame_does_not_convert_all_of_it(monkeypatch):
    monkeypatch.setattr(DecodedFrame, "to_rgb", None)
    assert rotate_frame(FRAME, 90).crop(np.array([0.0, 0, 100, 200]), (16, 32)).shape == (32, 16, 3)
