"""A matrix product for small layers, as LLVM vector code.

At these sizes a BLAS call spends most of its time packing its operands. This one reads them in
place. Each result is one chain of multiply-adds in order, so it does not depend on the rows around
it, on alignment or on threads.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.lanes import primitive
from ppo_mpi.kernels.matrix import Rows, Scalars, fields
from ppo_mpi.kernels.simd import F32, I64, Emitter

# Tiles of results held in registers, as rows × vectors, tallest first. A tile needs 8 vectors to
# hide the latency of a multiply-add.
_TILES = [(4, 4), (2, 4), (1, 4)] if LANES == 16 else [(6, 2), (4, 2), (2, 4), (1, 8)]


def _emit_tile(code: Emitter, matrices: Any, top: Any, left: Any, shape: tuple[int, int]) -> None:
    (a, a_row, a_step, depth), b, start, c = matrices
    builder = code.builder
    rows = [builder.add(top, I64(r)) for r in range(shape[0])]

    def vectors_at(matrix: Any, row: Any) -> list[Any]:
        first = code.at(code.at(matrix[0], row, matrix[1]), left)
        return [code.at(first, LANES * v) for v in range(shape[1])]

    sums = [
        [cgutils.alloca_once_value(builder, code.load(v)) for v in vectors_at(start, row)]
        for row in rows
    ]
    with cgutils.for_range(builder, depth) as loop:
        right = [code.load(address) for address in vectors_at(b, loop.index)]
        for row, slots in zip(rows, sums, strict=True):
            factor = code.read(code.at(code.at(a, row, a_row), loop.index, a_step), F32)
            factor = code.splat(factor)
            for vector, slot in zip(right, slots, strict=True):
                builder.store(code.multiply_add(factor, vector, builder.load(slot)), slot)
    for row, slots in zip(rows, sums, strict=True):
        for address, slot in zip(vectors_at(c, row), slots, strict=True):
            code.store(builder.load(slot), address)


def _emit_product(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    """Cover the rows with ever shorter tiles, and each band's columns with ever narrower ones."""
    rows, matrices = operands[0], [fields(builder, matrix) for matrix in operands[1:]]
    width = matrices[-1][-1]

    def whole_steps(begin: Any, limit: Any, step: int) -> Any:
        return builder.sub(limit, builder.urem(builder.sub(limit, begin), I64(step)))

    top = I64(0)
    for height, widest in _TILES:
        bottom, left = whole_steps(top, rows, height), I64(0)
        with builder.if_then(builder.icmp_signed("<", top, bottom)):
            # Last come the columns that do not fill a vector.
            for vectors in [widest >> halvings for halvings in range(widest.bit_length())] + [0]:
                step = LANES * max(vectors, 1)
                right = whole_steps(left, width, step) if vectors else width
                with (
                    cgutils.for_range_slice(builder, left, right, I64(step)) as (column, _),
                    cgutils.for_range_slice(builder, top, bottom, I64(height)) as (row, _),
                ):
                    code = Emitter(builder, None if vectors else builder.sub(width, column))
                    _emit_tile(code, matrices, row, column, (height, step // LANES))
                left = right
        top = bottom
    return context.get_dummy_value()


@primitive
def _product(typing: Any, rows: Any, a: Any, b: Any, start: Any, c: Any) -> Any:
    return types.void(rows, a, b, start, c), _emit_product


@Kernel
def matmul(rows: int, a: Scalars, b: Rows, start: Rows, c: Rows) -> None:
    """torch.addmm(start, a, b, out=c). A bias is a `start` whose rows are all the same row."""
    _product(rows, a, b, start, c)
