"""Forward and backward passes of one MLP, on a block of rows that stays in the cache.

`layers` has a row for each layer: inputs, outputs, and where its weight and its bias start in the
flat vector. `work` has a row for the input and for each layer's output, then two for gradients,
then a row of zeros and a row of ones. `flipped` holds each weight transposed, at the same place.

Hidden values are [rows, n]. The last layer has few outputs, which would leave most lanes empty, so
they and their gradient are [n, rows], with the rows padded to whole vectors. The padding holds
stale values, NaN included, so whatever reads them must stop at `rows`.
"""

from typing import Any

from ppo_mpi.backends.fused.activations import RELU, RELU_SLOPE, TANH, TANH_SLOPE
from ppo_mpi.backends.fused.compiler import i64, inner
from ppo_mpi.backends.fused.elementary import clamp, total
from ppo_mpi.backends.fused.matmul import add_product, matmul
from ppo_mpi.backends.fused.settings import (
    BIAS,
    INPUTS,
    OUTPUTS,
    WEIGHT,
)
from ppo_mpi.backends.fused.simd import LANES
from ppo_mpi.backends.fused.transpose import transpose


@inner
def address(array: Any, index: int = 0) -> int:
    return i64(array.ctypes.data) + 4 * index


@inner
def _by_output(layers: Any, memory: Any, rows: int) -> Any:
    outputs, padded = layers[-1, OUTPUTS], -(-rows // LANES) * LANES
    return memory[: outputs * padded].reshape(outputs, padded)


@inner
def load_inputs(layers: Any, obs: Any, normalizer: Any, limit: float, inputs: Any) -> None:
    """((obs − mean) × scale).clamp(−limit, limit), flat: the first columns, which `layers` read."""
    mean, scale, width = normalizer[0], normalizer[1], layers[0, INPUTS]
    x = inputs[: len(obs) * width].reshape(len(obs), width)
    for row in range(len(obs)):
        for i in range(width):
            x[row, i] = clamp((obs[row, i] - mean[i]) * scale[i], -limit, limit)


@inner
def forward(layers: Any, weights: Any, flipped: Any, relu: bool, work: Any, rows: int) -> Any:
    """nn.Sequential of Linear and activation, from work[0]. Returns the outputs."""
    last, activation = len(layers) - 1, RELU if relu else TANH
    for depth in range(last):
        inputs, outputs = layers[depth, INPUTS], layers[depth, OUTPUTS]
        weight, bias = (
            address(flipped, layers[depth, WEIGHT]),
            address(weights, layers[depth, BIAS]),
        )
        x, y = address(work[depth]), address(work[depth + 1])
        matmul(x, inputs, 1, weight, bias, 0, y, rows, inputs, outputs, activation, 0)

    out, columns = _by_output(layers, work[last + 1], rows), work[-3]
    (outputs, padded), inputs = out.shape, layers[last, INPUTS]
    for output in range(outputs):
        out[output] = weights[layers[last, BIAS] + output]
    transpose(work[last], columns, padded, inputs)
    weight = address(weights, layers[last, WEIGHT])
    add_product(weight, inputs, 1, address(columns), address(out), outputs, inputs, padded)
    return out


@inner
def output_gradient(layers: Any, work: Any, rows: int) -> Any:
    """Where `backward` expects the gradient of the outputs."""
    return _by_output(layers, work[-4], rows)


@inner
def backward(
    layers: Any, weights: Any, relu: bool, work: Any, rows: int, gradient: Any, d_flipped: Any
) -> None:
    """Tensor.backward through the last `forward`, added to the flat `gradient`.

    The first hidden layer may have few inputs, so its weight's gradient is added up transposed,
    in `d_flipped`, until `finish_backward`.
    """
    above, below, zeros, ones = work[-4], work[-3], address(work[-2]), address(work[-1])
    d_outputs = output_gradient(layers, work, rows)
    for output in range(len(d_outputs)):
        gradient[layers[-1, BIAS] + output] += total(d_outputs[output][:rows])
    by_row, by_output = 1, d_outputs.shape[1]  # the strides of `above`
    slope = RELU_SLOPE if relu else TANH_SLOPE
    for depth in range(len(layers) - 1, -1, -1):
        inputs, outputs, start = (
            layers[depth, INPUTS],
            layers[depth, OUTPUTS],
            layers[depth, WEIGHT],
        )
        x, d_x, d_y = address(work[depth]), address(below), address(above)
        if depth == 0 and len(layers) > 1:
            add_product(x, 1, inputs, d_y, address(d_flipped, start), inputs, rows, outputs)
        else:
            add_product(d_y, by_output, by_row, x, address(gradient, start), outputs, rows, inputs)
        if depth == 0:
            break
        weight = address(weights, start)
        matmul(d_y, by_row, by_output, weight, zeros, 0, d_x, rows, outputs, inputs, slope, x)
        add_product(ones, 0, 1, d_x, address(gradient, layers[depth - 1, BIAS]), 1, rows, inputs)
        above, below, by_row, by_output = below, above, inputs, 1


@inner
def finish_backward(layers: Any, gradient: Any, d_flipped: Any) -> None:
    """Move the first weight's gradient into place, and leave `d_flipped` all zero."""
    if len(layers) > 1:
        start, end = layers[0, WEIGHT], layers[0, BIAS]
        transpose(d_flipped[start:], gradient[start:], layers[0, INPUTS], layers[0, OUTPUTS])
        d_flipped[start:end] = 0


@inner
def flip_weights(layers: Any, weights: Any, flipped: Any) -> None:
    for layer in layers[:-1]:
        transpose(weights[layer[WEIGHT] :], flipped[layer[WEIGHT] :], layer[OUTPUTS], layer[INPUTS])
