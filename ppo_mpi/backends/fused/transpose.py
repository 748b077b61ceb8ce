"""Transposition, as LLVM vector code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ppo_mpi.backends.fused.compiler import kernel
from ppo_mpi.backends.fused.simd import F32, LANES, Emitter


@intrinsic
def _transpose_tile(typing, source, source_row, target, target_row):  # type: ignore[no-untyped-def]
    """LANES rows of 4 columns. Shuffles are cheap only within groups of 4 lanes, so the loads put
    each 4 × 4 square into one such group."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, target, target_row = arguments
        code, four = Emitter(builder), ir.VectorType(F32, 4)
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
        for r, row in enumerate(rows):
            code.store(row, code.at(target, r, target_row))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@kernel("void(f4[::1], f4[::1], i8, i8)")
def transpose(source: Any, target: Any, rows: int, columns: int) -> None:
    """target = source.view(rows, columns).T, both flat."""
    if rows < LANES or columns < 4:
        for column in range(columns):
            for row in range(rows):
                target[column * rows + row] = source[row * columns + column]
        return
    # A last tile that would overhang moves back, and repeats part of the one before.
    for tile_column in range(0, columns, 4):
        for tile_row in range(0, rows, LANES):
            row, column = min(tile_row, rows - LANES), min(tile_column, columns - 4)
            origin = source.ctypes.data + 4 * (row * columns + column)
            end = target.ctypes.data + 4 * (column * rows + row)
            _transpose_tile(origin, columns, end, rows)  # type: ignore[call-arg]
