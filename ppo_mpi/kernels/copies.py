"""Copy a matrix, from one layout to the same or to another."""

from typing import Any

from llvmlite import ir
from numba import types

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.lanes import primitive
from ppo_mpi.kernels.matrix import Flags, Rows, Scalars, fields
from ppo_mpi.kernels.simd import F32, Emitter


@primitive
def _transpose_tile(typing: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """LANES rows of 4 columns. Shuffles are cheap only within groups of 4 lanes, so the loads put
    each 4 × 4 square into one such group."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, _, _ = fields(builder, arguments[0])
        target, _, target_column, _ = fields(builder, arguments[1])
        code, four, (row, column) = Emitter(builder), ir.VectorType(F32, 4), arguments[2:]
        source = code.at(code.at(source, row, source_row), column)
        target = code.at(code.at(target, column, target_column), row)
        rows = [code.read(code.at(source, r, source_row), four) for r in range(LANES)]
        while len(rows) > 4:
            half, both = len(rows) // 2, list(range(2 * rows[0].type.count))
            pairs = [r + 4 * (r // 4) for r in range(half)]
            rows = [code.shuffle(rows[r], rows[r + 4], both) for r in pairs]
        zips = [
            [i // 4 * 4 + begin + i % 4 // 2 + LANES * (i % 2) for i in range(LANES)]
            for begin in (0, 2)
        ]
        # Two perfect shuffles rotate an element's 4-bit index by 2: row and column swap.
        for _ in range(2):
            rows = [code.shuffle(rows[r], rows[r + 2], order) for r in (0, 1) for order in zips]
        for r, vector in enumerate(rows):
            code.store(vector, code.at(target, r, target_column))
        return context.get_dummy_value()

    return types.void(source, target, types.int64, types.int64), emit


@Kernel
def copy(rows: int, source: Scalars, target: Scalars) -> None:
    """Tensor.copy_, with any strides."""
    for i in range(target.width):
        for row in range(rows):
            target[row, i] = source[row, i]


@Kernel
def copy_rows(rows: int, source: Rows, target: Rows) -> None:
    for row in range(rows):
        for i in range(0, target.width, LANES):
            target[row, i] = source[row, i]


@Kernel
def copy_flags(rows: int, source: Flags, target: Scalars) -> None:
    for i in range(target.width):
        for row in range(rows):
            target[row, i] = source[row, i]


@Kernel
def transpose(rows: int, source: Scalars, target: Scalars) -> None:
    """`copy`, from a matrix whose rows are contiguous to one whose columns are."""
    if rows < LANES or source.width < 4:
        copy(rows, source, target)
        return
    # A last tile that would overhang moves back, and repeats part of the one before.
    for column in range(0, source.width, 4):
        for row in range(0, rows, LANES):
            _transpose_tile(source, target, min(row, rows - LANES), min(column, source.width - 4))
