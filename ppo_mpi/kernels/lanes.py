"""`Lanes`: a vector of float32 that kernels compute with as if it were one number.

Each operation is one instruction on all lanes, so a value's bits do not depend on its lane. A plain
number beside a vector stands for that number in every lane. The elementary functions at the end are
good to the last few bits of float32, and NaN stays NaN.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ppo_mpi.kernels.compiler import LANES, inlined

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, _INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
Lanes: TypeAlias = Any

# ln 2 in two parts. The first is short enough that its product with an exponent is exact.
LN2 = math.log(2)
_LN2_HEAD = 355 / 512
_LN2_TAIL = LN2 - _LN2_HEAD
# Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_ARTANH_SERIES = 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0
# tanh x = x·p(x²) / q(x²) on [−8, 8]: a minimax fit, good to 7e-9 before rounding.
_P = 1.52923863e-08, 2.19390731e-05, 0.00357431029, 0.134467928, 1.0
_Q = 8.54766472e-07, 0.00034157136, 0.0261747923, 0.467801221, 1.0


class Emitter:
    """LLVM vector instructions on float32 addresses. `columns` limits the lanes touched."""

    def __init__(self, builder: Any, columns: Any = None) -> None:
        self.builder, self.mask = builder, None
        if columns is not None:
            lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
            self.mask = builder.icmp_signed("<", lanes, self.splat(builder.trunc(columns, I32)))

    def at(self, address: Any, index: Any, stride: Any = None) -> Any:
        builder, index = self.builder, I64(index) if isinstance(index, int) else index
        offset = index if stride is None else builder.mul(index, stride)
        return builder.add(address, builder.mul(offset, I64(4)))

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, I32(0))
        return self.shuffle(first, empty, [0] * LANES)

    def shuffle(self, left: Any, right: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))

    def read(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=4)

    def load(self, address: Any) -> Any:
        if self.mask is None:
            return self.read(address, VECTOR)
        pointer = self.builder.inttoptr(address, VECTOR.as_pointer())
        arguments = [pointer, I32(4), self.mask, VECTOR(None)]
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, arguments)

    def store(self, value: Any, address: Any) -> None:
        pointer = self.builder.inttoptr(address, VECTOR.as_pointer())
        if self.mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            arguments = [value, pointer, I32(4), self.mask]
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)

    def call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{LANES}f32", VECTOR, [left, right, addend])


class LanesType(types.Type):
    """Of numbers, or of the results of comparing them."""


NUMBERS, TRUTHS = LanesType("lanes"), LanesType("truths")


@register_model(LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        element = F32 if kind == NUMBERS else ir.IntType(1)
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, LanesType):
        return value
    is_truth = isinstance(kind, types.Boolean)
    scalar = context.cast(builder, value, kind, types.boolean if is_truth else types.float32)
    return Emitter(builder).splat(scalar)


def _on_vectors(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's form of `emit(builder, *vectors)`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, *pair) for pair in typed))

    return lower


def _unary(symbol: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda x: x if isinstance(x, LanesType) else None)
    lower_builtin(symbol, LanesType)(_on_vectors(emit))


def _binary(symbols: list[Any], result: LanesType, emit: Callable[..., Any]) -> None:
    def typer(x: Any, y: Any) -> Any:
        return result if isinstance(x, LanesType) or isinstance(y, LanesType) else None

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        lower_builtin(symbol, LanesType, LanesType)(_on_vectors(emit))
        for scalar in types.Number, types.Boolean:
            lower_builtin(symbol, LanesType, scalar)(_on_vectors(emit))
            lower_builtin(symbol, scalar, LanesType)(_on_vectors(emit))


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, name)(x, y, flags=["contract"])


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, x, y: builder.fcmp_ordered(symbol, x, y)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, x: Emitter(builder).call(f"llvm.{name}.v{LANES}f32", VECTOR, [x])


_unary(operator.neg, lambda builder, x: builder.fneg(x))
_unary(abs, _llvm("fabs"))
_binary([operator.add, operator.iadd], NUMBERS, _arithmetic("fadd"))
_binary([operator.sub, operator.isub], NUMBERS, _arithmetic("fsub"))
_binary([operator.mul, operator.imul], NUMBERS, _arithmetic("fmul"))
_binary([operator.truediv, operator.itruediv], NUMBERS, _arithmetic("fdiv"))
_binary([operator.and_], TRUTHS, lambda builder, x, y: builder.and_(x, y))
_binary([operator.or_], TRUTHS, lambda builder, x, y: builder.or_(x, y))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _binary([getattr(operator, _name)], TRUTHS, _comparison(_symbol))

# What a kernel calls is typed and emitted by the function below it, which mypy cannot follow.
primitive: Callable[[Any], Any] = intrinsic


@primitive
def lanes(typing: Any, x: Any) -> Any:
    """A number in every lane."""
    return NUMBERS(x), _on_vectors(lambda builder, x: x)


@primitive
def where(typing: Any, condition: Any, x: Any, y: Any) -> Any:
    return NUMBERS(condition, x, y), _on_vectors(lambda builder, *three: builder.select(*three))


@primitive
def sqrt(typing: Any, x: Any) -> Any:
    return NUMBERS(x), _on_vectors(_llvm("sqrt"))


@primitive
def lane_numbers(typing: Any) -> Any:
    """0, 1, 2, ..."""
    return NUMBERS(), _on_vectors(lambda builder: VECTOR([float(i) for i in range(LANES)]))


@primitive
def total(typing: Any, x: Any) -> Any:
    """The sum of the lanes, as one float32."""

    def emit(builder: Any, x: Any) -> Any:
        for step in range(1, LANES.bit_length()):
            partners = [i ^ (LANES >> step) for i in range(LANES)]
            x = builder.fadd(x, Emitter(builder).shuffle(x, x, partners))
        return builder.extract_element(x, I32(0))

    return types.float32(x), _on_vectors(emit)


@primitive
def polynomial(typing: Any, x: Any, coefficients: Any) -> Any:
    """By Horner's rule. The highest power comes first."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers = (builder.extract_value(arguments[1], n) for n in range(len(coefficients)))
        result, *rest = (as_vector(context, builder, n, coefficients.dtype) for n in numbers)
        for coefficient in rest:
            result = Emitter(builder).multiply_add(result, arguments[0], coefficient)
        return result

    return NUMBERS(x, coefficients), emit


@primitive
def _power_of_two(typing: Any, rounded: Any) -> Any:
    """2ⁿ, from n + _ROUNDER."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.shl(builder.bitcast(x, _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(bits, VECTOR)

    return NUMBERS(rounded), _on_vectors(emit)


@primitive
def _exponent(typing: Any, x: Any) -> Any:
    """The n for which x / 2ⁿ is nearest to 1."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.sub(builder.bitcast(x, _INTEGERS), _INTEGERS([_ROOT_HALF_BITS] * LANES))
        return builder.sitofp(builder.ashr(bits, _INTEGERS([23] * LANES)), VECTOR)

    return NUMBERS(x), _on_vectors(emit)


@primitive
def clamp(typing: Any, x: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, x: Any, low: Any, high: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", x, high), high, x)
        return builder.select(builder.fcmp_ordered("<", x, low), low, x)

    return NUMBERS(x, low, high), _on_vectors(emit)


@inlined
def exp(x: Lanes) -> Lanes:
    """2ⁿ·eʳ, with Taylor's series for |r| ≤ ½ ln 2. Exactly 0 below −87.7, infinite above 88.4."""
    x = clamp(x, -88.0, 89.0)
    rounded = x * (1 / LN2) + _ROUNDER
    n = rounded - _ROUNDER
    return polynomial(x - n * _LN2_HEAD - n * _LN2_TAIL, _EXP_SERIES) * _power_of_two(rounded)


@inlined
def log(x: Lanes) -> Lanes:
    """For 1e-37 < x < 1e37. With x = 2ⁿ·m and m near 1: n ln 2 + 2 artanh((m − 1) / (m + 1))."""
    n = _exponent(x)
    m = x * _power_of_two(_ROUNDER - n)
    s = (m - 1) / (m + 1)
    return where(x > 0, n * LN2 + s * polynomial(s * s, _ARTANH_SERIES), math.nan)


@inlined
def tanh(x: Lanes) -> Lanes:
    x = clamp(x, -8.0, 8.0)
    return x * polynomial(x * x, _P) / polynomial(x * x, _Q)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))
