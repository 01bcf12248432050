import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from gaitcli.perception.detection import Mask


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=40)).filter(np.any))
def test_mask_round_trips_its_pixels(body):
    mask = Mask.from_array(body, np.float32([0, 0, *body.shape[::-1]]))
    left, top, right, bottom = mask.box.astype(int)
    restored = np.zeros_like(body)
    restored[top:bottom, left:right] = mask.to_array()
    np.testing.assert_array_equal(restored, (body > 0) * 255)
