"""Nested Python state as strict JSON plus named arrays, with no pickle.

Whatever JSON cannot hold becomes {"$": kind, "value": ...}.
"""

import math
import random
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

Arrays = dict[str, np.ndarray]
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class ArraySource(Protocol):
    def __getitem__(self, name: str, /) -> np.ndarray: ...


class Unstorable(TypeError):
    """Says what could not be stored."""


def storable_copy(value: Any) -> Any:
    """`value` as it would come back from a checkpoint."""
    arrays: Arrays = {}
    tree = encode(value, arrays)
    return decode(tree, {name: array.copy() for name, array in arrays.items()})


def same_values(first: Any, second: Any) -> bool:
    """Of two storable values. Their types count too, and NaN equals NaN."""
    if type(first) is not type(second):
        return False
    if isinstance(first, np.random.Generator):
        return same_values(first.bit_generator.state, second.bit_generator.state)
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(
            same_values(first[k], second[k]) for k in first
        )
    if isinstance(first, (list, tuple, deque)):
        return len(first) == len(second) and all(map(same_values, first, second))
    if hasattr(first, "shape"):
        return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=True)
    return first == second or repr(first) == repr(second)


def encode(value: Any, arrays: Arrays, prefix: str = "") -> Any:
    """The JSON form. Arrays are added to `arrays`, and named in it by `prefix` and a number."""

    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {"$": kind, "value": encode(content, arrays, prefix)}

    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return tagged("scalar", [value.dtype.name, value.item()])
    if isinstance(value, float) and not math.isfinite(value):
        return tagged("float", str(value))
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    if isinstance(value, list):
        return [encode(item, arrays, prefix) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: encode(item, arrays, prefix) for key, item in value.items()}
        return tagged("dict", [list(pair) for pair in value.items()])
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        name = f"{prefix}{len(arrays)}"
        arrays[name] = np.asarray(value, order="C")
        return tagged("array", name)
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return tagged(kind, list(value))
    if isinstance(value, deque):
        return tagged("deque", [list(value), value.maxlen])
    if isinstance(value, (bytes, bytearray)):
        return tagged("bytes", np.frombuffer(value, np.uint8))
    if isinstance(value, np.random.Generator):
        return tagged("generator", value.bit_generator.state)
    if isinstance(value, random.Random):
        return tagged("random", value.getstate())
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return tagged("tensor", value.numpy(force=True))
    kind = f"array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise Unstorable(f"a value of type {kind}, which is not an array or a plain value")


def decode(tree: Any, arrays: ArraySource) -> Any:
    if isinstance(tree, list):
        return [decode(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: decode(item, arrays) for key, item in tree.items()}
    kind, content = tree["$"], decode(tree["value"], arrays)
    return arrays[content] if kind == "array" else _DECODERS[kind](content)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    if state["bit_generator"] not in _GENERATORS:
        raise Unstorable(f"a generator of type {state['bit_generator']}")
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)


def _random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


_DECODERS: dict[str, Any] = _COLLECTIONS | {
    "scalar": lambda content: np.dtype(content[0]).type(content[1]),
    "float": float,
    "dict": dict,
    "deque": lambda content: deque(*content),
    "bytes": np.ndarray.tobytes,
    "generator": _generator,
    "random": _random,
    "tensor": _tensor,
}
