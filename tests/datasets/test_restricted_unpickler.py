import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gaitcli.datasets.restricted_unpickler import read_pickled_array
from gaitcli.errors import InputError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickles") / "array.pkl"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@given(
    array=arrays.arrays(
        st.sampled_from(["u1", "?", "<f4", ">f8", "<i8"]), arrays.array_shapes(min_dims=3, max_dims=3)
    ),
    axes=st.permutations(range(3)),
)
def test_numeric_array_round_trips(protocol, array, axes, path):
    path.write_bytes(pickle.dumps(array.transpose(axes), protocol))
    np.testing.assert_array_equal(read_pickled_array(path), array.transpose(axes))


def test_referenced_callable_is_not_executed(path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    path.write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(InputError, match=r"mkdir is not allowed"):
        read_pickled_array(path)
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize("content", [np.array([{}]), {"frames": 1}, "text", [1, 2]])
def test_non_numeric_content_is_rejected(content, path):
    path.write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match="not a pickled array"):
        read_pickled_array(path)


@given(length=st.integers(0, 200))
def test_truncated_file_is_rejected(length, path):
    path.write_bytes(pickle.dumps(np.ones((4, 8, 8), np.uint8))[:length])
    with pytest.raises(InputError, match="not a pickled array"):
        read_pickled_array(path)
