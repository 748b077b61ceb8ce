"""Elementary float32 functions that the compiler can vectorise, which the C library's are not."""

import math
from typing import Any

import numpy as np

from ppo_mpi.backends.fused.compiler import f32, i32, inlined, kernel

# ln 2 in two parts. The first is short enough that its product with an exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


@inlined
def clamp(x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    x = f32(high) if x > f32(high) else x
    return f32(low) if x < f32(low) else x


@inlined
def exp(x: Any) -> Any:
    """2ⁿ·eʳ, with Taylor's series for |r| ≤ ½ ln 2. Exactly 0 below −87.7, infinite above 88.4."""
    x = clamp(x, -88, 89)
    rounded = f32(x * f32(1 / math.log(2)) + f32(_ROUNDER))
    n = rounded - f32(_ROUNDER)
    r = x - n * f32(_LN2_HEAD) - n * f32(_LN2_TAIL)
    series = ((f32(1 / 5040) * r + f32(1 / 720)) * r + f32(1 / 120)) * r + f32(1 / 24)
    series = (((series * r + f32(1 / 6)) * r + f32(1 / 2)) * r + f32(1)) * r + f32(1)
    return series * i32(rounded.view(np.int32) << 23).view(np.float32)


@inlined
def log(x: Any) -> Any:
    """For x ≥ 1 or NaN. With x = 2ⁿ·m and m near 1, it is n ln 2 + 2 artanh((m − 1) / (m + 1))."""
    bits = f32(x).view(np.int32)
    n = i32(i32(bits - _ROOT_HALF_BITS) >> 23)
    m = i32(bits - (n << 23)).view(np.float32)
    s = (m - f32(1)) / (m + f32(1))
    u = s * s
    series = (((f32(2 / 9) * u + f32(2 / 7)) * u + f32(2 / 5)) * u + f32(2 / 3)) * u + f32(2)
    return f32(n) * f32(math.log(2)) + s * series if x >= 1 else x


# These only read, so the order of their additions depends on the length alone.
@kernel("f4(f4[::1])", "reassoc")
def total(values: Any) -> Any:
    result = f32(0)
    for i in range(len(values)):
        result += values[i]
    return result


@kernel("f8(f4[::1])", "reassoc")
def norm(vector: Any) -> float:
    """torch.linalg.vector_norm."""
    squares = 0.0
    for i in range(len(vector)):
        squares += np.float64(vector[i]) * np.float64(vector[i])
    return math.sqrt(squares)
