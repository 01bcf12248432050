"""Safe loading of the array in an OpenGait pickle.

No callable that the file names is executed, not even NumPy's constructors. Stubs collect the shape, dtype and
bytes instead.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from gaitcli.errors import InputError
from gaitcli.video.inputs import SourceError

MAX_PICKLE_BYTES = 2**30  # three hours of 64x64 silhouettes


class _DtypeStub:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise pickle.UnpicklingError(f"dtype {code} is not numeric")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStub:
    array: np.ndarray

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, stub, is_fortran, buffer = state
        self.array = np.frombuffer(buffer, stub.dtype).reshape(shape, order="F" if is_fortran else "C")


class _BufferArrayStub(_ArrayStub):
    """An array in pickle protocol 5. `axes` is present if the array was transposed."""

    def __init__(self, buffer: bytes, dtype: _DtypeStub, shape: Any, order: str, axes: Any = None) -> None:
        self.__setstate__((1, shape, dtype, order == "F", buffer))
        if axes is not None:
            self.array = self.array.transpose(axes)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stubs = {
            "numpy._reconstruct": _ArrayStub,
            "numpy.ndarray": _ArrayStub,
            "numpy._frombuffer": _BufferArrayStub,
            "numpy.dtype": _DtypeStub,
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # protocol 2 stores bytes as text
        }
        if stub := stubs.get(f"{module.partition('.')[0]}.{name}"):
            return stub
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")


def read_pickled_array(path: Path) -> np.ndarray:
    """Return the numeric array pickled at `path`. A list of per-frame arrays is stacked.

    Raises:
        SourceError: The file is unreadable, exceeds `MAX_PICKLE_BYTES`, or contains anything else.
    """
    try:
        if path.stat().st_size > MAX_PICKLE_BYTES:
            raise SourceError(path, f"over the limit of {MAX_PICKLE_BYTES >> 30} GB for a sequence")
        with path.open("rb") as file:
            content = _ArrayUnpickler(file).load()
        return np.array([stub.array for stub in content]) if isinstance(content, list) else content.array
    except InputError:
        raise
    except OSError as error:
        raise SourceError(path, str(error.strerror)) from error
    except Exception as error:  # pickle can raise any exception for a corrupt file
        raise SourceError(path, f"not a pickled array ({error})") from error
