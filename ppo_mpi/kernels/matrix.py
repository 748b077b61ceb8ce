"""Matrices of float32, as kernels see them: an address, two strides and a width.

An index is always `[row, i]`. A kernel's annotation says what it reads or writes there:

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

from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.lanes import NUMBERS, as_vector, primitive
from ppo_mpi.kernels.simd import F32, I64, Emitter

# The address, the strides between rows and between columns in elements, and the width.
MATRIX = ir.LiteralStructType([I64] * 4)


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


def fields(builder: Any, matrix: Any) -> list[Any]:
    return [builder.extract_value(matrix, index) for index in range(4)]


def _matrix(builder: Any, *parts: Any) -> Any:
    matrix = MATRIX(ir.Undefined)
    for index, part in enumerate(parts):
        matrix = builder.insert_value(matrix, part, index)
    return matrix


lower_getattr(MatrixType, "width")(lambda _, builder, kind, matrix: fields(builder, matrix)[3])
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
    address, row_stride, column_stride, width = fields(builder, matrix)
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
        address, row_stride, stride, _ = fields(builder, arguments[0])
        index, width = arguments[1:]
        start = Emitter(builder).at(address, builder.mul(index, width), stride)
        return _matrix(builder, start, row_stride, stride, width)

    return matrix(matrix, types.int64, types.int64), emit


@primitive
def every(typing: Any, matrix: Any, start: Any, step: Any) -> Any:
    """matrix[start::step]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, stride, *rest = fields(builder, arguments[0])
        start, step = arguments[1:]
        first = Emitter(builder).at(address, start, stride)
        return _matrix(builder, first, builder.mul(stride, step), *rest)

    return matrix(matrix, types.int64, types.int64), emit


@primitive
def transposed(typing: Any, matrix: Any, rows: Any) -> Any:
    """matrix[:rows].T, as a view."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, row_stride, column_stride, _ = fields(builder, arguments[0])
        return _matrix(builder, address, column_stride, row_stride, arguments[1])

    return Scalars.numba_type(matrix, types.int64), emit
