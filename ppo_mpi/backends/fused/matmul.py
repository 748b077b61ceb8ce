"""A matrix product for small layers, as LLVM vector code.

At these sizes a BLAS call spends most of its time packing its operands. This one reads them in
place, by address and stride. Each result is one chain of multiply-adds in order, so it does not
depend on the rows around it, on alignment or on threads.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

LANES = 16
_ASKED_FEATURES = getattr(config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _ASKED_FEATURES is None else _ASKED_FEATURES
# Rows × vectors of results held in registers, for whole vectors and for a last, partial one.
_WIDE, _NARROW = ((4, 4), (8, 1)) if "+avx512f" in _FEATURES else ((6, 1), (4, 1))
_WIDE_ROWS, _WIDE_COLUMNS, _NARROW_ROWS = _WIDE[0], _WIDE[1] * LANES, _NARROW[0]

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _MASK = ir.VectorType(_F32, LANES), ir.VectorType(ir.IntType(1), LANES)


class _Emitter:
    """Vector instructions on float32 addresses. `columns` limits the lanes touched."""

    def __init__(self, builder: Any, columns: Any) -> None:
        self.builder, self.mask = builder, None
        if columns is not None:
            lanes = ir.Constant(ir.VectorType(_I32, LANES), list(range(LANES)))
            self.mask = builder.icmp_signed("<", lanes, self.splat(builder.trunc(columns, _I32)))

    def at(self, address: Any, index: Any, stride: Any) -> Any:
        builder = self.builder
        return builder.add(address, builder.mul(builder.mul(index, stride), _I64(4)))

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(_I32, LANES)(None))

    def broadcast(self, address: Any) -> Any:
        return self.splat(self.builder.load(self.builder.inttoptr(address, _F32.as_pointer())))

    def load(self, address: Any, vector: int) -> Any:
        pointer = self._pointer(address, vector)
        if self.mask is None:
            return self.builder.load(pointer, align=4)
        arguments = [pointer, _I32(4), self.mask, _VECTOR(None)]
        return self.call("llvm.masked.load.v16f32.p0", _VECTOR, arguments)

    def store(self, value: Any, address: Any, vector: int) -> None:
        pointer = self._pointer(address, vector)
        if self.mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            arguments = [value, pointer, _I32(4), self.mask]
            self.call("llvm.masked.store.v16f32.p0", ir.VoidType(), arguments)

    def call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def _pointer(self, address: Any, vector: int) -> Any:
        shifted = self.builder.add(address, _I64(4 * LANES * vector))
        return self.builder.inttoptr(shifted, _VECTOR.as_pointer())


def _tile(height: int, vectors: int, partial: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, a_row, a_step, b, start, start_row, c, width, rows, depth, columns = arguments
        code = _Emitter(builder, columns if partial else None)
        # A tile that overhangs the last row repeats it, and stores the same result again.
        last = builder.sub(rows, _I64(1))
        indices = [code.call("llvm.smin.i64", _I64, [_I64(r), last]) for r in range(height)]
        sums = [
            [
                cgutils.alloca_once_value(builder, code.load(code.at(start, row, start_row), v))
                for v in range(vectors)
            ]
            for row in indices
        ]
        with cgutils.for_range(builder, depth) as loop:
            right = [code.load(code.at(b, loop.index, width), v) for v in range(vectors)]
            for row, row_sums in zip(indices, sums, strict=True):
                left = code.broadcast(code.at(code.at(a, row, a_row), loop.index, a_step))
                for vector, slot in zip(right, row_sums, strict=True):
                    operands = [left, vector, builder.load(slot)]
                    builder.store(code.call("llvm.fmuladd.v16f32", _VECTOR, operands), slot)
        for row, row_sums in zip(indices, sums, strict=True):
            for v, slot in enumerate(row_sums):
                code.store(builder.load(slot), code.at(c, row, width), v)
        return context.get_dummy_value()

    @intrinsic
    def tile(typing, a, a_row, a_step, b, start, start_row, c, width, rows, depth, columns):  # type: ignore[no-untyped-def]
        return types.void(*[types.int64] * 11), emit

    return tile


_wide_tile, _narrow_tile = _tile(*_WIDE, partial=False), _tile(*_NARROW, partial=True)


@njit("void(i8, i8, i8, i8, i8, i8, i8, i8, i8, i8)", cache=True, nogil=True)
def matmul(
    a: int,
    a_row: int,
    a_step: int,
    b: int,
    start: int,
    start_row: int,
    c: int,
    rows: int,
    depth: int,
    width: int,
) -> None:
    """torch.addmm: C = start + A @ B, on float32 addresses, with strides in elements.

    A is [rows, depth] with any strides. B [depth, width] and C [rows, width] are contiguous.
    `start` is a bias if `start_row` is 0; to accumulate, pass C with `start_row` = `width`.
    """
    column = 0
    while column < width:
        wide = width - column >= _WIDE_COLUMNS
        for row in range(0, rows, _WIDE_ROWS if wide else _NARROW_ROWS):
            left, right = a + 4 * row * a_row, b + 4 * column
            first, out = start + 4 * (row * start_row + column), c + 4 * (row * width + column)
            if wide:
                _wide_tile(
                    left, a_row, a_step, right, first, start_row, out, width, rows - row, depth, 0
                )
            else:
                rest, lanes = rows - row, min(width - column, LANES)
                _narrow_tile(
                    left, a_row, a_step, right, first, start_row, out, width, rest, depth, lanes
                )
        column += _WIDE_COLUMNS if wide else LANES


@intrinsic
def _transpose_tile(typing, source, source_row, target, target_row):  # type: ignore[no-untyped-def]
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, target, target_row = arguments
        code, half = _Emitter(builder, None), LANES // 2
        rows = [code.load(code.at(source, _I64(r), source_row), 0) for r in range(LANES)]
        zips = [
            ir.VectorType(_I32, LANES)([begin + i // 2 + LANES * (i % 2) for i in range(LANES)])
            for begin in (0, half)
        ]
        # Four perfect shuffles rotate an element's 8-bit index by 4: row and column swap.
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[r], rows[r + half], order)
                for r in range(half)
                for order in zips
            ]
        for r, row in enumerate(rows):
            code.store(row, code.at(target, _I64(r), target_row), 0)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@njit("void(f4[::1], f4[::1], i8, i8)", cache=True, nogil=True)
def transpose(source: Any, target: Any, rows: int, columns: int) -> None:
    """target = source.view(rows, columns).T, both flat."""
    if rows < LANES or columns < LANES:
        for column in range(columns):
            for row in range(rows):
                target[column * rows + row] = source[row * columns + column]
        return
    for tile_row in range(0, rows, LANES):
        for tile_column in range(0, columns, LANES):
            row, column = min(tile_row, rows - LANES), min(tile_column, columns - LANES)
            origin = source[row * columns + column :].ctypes.data
            _transpose_tile(origin, columns, target[column * rows + row :].ctypes.data, rows)  # type: ignore[call-arg]
