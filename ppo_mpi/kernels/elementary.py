"""Elementary functions of Lanes, good to the last few bits of float32. NaN stays NaN."""

import math
from typing import Any

import numpy as np

from ppo_mpi.kernels.compiler import inlined
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.lanes import (
    INTEGERS,
    NUMBERS,
    Lanes,
    as_vector,
    on_vectors,
    primitive,
    where,
)
from ppo_mpi.kernels.simd import VECTOR, Emitter

# ln 2 in two parts. The first is short enough that its product with an exponent is exact.
_LN2 = math.log(2)
_LN2_HEAD = 355 / 512
_LN2_TAIL = _LN2 - _LN2_HEAD
# Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_ARTANH_SERIES = 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0
# tanh x = x·p(x²) / q(x²) on [−8, 8]: a minimax fit, good to 7e-9 before rounding.
_P = 1.52923863e-08, 2.19390731e-05, 0.00357431029, 0.134467928, 1.0
_Q = 8.54766472e-07, 0.00034157136, 0.0261747923, 0.467801221, 1.0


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
        bits = builder.shl(builder.bitcast(x, INTEGERS), INTEGERS([23] * LANES))
        return builder.bitcast(bits, VECTOR)

    return NUMBERS(rounded), on_vectors(emit)


@primitive
def _exponent(typing: Any, x: Any) -> Any:
    """The n for which x / 2ⁿ is nearest to 1."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.sub(builder.bitcast(x, INTEGERS), INTEGERS([_ROOT_HALF_BITS] * LANES))
        return builder.sitofp(builder.ashr(bits, INTEGERS([23] * LANES)), VECTOR)

    return NUMBERS(x), on_vectors(emit)


@primitive
def clamp(typing: Any, x: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, x: Any, low: Any, high: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", x, high), high, x)
        return builder.select(builder.fcmp_ordered("<", x, low), low, x)

    return NUMBERS(x, low, high), on_vectors(emit)


@inlined
def exp(x: Lanes) -> Lanes:
    """2ⁿ·eʳ, with Taylor's series for |r| ≤ ½ ln 2. Exactly 0 below −87.7, infinite above 88.4."""
    x = clamp(x, -88.0, 89.0)
    rounded = x * (1 / _LN2) + _ROUNDER
    n = rounded - _ROUNDER
    return polynomial(x - n * _LN2_HEAD - n * _LN2_TAIL, _EXP_SERIES) * _power_of_two(rounded)


@inlined
def log(x: Lanes) -> Lanes:
    """For 1e-37 < x < 1e37. With x = 2ⁿ·m and m near 1: n ln 2 + 2 artanh((m − 1) / (m + 1))."""
    n = _exponent(x)
    m = x * _power_of_two(_ROUNDER - n)
    s = (m - 1) / (m + 1)
    return where(x > 0, n * _LN2 + s * polynomial(s * s, _ARTANH_SERIES), math.nan)


@inlined
def tanh(x: Lanes) -> Lanes:
    x = clamp(x, -8.0, 8.0)
    return x * polynomial(x * x, _P) / polynomial(x * x, _Q)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))
