"""Matrices of float32 as kernels see them, with their copies, sums and product.

A matrix is an address, two strides and a width. An index is always `[row, i]`, and a kernel's
annotation says what it reads or writes there:

    Scalars   one number, with any strides
    Flags     one bool, which is read as 0 or 1
    Rows      Lanes of one row, from column i; past the width they read as 0 and are not written
    Padded    the same with no test of the width, for a block's own Rows, which end in padding
    Columns   Lanes of one column, from that row; past the last row they hold stale values

Hidden layers are Rows. A policy has few outputs, which would leave most lanes empty, so the heads
and losses work on Columns.
"""

import operator
from typing import Any, ClassVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_cast,
    lower_getattr,
    models,
    register_model,
    type_callable,
)

from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import F32, I64, NUMBERS, Emitter, as_vector, primitive

# The address, the strides between rows and between columns in elements, and the width.
MATRIX = ir.LiteralStructType([I64] * 4)
# The product's tiles, held in registers, as rows × vectors, tallest first. One needs 8 vectors to
# hide the latency of a multiply-add.
_TILES = [(4, 4), (2, 4), (1, 4)] if LANES == 16 else [(6, 2), (4, 2), (2, 4), (1, 8)]


class MatrixType(types.Type):
    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, MatrixType) else None


class _Annotation:
    numba_type: ClassVar[MatrixType]
    width: int

    def __init_subclass__(cls) -> None:
        cls.numba_type = MatrixType(cls.__name__)

    def __getitem__(self, index: tuple[int, int]) -> Any: ...

    def __setitem__(self, index: tuple[int, int], value: Any) -> None: ...


class Scalars(_Annotation): ...


class Flags(_Annotation): ...


class Rows(_Annotation): ...


class Padded(_Annotation): ...


class Columns(_Annotation): ...


@register_model(MatrixType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, MATRIX)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = MatrixType

    def resolve_width(self, kind: Any) -> Any:
        return types.int64


def _fields(builder: Any, matrix: Any) -> list[Any]:
    return [builder.extract_value(matrix, index) for index in range(4)]


def _matrix(builder: Any, *parts: Any) -> Any:
    matrix = MATRIX(ir.Undefined)
    for index, part in enumerate(parts):
        matrix = builder.insert_value(matrix, part, index)
    return matrix


lower_getattr(MatrixType, "width")(lambda _, builder, kind, matrix: _fields(builder, matrix)[3])
lower_cast(MatrixType, MatrixType)(lambda _, builder, before, after, matrix: matrix)


@type_callable(operator.getitem)
def _type_of_item(context: Any) -> Any:
    def typer(matrix: Any, index: Any) -> Any:
        if isinstance(matrix, MatrixType):
            return types.float32 if matrix.name in ("Scalars", "Flags") else NUMBERS
        return None

    return typer


@type_callable(operator.setitem)
def _type_of_assignment(context: Any) -> Any:
    return lambda matrix, index, value: types.none if isinstance(matrix, MatrixType) else None


def _place(builder: Any, kind: MatrixType, matrix: Any, index: Any) -> tuple[Any, Any]:
    """The address of an index, and the columns that are left from there."""
    address, row_stride, column_stride, width = _fields(builder, matrix)
    row, i = (builder.extract_value(index, axis) for axis in (0, 1))
    down = row if kind.name == "Columns" else builder.mul(row, row_stride)
    across = i if kind.name in ("Rows", "Padded") else builder.mul(i, column_stride)
    offset = builder.mul(builder.add(down, across), I64(1 if kind.name == "Flags" else 4))
    return builder.add(address, offset), builder.sub(width, i)


@lower_builtin(operator.getitem, MatrixType, types.BaseTuple)
def _read(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, code = signature.args[0], Emitter(builder)
    address, left = _place(builder, kind, *arguments)
    if kind.name == "Flags":
        byte = builder.load(builder.inttoptr(address, ir.IntType(8).as_pointer()))
        return builder.uitofp(builder.icmp_unsigned("!=", byte, byte.type(0)), F32)
    if kind.name != "Rows":
        return code.read(address, F32) if kind.name == "Scalars" else code.load(address)
    found = []
    with builder.if_else(builder.icmp_signed(">=", left, I64(LANES)), likely=True) as branches:
        for branch, limit in zip(branches, (None, left), strict=True):
            with branch:
                found.append((Emitter(builder, limit).load(address), builder.block))
    result = builder.phi(found[0][0].type)
    for value, block in found:
        result.add_incoming(value, block)
    return result


@lower_builtin(operator.setitem, MatrixType, types.BaseTuple, types.Any)
def _write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (kind, _, given), (matrix, index, value) = signature.args, arguments
    address, left = _place(builder, kind, matrix, index)
    if kind.name == "Scalars":
        value = context.cast(builder, value, given, types.float32)
        builder.store(value, builder.inttoptr(address, F32.as_pointer()))
    elif kind.name != "Rows":
        Emitter(builder).store(as_vector(context, builder, value, given), address)
    else:
        value = as_vector(context, builder, value, given)
        with builder.if_else(builder.icmp_signed(">=", left, I64(LANES)), likely=True) as branches:
            for branch, limit in zip(branches, (None, left), strict=True):
                with branch:
                    Emitter(builder, limit).store(value, address)
    return context.get_dummy_value()


@primitive
def section(typing: Any, matrix: Any, index: Any, width: Any) -> Any:
    """matrix[:, index × width : (index + 1) × width]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, row_stride, stride, _ = _fields(builder, arguments[0])
        index, width = arguments[1:]
        start = Emitter(builder).at(address, builder.mul(index, width), stride)
        return _matrix(builder, start, row_stride, stride, width)

    return matrix(matrix, types.int64, types.int64), emit


@primitive
def padded(typing: Any, matrix: Any) -> Any:
    """For Lanes that lie within the width of Rows."""
    return Padded.numba_type(matrix), lambda context, builder, signature, given: given[0]


@primitive
def every(typing: Any, matrix: Any, start: Any, step: Any) -> Any:
    """matrix[start::step]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, stride, *rest = _fields(builder, arguments[0])
        start, step = arguments[1:]
        first = Emitter(builder).at(address, start, stride)
        return _matrix(builder, first, builder.mul(stride, step), *rest)

    return matrix(matrix, types.int64, types.int64), emit


@primitive
def transposed(typing: Any, matrix: Any, rows: Any) -> Any:
    """matrix[:rows].T, as a view."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, row_stride, column_stride, _ = _fields(builder, arguments[0])
        return _matrix(builder, address, column_stride, row_stride, arguments[1])

    return Scalars.numba_type(matrix, types.int64), emit


@primitive
def _transpose_tile(typing: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """LANES rows of 4 columns. Shuffles are cheap only within groups of 4 lanes, so the loads put
    each 4 × 4 square into one such group."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, _, _ = _fields(builder, arguments[0])
        target, _, target_column, _ = _fields(builder, arguments[1])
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


@Kernel
def add_rows(rows: int, x: Rows, other: Rows, y: Rows) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            y[row, i] = x[row, i] + other[row, i]


@Kernel
def add_columns(rows: int, x: Columns, other: Columns, y: Columns) -> None:
    for i in range(x.width):
        for row in range(0, rows, LANES):
            y[row, i] = x[row, i] + other[row, i]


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
    rows, matrices = operands[0], [_fields(builder, matrix) for matrix in operands[1:]]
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
    """torch.addmm(start, a, b, out=c). A bias is a `start` whose rows are all the same row.

    At these sizes a BLAS call spends most of its time packing its operands. This reads them in
    place. Each result is one chain of multiply-adds in order, so it does not depend on the rows
    around it, on alignment or on threads.
    """
    _product(rows, a, b, start, c)
