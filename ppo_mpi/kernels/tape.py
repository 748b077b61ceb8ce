"""A `Tape` is a list of kernel calls on a block of rows. `blocks` runs it.

It is written once, in Python. Reverse-mode differentiation happens then too, by appending the
backward calls, and not each time that it runs.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.kernels import blocks
from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.matrix import (
    add_columns,
    add_rows,
    copy,
    copy_flags,
    copy_rows,
    transpose,
)

# A block's rows. Sequences are never cut, and the cells' products need a few to work on at once.
_BLOCK_ROWS, _LEAST_SEQUENCES, _MOST_ROWS = 64, 4, 4096
# For an array that a tape does not read.
NOTHING = np.zeros(0, np.float32)
# How Python calls a kernel that takes an address, a list of arrays and its length.
Run = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory of the block, which others take over after its last use."""

    size: int


@dataclass(frozen=True, eq=False)
class CallersArray:
    index: int
    itemsize: int
    item_bytes: int
    sum_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Matrix:
    """Where a kernel's operand lies. Sizes are in elements."""

    memory: np.ndarray | Buffer | CallersArray
    width: int
    row_stride: int
    column_stride: int = 1
    offset: int = 0
    # Its rows for each item of the block; 0 for what all rows share, such as a weight.
    repeat: int = 0

    @property
    def is_by_columns(self) -> bool:
        return self.column_stride != 1

    def columns(self, start: int, stop: int) -> "Matrix":
        return replace(self, offset=self.offset + start * self.column_stride, width=stop - start)


class Parameter(NamedTuple):
    """A trained tensor. One with a single axis is a matrix whose rows are all the same row."""

    value: Matrix
    # A copy of a weight's transpose.
    flipped: Matrix


class Tape:
    def __init__(self, steps: int = 1, size: int = 0) -> None:
        """An item has `steps` rows. `size` is that of the flat gradient, if it finds one."""
        self.steps, self._size = steps, size
        self._capacity = max(_BLOCK_ROWS // steps, min(_LEAST_SEQUENCES, _MOST_ROWS // steps), 1)
        # A vector's worth of slack, since a piece of a block can start at any row.
        self._height = _whole_vectors(self._capacity * steps) + LANES
        self._calls: list[tuple[Kernel, tuple[Matrix, ...]]] = []
        self._in_place: set[int] = set()
        self._loaded: dict[str, Matrix] = {}
        self._backwards: dict[Matrix, Callable[[Matrix], None]] = {}
        self._gradients: dict[Matrix, list[Matrix]] = {}
        self._functions: list[Callable[[], object]] = []
        self.arrays: dict[str, CallersArray] = {}

    def rows(self, width: int, per_item: bool = False) -> Matrix:
        stride = _whole_vectors(width)
        stride += 16 * (stride % 128 == 0)  # or else a column would crowd a few cache sets
        height, repeat = (self._capacity, 1) if per_item else (self._height, self.steps)
        return Matrix(Buffer(height * stride), width, stride, repeat=repeat)

    def columns(self, width: int) -> Matrix:
        return Matrix(Buffer(width * self._height), width, 1, self._height, repeat=self.steps)

    def like(self, other: Matrix, width: int | None = None) -> Matrix:
        return (self.columns if other.is_by_columns else self.rows)(width or other.width)

    def constant(self, value: float, width: int = 1) -> Matrix:
        """It can be read in any layout."""
        return Matrix(np.full(width + self._height, value, np.float32), width, 0)

    def python(self, function: Callable[[], object]) -> Matrix:
        """One word, by which a kernel can call it."""
        self._functions.append(function)
        return Matrix(np.array([id(function)], np.int64), 0, 0)

    def array(self, name: str, width: int, itemsize: int = 4, per_item: bool = False) -> Matrix:
        """One of the caller's arrays, [items, steps, width], or [items, width] if `per_item`."""
        repeat = 1 if per_item else self.steps
        new = CallersArray(len(self.arrays), itemsize, repeat * width * itemsize)
        return Matrix(self.arrays.setdefault(name, new), width, width, repeat=repeat)

    def sum(self, name: str, width: int) -> Matrix:
        """A caller's vector that starts at zero, and that kernels add each share's rows into."""
        new = CallersArray(len(self.arrays), 4, 0, 4 * width)
        return Matrix(self.arrays.setdefault(name, new), width, 0)

    def load(self, name: str, width: int = 1, itemsize: int = 4) -> Matrix:
        """One of the caller's arrays, as Columns."""
        if name not in self._loaded:
            self._loaded[name] = self.copy(self.array(name, width, itemsize), self.columns(width))
        return self._loaded[name]

    def copy(self, source: Matrix, target: Matrix) -> Matrix:
        kernel = copy
        if isinstance(source.memory, CallersArray) and source.memory.itemsize == 1:
            kernel = copy_flags
        elif source.width >= LANES and not source.is_by_columns:
            kernel = transpose if target.is_by_columns else copy_rows
        self.call(kernel, source, target)
        return target

    def call(self, kernel: Kernel, *operands: Matrix, in_place: bool = False) -> None:
        """The kernel's `rows` are those of its first operand that has any.

        `in_place` lets its result take the memory of an operand that nothing reads afterwards.
        """
        assert len(operands) == len(kernel.parameters) - 1 <= blocks.MAX_OPERANDS, kernel.name
        if in_place:
            self._in_place.add(len(self._calls))
        self._calls.append((kernel, operands))

    def record(self, output: Matrix, backward: Callable[[Matrix], None]) -> Matrix:
        """`backward` takes the output's gradient, which it must leave as it is."""
        self._backwards[output] = backward
        return output

    def needs_gradient(self, x: Matrix) -> bool:
        return x in self._backwards

    def add_gradient(self, x: Matrix, gradient: Matrix) -> Matrix:
        self._gradients.setdefault(x, []).append(gradient)
        return gradient

    def new_gradient(self, x: Matrix) -> Matrix:
        """A part of x's gradient, for a kernel to write."""
        return self.add_gradient(x, self.like(x))

    def gradient_of(self, parameter: Parameter) -> Matrix:
        """Its place in each share's flat gradient, for a kernel to add to."""
        return replace(parameter.value, memory=self.sum("gradient", self._size).memory)

    def backward(self) -> None:
        for output, backward in reversed(self._backwards.items()):
            if parts := self._gradients.get(output):
                backward(reduce(self.plus, parts))

    def plus(self, x: Matrix, other: Matrix) -> Matrix:
        self.call(add_columns if x.is_by_columns else add_rows, x, other, y := self.like(x))
        return y

    def link(self) -> "Tape":
        """Compile the kernels that it calls, and lay out the tables that `blocks` reads."""
        self._memory = self._allocate()
        arrays = [(array.item_bytes, array.sum_bytes, 0, 0) for array in self.arrays.values()]
        self._tables = [
            np.array(arrays, np.int64),
            np.array([self._encoded(*call) for call in self._calls], np.int64),
            np.zeros((self._capacity, blocks.ADDRESSES + len(arrays)), np.int64),
            np.zeros(blocks.VIEW_WORDS, np.int64),
        ]
        counts = [self._capacity, len(arrays), len(self._calls), 0, 0]
        self._header = np.array(counts + [table.ctypes.data for table in self._tables], np.int64)
        self.address, self._run = self._header.ctypes.data, Run(blocks.run.address)
        return self

    def run(self, arrays: list[Any]) -> None:
        """Each share's arrays in turn, contiguous and in the order of `self.arrays`."""
        if (unfit := self._run(self.address, arrays, len(arrays))) >= 0:
            name, found = list(self.arrays)[unfit % len(self.arrays)], arrays[unfit]
            raise ValueError(f"The kernels cannot take {found.dtype} {found.shape} as {name}.")

    def _allocate(self) -> dict[Buffer, np.ndarray]:
        last_use = {m.memory: n for n, (_, ms) in enumerate(self._calls) for m in _buffered(ms)}
        memory: dict[Buffer, np.ndarray] = {}
        free: dict[int, list[np.ndarray]] = {}
        for number, (_, operands) in enumerate(self._calls):
            used: dict[Any, None] = {matrix.memory: None for matrix in _buffered(operands)}
            for buffer in used:  # a result comes after what it is made from
                if buffer not in memory:
                    spare = free.get(buffer.size)
                    memory[buffer] = spare.pop() if spare else aligned_rows(1, buffer.size)[0]
                if last_use[buffer] == number and number in self._in_place:
                    free.setdefault(buffer.size, []).append(memory[buffer])
            for buffer in used:
                if last_use[buffer] == number and number not in self._in_place:
                    free.setdefault(buffer.size, []).append(memory[buffer])
        return memory

    def _encoded(self, kernel: Kernel, operands: tuple[Matrix, ...]) -> list[int]:
        places: list[int] = []
        origins: list[int] = []
        for matrix in operands:
            memory = matrix.memory
            if isinstance(memory, CallersArray):
                origin = memory.index, memory.itemsize * matrix.offset, 0
            else:
                array = self._memory[memory] if isinstance(memory, Buffer) else memory
                address = array.ctypes.data + 4 * matrix.offset
                origin = -1, address, 4 * matrix.repeat * matrix.row_stride
            places += [origin[1], matrix.row_stride, matrix.column_stride, matrix.width]
            origins += origin
        repeat = next((matrix.repeat for matrix in operands if matrix.repeat), 1)
        is_by_share = any(isinstance(matrix.memory, CallersArray) for matrix in operands)
        words = [kernel.address, repeat, len(operands) * is_by_share, *places]
        words += [0] * (blocks.ORIGINS - len(words)) + origins
        return words + [0] * (blocks.CALL_WORDS - len(words))


def aligned_rows(rows: int, length: int) -> np.ndarray:
    """Zeros whose rows start on cache lines."""
    width = cache_friendly_stride(length)
    memory = np.zeros(rows * width + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * width].reshape(rows, width)[:, :length]


def cache_friendly_stride(width: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same cache sets."""
    return (-(-width // 16) | 1) * 16


def _whole_vectors(count: int) -> int:
    return -(-count // LANES) * LANES


def _buffered(operands: tuple[Matrix, ...]) -> list[Any]:
    return [matrix for matrix in operands if isinstance(matrix.memory, Buffer)]


@dataclass(frozen=True)
class Pair:
    """A layer with no weights, as two kernels:

    forward(rows, x, *given, y)
    backward(rows, x, *given, dy, dx), or with y in the place of x if `reads_output`
    """

    forward: Kernel
    backward: Kernel
    reads_output: bool = False
    # Of y, if it is not that of x.
    width: int | None = None
    # Whether a value depends only on those at its own place, so that it can overwrite them.
    in_place: bool = False

    def __call__(self, tape: Tape, x: Matrix, *given: Matrix) -> Matrix:
        tape.call(self.forward, x, *given, y := tape.like(x, self.width), in_place=self.in_place)

        def backward(dy: Matrix) -> None:
            read, dx = y if self.reads_output else x, tape.new_gradient(x)
            tape.call(self.backward, read, *given, dy, dx, in_place=self.in_place)

        return tape.record(y, backward) if tape.needs_gradient(x) else y
