"""Reverse-mode differentiation, done once as a Program is written, and not each time it runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.matrix import Columns, Rows
from ppo_mpi.kernels.program import Matrix, Program


class Parameter(NamedTuple):
    """A trained tensor. One with a single axis is a matrix whose rows are all the same row."""

    value: Matrix
    # A copy of a weight's transpose.
    flipped: Matrix


class Tape(Program):
    def __init__(self, steps: int, size: int) -> None:
        """`size` is that of the flat vector."""
        super().__init__(steps)
        self._size = size
        self._backwards: dict[Matrix, Callable[[Matrix], None]] = {}
        self._gradients: dict[Matrix, list[Matrix]] = {}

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
        self.call(_add_columns if x.is_by_columns else _add_rows, x, other, y := self.like(x))
        return y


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


@Kernel
def _add_rows(rows: int, x: Rows, other: Rows, y: Rows) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            y[row, i] = x[row, i] + other[row, i]


@Kernel
def _add_columns(rows: int, x: Columns, other: Columns, y: Columns) -> None:
    for i in range(x.width):
        for row in range(0, rows, LANES):
            y[row, i] = x[row, i] + other[row, i]
