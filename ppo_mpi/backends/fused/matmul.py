"""A matrix product for small layers, as LLVM vector code.

At these sizes a BLAS call spends most of its time packing its operands. This one reads them in
place, by address and stride. Each result is one chain of multiply-adds in order, so it does not
depend on the rows around it, on alignment or on threads.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ppo_mpi.backends.fused.activations import FINISHES, PLAIN
from ppo_mpi.backends.fused.compiler import inner, linked_by_name
from ppo_mpi.backends.fused.simd import F32, I64, LANES, Emitter

# Tiles of results held in registers, as rows × vectors, tallest first. A tile needs 8 vectors to
# hide the latency of a multiply-add.
_TILES = [(4, 4), (2, 4), (1, 4)] if LANES == 16 else [(6, 2), (4, 2), (2, 4), (1, 8)]


def _emit_tile(code: Emitter, operands: Any, top: Any, left: Any, shape: tuple[int, int]) -> None:
    a, a_row, a_step, b, start, start_row, c, _, depth, width, finish, outputs = operands
    builder = code.builder
    rows = [builder.add(top, I64(r)) for r in range(shape[0])]

    def vectors_at(matrix: Any, row: Any, stride: Any) -> list[Any]:
        first = code.at(code.at(matrix, row, stride), left)
        return [code.at(first, LANES * v) for v in range(shape[1])]

    sums = [
        [cgutils.alloca_once_value(builder, code.load(v)) for v in vectors_at(start, r, start_row)]
        for r in rows
    ]
    with cgutils.for_range(builder, depth) as loop:
        right = [code.load(address) for address in vectors_at(b, loop.index, width)]
        for row, slots in zip(rows, sums, strict=True):
            factor = code.read(code.at(code.at(a, row, a_row), loop.index, a_step), F32)
            factor = code.splat(factor)
            for vector, slot in zip(right, slots, strict=True):
                builder.store(code.multiply_add(factor, vector, builder.load(slot)), slot)
    for number, finished in FINISHES.items():
        with builder.if_then(builder.icmp_signed("==", finish, I64(number))):
            for row, slots in zip(rows, sums, strict=True):
                for output, slot in zip(vectors_at(outputs, row, width), slots, strict=True):
                    builder.store(finished(code, builder.load(slot), output), slot)
    for row, slots in zip(rows, sums, strict=True):
        for address, slot in zip(vectors_at(c, row, width), slots, strict=True):
            code.store(builder.load(slot), address)


def _emit_product(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    """Cover the rows with ever shorter tiles, and each band's columns with ever narrower ones."""
    rows, width = operands[7], operands[9]

    def whole_steps(begin: Any, limit: Any, step: int) -> Any:
        return builder.sub(limit, builder.urem(builder.sub(limit, begin), I64(step)))

    top = I64(0)
    for height, widest in _TILES:
        bottom, left = whole_steps(top, rows, height), I64(0)
        # Last come the columns that do not fill a vector.
        for vectors in [widest >> halvings for halvings in range(widest.bit_length())] + [0]:
            step = LANES * max(vectors, 1)
            right = whole_steps(left, width, step) if vectors else width
            with (
                cgutils.for_range_slice(builder, left, right, I64(step)) as (column, _),
                cgutils.for_range_slice(builder, top, bottom, I64(height)) as (row, _),
            ):
                code = Emitter(builder, None if vectors else builder.sub(width, column))
                _emit_tile(code, operands, row, column, (height, step // LANES))
            left = right
        top = bottom
    return context.get_dummy_value()


@intrinsic
def _product(typing, a, a_row, a_step, b, start, start_row, c, rows, depth, width, finish, outputs):  # type: ignore[no-untyped-def]
    return types.void(*[types.int64] * 12), _emit_product


@linked_by_name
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
    finish: int,
    outputs: int,
) -> None:
    """C = finish(start + A @ B), on float32 addresses, with strides in elements.

    A is [rows, depth] with any strides. B [depth, width] and C [rows, width] are contiguous.
    `start` is a bias if `start_row` is 0. `finish` is one of `activations`; a slope reads
    `outputs`, which has C's shape.
    """
    _product(a, a_row, a_step, b, start, start_row, c, rows, depth, width, finish, outputs)  # type: ignore[call-arg]


@inner
def add_product(
    a: int, a_row: int, a_step: int, b: int, c: int, rows: int, depth: int, width: int
) -> None:
    """C += A @ B."""
    matmul(a, a_row, a_step, b, c, width, c, rows, depth, width, PLAIN, 0)
