"""Normalisers: of the observations, and torch.nn.functional.layer_norm."""

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.elementary import clamp
from ppo_mpi.kernels.lanes import lanes, sqrt, total
from ppo_mpi.kernels.layers.dense import add_bias_gradient
from ppo_mpi.kernels.matrix import Padded, Rows, Scalars
from ppo_mpi.kernels.program import Matrix
from ppo_mpi.kernels.tape import Parameter, Tape


@Kernel
def standardize(rows: int, obs: Rows, mean: Rows, scale: Rows, limit: Scalars, y: Padded) -> None:
    """ActorCritic.inputs."""
    bound = limit[0, 0]
    for row in range(rows):
        for i in range(0, y.width, LANES):
            y[row, i] = clamp((obs[row, i] - mean[0, i]) * scale[0, i], -bound, bound)


def layer_norm(
    tape: Tape, x: Matrix, gain: Parameter | None, bias: Parameter | None, epsilon: float
) -> Matrix:
    scale = gain.value if gain else tape.constant(1, x.width)
    shift = bias.value if bias else tape.constant(0, x.width)
    unit, inverse, y = tape.like(x), tape.rows(LANES), tape.like(x)
    tape.call(_layer_norm, x, scale, shift, tape.constant(epsilon), unit, inverse, y)

    def backward(dy: Matrix) -> None:
        d_gain = tape.like(x)
        tape.call(_layer_norm_backward, unit, inverse, scale, dy, d_gain, tape.new_gradient(x))
        for parameter, gradient in (gain, d_gain), (bias, dy):
            if parameter:
                add_bias_gradient(tape, gradient, parameter)

    return tape.record(y, backward)


@Kernel
def _layer_norm(
    rows: int,
    x: Rows,
    gain: Rows,
    bias: Rows,
    epsilon: Scalars,
    unit: Rows,
    inverse: Padded,
    y: Padded,
) -> None:
    """Also keeps each row at unit variance, and 1 / its deviation."""
    for row in range(rows):
        sums = squares = lanes(0)
        for i in range(0, x.width, LANES):
            sums += x[row, i]
        mean = lanes(total(sums)) / x.width
        for i in range(0, x.width, LANES):
            unit[row, i] = x[row, i] - mean
            centred = unit[row, i]  # read back, so that it is 0 past the width
            squares += centred * centred
        inverse[row, 0] = 1 / sqrt(lanes(total(squares)) / x.width + epsilon[0, 0])
    for row in range(rows):
        factor = inverse[row, 0]
        for i in range(0, x.width, LANES):
            unit[row, i] = scaled = unit[row, i] * factor
            y[row, i] = scaled * gain[0, i] + bias[0, i]


@Kernel
def _layer_norm_backward(
    rows: int, unit: Rows, inverse: Padded, gain: Rows, dy: Rows, d_gain: Padded, dx: Padded
) -> None:
    """With g = dy·gain: dx = (g − mean g − unit·mean(g·unit)) / deviation."""
    for row in range(rows):
        sums = products = lanes(0)
        for i in range(0, dx.width, LANES):
            above, factor = dy[row, i], gain[0, i]
            d_gain[row, i] = product = above * unit[row, i]
            sums += above * factor
            products += product * factor
        mean, along = lanes(total(sums)) / dx.width, lanes(total(products)) / dx.width
        for i in range(0, dx.width, LANES):
            dx[row, i] = (dy[row, i] * gain[0, i] - mean - unit[row, i] * along) * inverse[row, 0]
