"""`nets.layers.Convolution`: one dense layer on each patch of an image that lies in a row.

The image is turned to Columns once, so that gathering a patch moves whole vectors. It is an
observation, and so needs no gradient.
"""

import numpy as np

from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.matrix import Columns, Rows, Scalars, matmul, section, transposed
from ppo_mpi.kernels.tape import Buffer, Matrix, Parameter, Tape


def convolution(
    tape: Tape, x: Matrix, weight: Parameter, bias: Parameter, patches: np.ndarray, scale: float
) -> Matrix:
    (count, size), channels = patches.shape, weight.flipped.width
    # Columns are below 2²⁴, so float32 holds them.
    places = Matrix(patches.astype(np.float32), size, size)
    given = tape.copy(x, tape.columns(x.width)), places, tape.constant(scale)
    y = tape.rows(count * channels)
    tape.call(_convolve, *given, tape.columns(size), weight.flipped, bias.value, y)

    def backward(dy: Matrix) -> None:
        product = Matrix(Buffer(size * channels), channels, channels)
        sums = tape.gradient_of(weight), tape.gradient_of(bias)
        tape.call(_add_gradients, *given, tape.columns(size), dy, product, *sums)

    return tape.record(y, backward)


@inlined
def _gather(rows: int, x: Columns, places: Scalars, at: int, scale: float, patch: Columns) -> None:
    for i in range(patch.width):
        column = int(places[at, i])
        for row in range(0, rows, LANES):
            patch[row, i] = x[row, column] * scale


@Kernel
def _convolve(
    rows: int,
    x: Columns,
    places: Scalars,
    scale: Scalars,
    patch: Columns,
    flipped: Rows,
    bias: Rows,
    y: Rows,
) -> None:
    for at in range(y.width // bias.width):
        _gather(rows, x, places, at, scale[0, 0], patch)
        matmul(rows, patch, flipped, bias, section(y, at, bias.width))


@Kernel
def _add_gradients(
    rows: int,
    x: Columns,
    places: Scalars,
    scale: Scalars,
    patch: Columns,
    dy: Rows,
    product: Rows,
    d_weight: Scalars,
    d_bias: Rows,
) -> None:
    """The weight's is summed as its transpose, in `product`, whose rows fill the lanes."""
    channels = product.width
    for i in range(patch.width):
        for channel in range(0, channels, LANES):
            product[i, channel] = 0
    for at in range(dy.width // channels):
        own = section(dy, at, channels)
        _gather(rows, x, places, at, scale[0, 0], patch)
        matmul(patch.width, transposed(patch, rows), own, product, product)
        for channel in range(0, channels, LANES):
            sums = d_bias[0, channel]
            for row in range(rows):
                sums += own[row, channel]
            d_bias[0, channel] = sums
    for i in range(patch.width):
        for channel in range(channels):
            d_weight[channel, i] += transposed(product, patch.width)[channel, i]
