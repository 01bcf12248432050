import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.errors import UsageError
from gaitcli.video.frame import rotate_recording
from gaitcli.video.images import ArrayRecording
from gaitcli.video.rotation import ROTATIONS, validate_rotation


@given(st.sampled_from(ROTATIONS), st.integers(2, 30), st.integers(2, 30))
def test_pixels_thumbnail_and_sizes_turn_clockwise(degrees, width, height):
    image = np.random.default_rng(width).integers(0, 255, (height, width, 1), np.uint8).repeat(3, 2)
    recording, expected = (
        rotate_recording(ArrayRecording([image], 10), degrees),
        np.rot90(image, -degrees // 90),
    )
    (frame,) = recording
    np.testing.assert_array_equal(frame.to_rgb(), expected)
    np.testing.assert_array_equal(frame.to_small_grayscale(), expected[..., 0])
    assert frame.size == frame.source_size == expected.shape[1::-1] and recording.seconds == 0.1


@pytest.mark.parametrize("degrees", [45, -90, 360, "90", None, False])
def test_other_rotations_are_rejected(degrees):
    with pytest.raises(UsageError, match="rotate must be"):
        validate_rotation(degrees)
