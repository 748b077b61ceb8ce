"""A safetensors file that is written part by part, so that no process holds all of it.

The library writes only what it is given at once. It does the reading.
"""

import json
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ppo_mpi.storage.encoding import Arrays

# Each array's type and shape, by name.
Layout = dict[str, tuple[str, tuple[int, ...]]]


def layout_of(arrays: Arrays) -> Layout:
    return {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


def file_content(layout: Layout, parts: Iterable[Arrays]) -> Iterator[bytes | memoryview]:
    """The file's bytes. `parts` bring the arrays of `layout`, in its order."""
    entries, end = {}, 0
    for name, (type_name, shape) in layout.items():
        dtype = np.dtype(type_name)
        start, end = end, end + dtype.itemsize * math.prod(shape)
        code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for part in parts:
        yield from map(_bytes_of, part.values())
        del part  # before the next one arrives


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data
