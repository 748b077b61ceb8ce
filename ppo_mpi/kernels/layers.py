"""The layers of torch.nn.functional: dense, norms, activations and joins.

Each has a forward and a backward kernel, and a function or a `Pair` that puts them on a Tape.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.convolution import convolution
from ppo_mpi.kernels.lanes import (
    Lanes,
    clamp,
    exp,
    lane_numbers,
    lanes,
    polynomial,
    sigmoid,
    sqrt,
    tanh,
    total,
    where,
)
from ppo_mpi.kernels.matrix import (
    Columns,
    Padded,
    Rows,
    Scalars,
    matmul,
    padded,
    transpose,
    transposed,
)
from ppo_mpi.kernels.tape import Buffer, Matrix, Pair, Parameter, Tape

# erfc z = t·p(t)·exp(−z²) to 1.5e-7, with t = 1 / (1 + 0.3275911 z): Abramowitz and Stegun, 7.1.26.
_ERFC = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
_ERFC_SCALE = 0.3275911 / math.sqrt(2)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def linear(
    tape: Tape, x: Matrix, weight: Parameter, bias: Parameter | None, by_columns: bool = False
) -> Matrix:
    width = weight.flipped.width
    start = bias.value if bias else tape.constant(0, width)
    if by_columns:
        y = tape.columns(width)
        tape.call(_linear_to_columns, x, weight.value, start, tape.columns(x.width), y)
    else:
        tape.call(matmul, x, weight.flipped, start, y := tape.rows(width))

    def backward(dy: Matrix) -> None:
        add_weight_gradients(tape, x, dy, weight, bias)
        if tape.needs_gradient(x):
            tape.call(matmul, dy, weight.value, tape.constant(0, x.width), tape.new_gradient(x))

    return tape.record(y, backward)


def add_weight_gradients(
    tape: Tape, x: Matrix, dy: Matrix, weight: Parameter, bias: Parameter | None
) -> None:
    if x.width % LANES and x.width < 4 * LANES and not dy.is_by_columns:
        product = Matrix(Buffer(x.width * dy.width), dy.width, dy.width)
        zeros = tape.constant(0, dy.width)
        tape.call(_add_narrow_product, dy, x, zeros, product, tape.gradient_of(weight))
    else:
        tape.call(_add_product, dy, x, tape.gradient_of(weight))
    if bias:
        _add_bias_gradient(tape, dy, bias)


def _add_bias_gradient(tape: Tape, dy: Matrix, bias: Parameter) -> None:
    if dy.is_by_columns:
        tape.call(add_column_sums, dy, tape.constant(1), tape.gradient_of(bias))
    else:
        tape.call(_add_product, tape.constant(1), dy, tape.gradient_of(bias))


@Kernel
def _linear_to_columns(
    rows: int, x: Rows, weight: Scalars, bias: Scalars, spare: Columns, y: Columns
) -> None:
    """yᵀ = bias + weight @ xᵀ, so that the lanes run along the rows."""
    whole = (rows + LANES - 1) // LANES * LANES
    transpose(whole, x, spare)
    for i in range(y.width):
        for row in range(0, rows, LANES):
            y[row, i] = bias[0, i]
    matmul(y.width, weight, transposed(spare, whole), transposed(y, whole), transposed(y, whole))


@Kernel
def _add_product(rows: int, dy: Scalars, x: Rows, out: Rows) -> None:
    """out += dyᵀ @ x."""
    matmul(dy.width, transposed(dy, rows), x, out, out)


@Kernel
def _add_narrow_product(
    rows: int, dy: Rows, x: Scalars, zeros: Rows, product: Scalars, out: Scalars
) -> None:
    """The same by way of its transpose, where x has too few columns to fill the lanes."""
    matmul(x.width, transposed(x, rows), dy, zeros, product)
    for i in range(x.width):
        for output in range(dy.width):
            out[output, i] += product[i, output]


@Kernel
def add_column_sums(rows: int, x: Columns, valid: Columns, out: Scalars) -> None:
    """out += x[valid].sum(0)."""
    for i in range(x.width):
        sums = lanes(0)
        for row in range(0, rows, LANES):
            sums += where((lane_numbers() < rows - row) & (valid[row, 0] > 0), x[row, i], 0)
        out[0, i] += total(sums)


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
                _add_bias_gradient(tape, gradient, parameter)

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
    # Each loop's rows are short, and overlap in the CPU only if no row waits for two sums in turn.
    whole = x.width // LANES * LANES
    for row in range(rows):
        sums = lanes(0)
        for i in range(0, whole, LANES):
            sums += padded(x)[row, i]
        if whole < x.width:
            sums += x[row, whole]
        inverse[row, 0] = lanes(total(sums)) / x.width
    for row in range(rows):
        mean, squares = inverse[row, 0], lanes(0)
        for i in range(0, whole, LANES):
            padded(unit)[row, i] = centred = padded(x)[row, i] - mean
            squares += centred * centred
        if whole < x.width:
            unit[row, whole] = x[row, whole] - mean
            centred = unit[row, whole]  # read back, so that it is 0 past the width
            squares += centred * centred
        inverse[row, 0] = squares
    for row in range(rows):
        inverse[row, 0] = 1 / sqrt(lanes(total(inverse[row, 0])) / x.width + epsilon[0, 0])
    for row in range(rows):
        factor = inverse[row, 0]
        for i in range(0, whole, LANES):
            padded(unit)[row, i] = scaled = padded(unit)[row, i] * factor
            # A `padded` bias would round otherwise than stored runs did.
            y[row, i] = scaled * padded(gain)[0, i] + bias[0, i]
        if whole < x.width:
            unit[row, whole] = scaled = unit[row, whole] * factor
            y[row, whole] = scaled * gain[0, whole] + bias[0, whole]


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


@Kernel
def _tanh(rows: int, x: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            y[row, i] = tanh(x[row, i])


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


def silu(tape: Tape, x: Matrix) -> Matrix:
    gate, y = tape.like(x), tape.like(x)
    tape.call(_silu, x, gate, y)

    def backward(dy: Matrix) -> None:
        tape.call(_silu_backward, x, gate, dy, tape.new_gradient(x), in_place=True)

    return tape.record(y, backward) if tape.needs_gradient(x) else y


@Kernel
def _silu(rows: int, x: Padded, gate: Padded, y: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            value = x[row, i]
            gate[row, i] = share = sigmoid(value)
            y[row, i] = value * share


@Kernel
def _silu_backward(rows: int, x: Padded, gate: Padded, dy: Padded, dx: Padded) -> None:
    for row in range(rows):
        for i in range(0, x.width, LANES):
            share = gate[row, i]
            dx[row, i] = dy[row, i] * share * (1 + x[row, i] * (1 - share))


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


def add(tape: Tape, x: Matrix, other: Matrix) -> Matrix:
    def backward(dy: Matrix) -> None:
        tape.add_gradient(x, dy)
        tape.add_gradient(other, dy)

    return tape.record(tape.plus(x, other), backward)


def concatenate(tape: Tape, *parts: Matrix) -> Matrix:
    """torch.cat(parts, -1)."""
    if len(parts) == 1:
        return parts[0]
    spans = list(pairwise(accumulate((part.width for part in parts), initial=0)))
    y = tape.like(parts[0], spans[-1][1])
    for part, span in zip(parts, spans, strict=True):
        tape.copy(part, y.columns(*span))

    def backward(dy: Matrix) -> None:
        for part, span in zip(parts, spans, strict=True):
            tape.add_gradient(part, dy.columns(*span))

    return tape.record(y, backward) if any(map(tape.needs_gradient, parts)) else y


def columns(tape: Tape, x: Matrix, start: int, stop: int) -> Matrix:
    """x[:, start:stop]."""
    if stop - start == x.width:
        return x

    def backward(dy: Matrix) -> None:
        dx = tape.copy(tape.constant(0, x.width), tape.new_gradient(x))
        tape.copy(dy, dx.columns(start, stop))

    y = x.columns(start, stop)
    return tape.record(y, backward) if tape.needs_gradient(x) else y


def detach(tape: Tape, x: Matrix) -> Matrix:
    return replace(x)


def as_columns(tape: Tape, x: Matrix) -> Matrix:
    def backward(dy: Matrix) -> None:
        tape.copy(dy, tape.new_gradient(x))

    return tape.record(tape.copy(x, tape.columns(x.width)), backward)


def in_every_row(tape: Tape, parameter: Parameter) -> Matrix:
    """Tensor.expand, as a part for `concatenate`."""
    return tape.record(replace(parameter.value), lambda dy: _add_bias_gradient(tape, dy, parameter))


_Activation = partial(Pair, in_place=True)
ACTIVATIONS: dict[str, Callable[..., Matrix]] = {
    "tanh": _Activation(_tanh, _tanh_backward, reads_output=True),
    "relu": _Activation(_relu, _relu_backward, reads_output=True),
    "elu": _Activation(_elu, _elu_backward, reads_output=True),
    "silu": silu,
    "gelu": _Activation(_gelu, _gelu_backward),
}
# By `Node.kind`. Each takes the tape, then the node's inputs, weights and settings.
LAYERS: dict[str, Callable[..., Matrix]] = {
    "linear": linear,
    "convolution": convolution,
    "layer_norm": layer_norm,
    **ACTIVATIONS,
    "add": add,
    "concatenate": concatenate,
    "columns": columns,
    "detach": detach,
}
