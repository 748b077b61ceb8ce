"""What a matrix product can do to its results while they are still in registers.

A slope multiplies a gradient by the activation's derivative, which it finds from the activation's
own output, at the address `output`.
"""

from typing import Any

from ppo_mpi.backends.fused.simd import Emitter, constant

PLAIN, TANH, RELU, TANH_SLOPE, RELU_SLOPE = range(5)

# tanh x = x·p(x²) / q(x²) on [−8, 8]: a minimax fit, good to 7e-9 before rounding.
_P = 1.52923863e-08, 2.19390731e-05, 0.00357431029, 0.134467928, 1.0
_Q = 8.54766472e-07, 0.00034157136, 0.0261747923, 0.467801221, 1.0


def _bounded(code: Emitter, x: Any, beyond: str, bound: float) -> Any:
    """NaN stays NaN."""
    is_beyond = code.builder.fcmp_ordered(beyond, x, constant(bound))
    return code.builder.select(is_beyond, constant(bound), x)


def _tanh(code: Emitter, x: Any, output: Any) -> Any:
    x = _bounded(code, _bounded(code, x, ">", 8.0), "<", -8.0)
    square, p, q = code.builder.fmul(x, x), constant(_P[0]), constant(_Q[0])
    for next_p, next_q in zip(_P[1:], _Q[1:], strict=True):
        p = code.multiply_add(p, square, constant(next_p))
        q = code.multiply_add(q, square, constant(next_q))
    return code.builder.fdiv(code.builder.fmul(x, p), q)


def _relu(code: Emitter, x: Any, output: Any) -> Any:
    return _bounded(code, x, "<", 0.0)


def _tanh_slope(code: Emitter, gradient: Any, output: Any) -> Any:
    y = code.load(output)
    return code.builder.fmul(gradient, code.multiply_add(code.builder.fneg(y), y, constant(1.0)))


def _relu_slope(code: Emitter, gradient: Any, output: Any) -> Any:
    is_active = code.builder.fcmp_ordered(">", code.load(output), constant(0.0))
    return code.builder.select(is_active, gradient, constant(0.0))


FINISHES = {TANH: _tanh, RELU: _relu, TANH_SLOPE: _tanh_slope, RELU_SLOPE: _relu_slope}
