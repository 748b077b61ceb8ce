"""Read the arrays and plain values in a pickle, and import or call nothing that it names."""

import io
import pickle
import zipfile
from typing import Any

import numpy as np

_TORCH_TYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2"}


class Record(dict[Any, Any]):
    """Stands for any object: the arguments that would make it, its state, and its items."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        pass


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type(name, (Record,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_pickle(data: bytes) -> Any:
    """Every instance of a class comes as a Record, whose type has that class's name."""
    return _Reader(io.BytesIO(data)).load()


def numpy_array(value: Any) -> np.ndarray:
    """From the record of a NumPy array or scalar, or from a plain number."""
    if not isinstance(value, Record):
        return np.array(float(value))
    if type(value).__name__ == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    elif type(value).__name__ == "_frombuffer":
        data, dtype, shape, order = value.arguments[:4]
    else:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return values.astype(np.float64).reshape(shape, order="F" if order == "F" else "C")


def torch_tensors(data: bytes) -> dict[str, np.ndarray]:
    """The floating-point tensors of a state dict that `torch.save` wrote."""
    archive, tensors = zipfile.ZipFile(io.BytesIO(data)), {}
    root = archive.namelist()[0].partition("/")[0]
    for name, tensor in read_pickle(archive.read(f"{root}/data.pkl")).items():
        (_, storage, key, *_), offset, shape, strides = tensor.arguments[:4]
        dtype = np.dtype(_TORCH_TYPES.get(storage.__name__, "u1"))
        # Unlike as_strided, this constructor checks the strides against the buffer.
        view: np.ndarray = np.ndarray(
            shape,
            dtype,
            archive.read(f"{root}/data/{key}"),
            offset * dtype.itemsize,
            [stride * dtype.itemsize for stride in strides],
        )
        tensors[name] = view.astype(np.float32)
    return tensors
