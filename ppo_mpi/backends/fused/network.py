"""Forward and backward passes of one MLP, on a block of rows that stays in the cache.

`layers` has a row for each layer: inputs, outputs, and where its weight and its bias start in the
flat vector. `work` has a row for the input and for each layer's output, then two for gradients,
then a row of zeros and a row of ones. `flipped` holds each weight transposed, at the same place.
"""

from typing import Any

import numpy as np
from numba import njit

from ppo_mpi.backends.fused.matmul import LANES, matmul, transpose

inner = njit(nogil=True, error_model="numpy", fastmath={"contract"})
f32: Any = np.float32
i64: Any = np.int64
u64: Any = np.uint64  # an unsigned index needs no test for a negative value


@inner
def address(array: Any, index: int = 0) -> int:
    return i64(array.ctypes.data) + 4 * index


@inner
def tanh_(values: Any) -> None:
    """torch.tanh_. A minimax fit, good to 7e-9 before rounding, that the compiler vectorises."""
    for i in range(len(values)):
        x = values[i]
        x = f32(8) if x > 8 else x
        x = f32(-8) if x < -8 else x
        u = x * x
        p = (f32(1.52923863e-08) * u + f32(2.19390731e-05)) * u + f32(0.00357431029)
        q = (f32(8.54766472e-07) * u + f32(0.00034157136)) * u + f32(0.0261747923)
        p = (p * u + f32(0.134467928)) * u + f32(1)
        q = (q * u + f32(0.467801221)) * u + f32(1)
        values[i] = x * p / q


@inner
def load_inputs(obs: Any, normalizer: Any, limit: float, inputs: Any) -> None:
    """((obs − mean) × scale).clamp(−limit, limit), flat."""
    features, bound = obs.shape[1], f32(limit)
    for row in range(len(obs)):
        for i in range(features):
            x = (obs[row, i] - normalizer[0, i]) * normalizer[1, i]
            inputs[row * features + i] = bound if x > bound else -bound if x < -bound else x


@inner
def forward(layers: Any, weights: Any, flipped: Any, relu: bool, work: Any, rows: int) -> Any:
    """nn.Sequential of Linear and activation, from work[0]. Returns the outputs, [rows, n]."""
    for depth in range(len(layers)):
        inputs, outputs = layers[depth, 0], layers[depth, 1]
        weight, bias = address(flipped, layers[depth, 2]), address(weights, layers[depth, 3])
        out = work[depth + 1][: rows * outputs]
        matmul(
            address(work[depth]), inputs, 1, weight, bias, 0, address(out), rows, inputs, outputs
        )
        if depth == len(layers) - 1:
            break
        if relu:
            for i in range(len(out)):
                out[i] = f32(0) if out[i] < 0 else out[i]
        else:
            tanh_(out)
    return work[len(layers)][: rows * layers[-1, 1]].reshape(rows, layers[-1, 1])


@inner
def output_gradient(layers: Any, work: Any, rows: int) -> Any:
    """Where `backward` expects the gradient of the outputs, [rows, n]."""
    return work[-4][: rows * layers[-1, 1]].reshape(rows, layers[-1, 1])


@inner
def _add_transposed(source: Any, target: Any, rows: int, columns: int) -> None:
    for row in range(u64(rows)):
        for column in range(u64(columns)):
            target[column * u64(rows) + row] += source[row * u64(columns) + column]


@inner
def backward(layers: Any, weights: Any, relu: bool, work: Any, rows: int, gradient: Any) -> None:
    """Tensor.backward through the last `forward`, added to the flat `gradient`."""
    above, below, zeros, ones = work[-4], work[-3], address(work[-2]), address(work[-1])
    for depth in range(len(layers) - 1, -1, -1):
        inputs, outputs, x = layers[depth, 0], layers[depth, 1], work[depth]
        d_weight, d_bias = address(gradient, layers[depth, 2]), address(gradient, layers[depth, 3])
        d_out = address(above)
        if depth == 0 and inputs < 2 * LANES <= outputs:
            # A few inputs would leave most lanes empty, so this product is made transposed.
            matmul(address(x), 1, inputs, d_out, zeros, 0, address(below), inputs, rows, outputs)
            _add_transposed(below, gradient[layers[0, 2] :], inputs, outputs)
        else:
            matmul(d_out, 1, outputs, address(x), d_weight, inputs, d_weight, outputs, rows, inputs)
        matmul(ones, 0, 1, d_out, d_bias, 0, d_bias, 1, rows, outputs)
        if depth == 0:
            break
        weight = address(weights, layers[depth, 2])
        matmul(d_out, outputs, 1, weight, zeros, 0, address(below), rows, outputs, inputs)
        if relu:
            for i in range(rows * inputs):
                below[i] = below[i] if x[i] > 0 else f32(0)
        else:
            for i in range(rows * inputs):
                below[i] *= f32(1) - x[i] * x[i]
        above, below = below, above


@inner
def flip_weights(layers: Any, weights: Any, flipped: Any) -> None:
    for layer in layers:
        transpose(weights[layer[2] :], flipped[layer[2] :], layer[1], layer[0])
