"""`Lanes`: a vector of float32 that kernels compute with as if it were one number.

Each operation is one instruction on all lanes, so a value's bits do not depend on its lane. A plain
number beside a vector stands for that number in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.simd import F32, I32, VECTOR, Emitter

Lanes: TypeAlias = Any


class LanesType(types.Type):
    """Of numbers, or of the results of comparing them."""


NUMBERS, TRUTHS = LanesType("lanes"), LanesType("truths")
INTEGERS = ir.VectorType(I32, LANES)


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


def on_vectors(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's form of `emit(builder, *vectors)`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, *pair) for pair in typed))

    return lower


def _unary(symbol: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda x: x if isinstance(x, LanesType) else None)
    lower_builtin(symbol, LanesType)(on_vectors(emit))


def _binary(symbols: list[Any], result: LanesType, emit: Callable[..., Any]) -> None:
    def typer(x: Any, y: Any) -> Any:
        return result if isinstance(x, LanesType) or isinstance(y, LanesType) else None

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        lower_builtin(symbol, LanesType, LanesType)(on_vectors(emit))
        for scalar in types.Number, types.Boolean:
            lower_builtin(symbol, LanesType, scalar)(on_vectors(emit))
            lower_builtin(symbol, scalar, LanesType)(on_vectors(emit))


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
    return NUMBERS(x), on_vectors(lambda builder, x: x)


@primitive
def where(typing: Any, condition: Any, x: Any, y: Any) -> Any:
    return NUMBERS(condition, x, y), on_vectors(lambda builder, *three: builder.select(*three))


@primitive
def sqrt(typing: Any, x: Any) -> Any:
    return NUMBERS(x), on_vectors(_llvm("sqrt"))


@primitive
def lane_numbers(typing: Any) -> Any:
    """0, 1, 2, ..."""
    return NUMBERS(), on_vectors(lambda builder: VECTOR([float(i) for i in range(LANES)]))


@primitive
def total(typing: Any, x: Any) -> Any:
    """The sum of the lanes, as one float32."""

    def emit(builder: Any, x: Any) -> Any:
        for step in range(1, LANES.bit_length()):
            partners = [i ^ (LANES >> step) for i in range(LANES)]
            x = builder.fadd(x, Emitter(builder).shuffle(x, x, partners))
        return builder.extract_element(x, I32(0))

    return types.float32(x), on_vectors(emit)
