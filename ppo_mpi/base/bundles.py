"""One safetensors file that also carries a description: a policy, or a failed episode."""

import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ppo_mpi.base.encoding import Arrays
from ppo_mpi.base.files import FORMAT, check_format, replacing, writing
from ppo_mpi.errors import UsageError

# Each array's type and shape, by name.
Layout = dict[str, tuple[str, tuple[int, ...]]]
# Of the description, in the file's metadata.
_KEY = "ppo_mpi"
# In a description: that its run noted its code as its user's own. See config/trust.py.
NOTED = "noted"

# What a file of another kind is, by its first bytes or by the members of its archive.
SB3_MODEL, TORCH_CHECKPOINT = "a Stable-Baselines3 model", "a PyTorch checkpoint"
_BEGINNINGS = {
    rb"\x80\x02\x8a\x0a": TORCH_CHECKPOINT,
    rb"\x80[\x02-\x05](\x95|[c}\](])": "a Python pickle",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"GGUF": "a GGUF model",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"\x08[\x01-\x1f][\x12\x3a]": "an ONNX model",
    rb"version https://git-lfs": "a Git LFS pointer, in place of the file (run git lfs pull)",
    rb"PK\x03\x04": "a zip archive that is cut short",
    rb"[^\0-\x08\x0e-\x1f]+\Z": "a text file",
    rb"\Z": "empty",
}
_MEMBERS = {
    r"policy\.pth": SB3_MODEL,
    r"parameter_list": "a model of the first Stable-Baselines, for TensorFlow",
    r"[^/]+/constants\.pkl": "a TorchScript module",
    r"[^/]+/data\.pkl": TORCH_CHECKPOINT,
    r"model\.weights\.h5": "a Keras model",
    r".*\.npy": "a NumPy archive",
    r".+/policy\.pth": "a Stable-Baselines3 model that was zipped again inside a folder",
}


def write_bundle(path: Path, arrays: Arrays, description: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, NOTED: True} | description, allow_nan=False)
    # The widest types come first, so that each array is aligned.
    ordered = dict(sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])))
    with writing(path), replacing(path) as partial, partial.open("wb") as file:
        file.writelines(file_content(layout_of(ordered), [ordered], {_KEY: text}))


def layout_of(arrays: Arrays) -> Layout:
    return {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


def file_content(
    layout: Layout, parts: Iterable[Arrays], metadata: dict[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """A safetensors file's bytes. `parts` bring the arrays of `layout`, in its order.

    The library wants all arrays at once, and copies them twice.
    """
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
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


def read_bundle(path: Path, kind: str) -> tuple[Arrays, dict[str, Any]]:
    """`kind` is the key that the description must have."""
    try:
        with safe_open(path, "np") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        check_format(description["format"], path)
        description[kind]
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UsageError(
            f"Expected a ppo_mpi {kind} file, but {path} {_cause(path, error)}."
        ) from None
    return arrays, description


def _cause(path: Path, error: Exception) -> str:
    if not path.is_file():
        return "does not exist"
    if isinstance(error, KeyError):
        return "was not written as one: it is a safetensors file of another kind"
    if (found := kind_of_file(path)) == SB3_MODEL:
        return f"is {found}. Start a run from it with --warm-start, and use that run"
    return f"is {found}" if found else f"is damaged ({error})"


def kind_of_file(path: Path) -> str | None:
    """None for a safetensors file, whole or not, and for one of no known kind."""
    with suppress(OSError):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(256)
        if start[4:10] == b'\0\0\0\0{"':
            return None
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            found = (k for m, k in _MEMBERS.items() if any(re.fullmatch(m, n) for n in names))
            return next(found, "a zip archive")
        return next((k for pattern, k in _BEGINNINGS.items() if re.match(pattern, start)), None)
    return None
