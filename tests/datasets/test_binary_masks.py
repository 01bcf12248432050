import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from gaitcli.datasets.binary_masks import read_binary_mask
from gaitcli.errors import InputError
from gaitcli.perception.silhouettes.masks import read_mask

POINTS = st.tuples(st.integers(0, 79), st.integers(0, 59))
RECTANGLES = st.tuples(POINTS, POINTS, st.sampled_from([255, 255, 255, 0, 1, 128]))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([0, 0, 255]), st.lists(RECTANGLES, max_size=3))
@example(0, [((30, 10), (40, 50), 255), ((2, 2), (2, 2), 255)])  # a stray pixel
@example(255, [((30, 10), (40, 50), 0)])  # black on white
def test_result_equals_read_mask(tmp_path, background, rectangles):
    image, path = np.full((60, 80), background, np.uint8), tmp_path / "mask.png"
    for rectangle in rectangles:
        cv2.rectangle(image, *rectangle, -1)
    cv2.imwrite(path, image)
    np.testing.assert_array_equal(read_binary_mask(path), read_mask(path))


@pytest.mark.parametrize("byte_count", [0, 4, 20, 60])
def test_truncated_file_raises_input_error(tmp_path, byte_count):
    (path := tmp_path / "mask.png").write_bytes(
        cv2.imencode(".png", np.eye(60, dtype=np.uint8))[1][:byte_count]
    )
    with pytest.raises(InputError):
        read_binary_mask(path)
