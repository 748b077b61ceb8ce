"""The states of Python's and NumPy's global generators, as bytes: 624 words and a position.

They change hands at every step. `getstate` and `get_state` take 17 and 89 µs, and a copy of their
memory 0.2. Neither library promises a layout, so memory is used only where it is seen to fit.
"""

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np

PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
# The process's own, since to replace it while another thread draws is not safe.
_bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
NUMPY: Any = _bits if type(_bits) is np.random.MT19937 else np.random.MT19937(0)


def set_python(words: np.ndarray, spare_normal: float | None = None) -> None:
    position, *key = words.tolist()
    PYTHON.setstate((PYTHON.VERSION, (*key, position), spare_normal))


def set_numpy(words: np.ndarray) -> None:
    # NumPy would take a position beyond the key, and read there.
    state = {"key": words[:-1], "pos": min(words[-1], 624)}
    NUMPY.state = {"bit_generator": "MT19937", "state": state}


class _BySetters:
    """Stands for memory of another layout."""

    def __init__(self, words: Callable[[], np.ndarray], put: Callable[[np.ndarray], None]) -> None:
        self.tobytes, self._put = lambda: words().astype(np.uint32).tobytes(), put

    def __setitem__(self, whole: slice, data: bytes) -> None:
        self._put(np.frombuffer(data, np.uint32))


def _words(owner: Any, address: int, slow: _BySetters) -> Any:
    """The memory at `address`, if it lies within `owner` and holds just what its getter gives."""
    expected = slow.tobytes()
    if 0 < address - id(owner) <= type(owner).__basicsize__ - len(expected):
        memory = memoryview((ctypes.c_char * len(expected)).from_address(address)).cast("B")
        if memory == expected:
            return memory
    return slow


_python = _BySetters(lambda: np.roll(PYTHON.getstate()[1], 1), set_python)
_numpy = _BySetters(lambda: np.append(*NUMPY.state["state"].values()), set_numpy)
PYTHON_WORDS = _words(PYTHON, id(PYTHON) + object.__basicsize__, _python)
NUMPY_WORDS = _words(NUMPY, NUMPY.ctypes.state_address, _numpy)
