"""The activations of torch.nn.functional."""

import math
from functools import partial

from ppo_mpi.kernels import elementary
from ppo_mpi.kernels.compiler import Kernel, inlined
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.elementary import exp, polynomial, sigmoid
from ppo_mpi.kernels.lanes import Lanes, where
from ppo_mpi.kernels.matrix import Padded
from ppo_mpi.kernels.tape import Pair

# erfc z = t·p(t)·exp(−z²) to 1.5e-7, with t = 1 / (1 + 0.3275911 z): Abramowitz and Stegun, 7.1.26.
_ERFC = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
_ERFC_SCALE = 0.3275911 / math.sqrt(2)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@Kernel
def _tanh(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            y[row, i] = elementary.tanh(x[row, i])


@Kernel
def _tanh_backward(rows: int, y: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, y.width, LANES):
            output = y[row, i]
            dx[row, i] = dy[row, i] * (1 - output * output)


@Kernel
def _relu(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            y[row, i] = where(value < 0, 0, value)


@Kernel
def _relu_backward(rows: int, y: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, y.width, LANES):
            dx[row, i] = where(y[row, i] > 0, dy[row, i], 0)


@Kernel
def _elu(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            y[row, i] = where(value > 0, value, exp(value) - 1)


@Kernel
def _elu_backward(rows: int, y: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, y.width, LANES):
            output = y[row, i]
            dx[row, i] = dy[row, i] * where(output > 0, 1, output + 1)


@Kernel
def _silu(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            y[row, i] = value * sigmoid(value)


@Kernel
def _silu_backward(rows: int, x: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            gate = sigmoid(value)
            dx[row, i] = dy[row, i] * gate * (1 + value * (1 - gate))


@inlined
def _normal(x: Lanes) -> tuple[Lanes, Lanes]:
    """The standard normal distribution's function and density."""
    t, bell = 1 / (1 + _ERFC_SCALE * abs(x)), exp(-0.5 * x * x)
    tail = 0.5 * t * polynomial(t, _ERFC) * bell
    return where(x > 0, 1 - tail, tail), _NORMAL_PEAK * bell


@Kernel
def _gelu(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            y[row, i] = value * _normal(value)[0]


@Kernel
def _gelu_backward(rows: int, x: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            below, density = _normal(value)
            dx[row, i] = dy[row, i] * (below + value * density)


_Activation = partial(Pair, in_place=True)
ACTIVATIONS = {
    "tanh": _Activation(_tanh, _tanh_backward, reads_output=True),
    "relu": _Activation(_relu, _relu_backward, reads_output=True),
    "elu": _Activation(_elu, _elu_backward, reads_output=True),
    "silu": _Activation(_silu, _silu_backward),
    "gelu": _Activation(_gelu, _gelu_backward),
}
