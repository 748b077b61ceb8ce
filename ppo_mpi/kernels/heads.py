"""The categorical and Gaussian parts of `nets/distributions.py`; `beta` has the third.

They work on Columns, so that the lanes run along the rows. Categorical `params` are
log-probabilities, and `sizes` counts each choice's values. Gaussian ones are the means, then the
log deviations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.lanes import LN2, Lanes, exp, lanes, log, tanh, where
from ppo_mpi.kernels.layers import add
from ppo_mpi.kernels.matrix import Columns, Scalars, copy
from ppo_mpi.kernels.tape import Matrix, Pair, Tape

Layer = Callable[..., Matrix]

_ILLEGAL = -1e30
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_nodes, _weights = np.polynomial.hermite_e.hermegauss(16)
_NODES, _WEIGHTS = tuple(_nodes.tolist()), tuple((_weights / _weights.sum()).tolist())


class Family(NamedTuple):
    """What the passes need of one part of the action distribution.

    Each also takes what its part is `given`, after its first matrix: the choices' sizes.
    """

    # Kernels: sample(params, noise, action), and likeliest(params, action).
    sample: Kernel
    likeliest: Kernel
    # Layers with one column out: log_prob(params, action), entropy(params), kl(params, old params).
    log_prob: Layer
    entropy: Layer
    kl: Layer


@Kernel
def _masked(rows: int, x: Columns, legal: Columns, y: Columns) -> None:
    for i in range(x.width):
        for row in range(0, rows, LANES):
            y[row, i] = where(legal[row, i] > 0, x[row, i], _ILLEGAL)


@Kernel
def _masked_backward(rows: int, y: Columns, legal: Columns, dy: Columns, dx: Columns) -> None:
    for i in range(y.width):
        for row in range(0, rows, LANES):
            dx[row, i] = where(legal[row, i] > 0, dy[row, i], 0)


@Kernel
def _log_softmax(rows: int, x: Columns, sizes: Scalars, y: Columns) -> None:
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for row in range(0, rows, LANES):
            top, mass = x[row, start], lanes(0)
            for i in range(start, end):
                top = where(x[row, i] > top, x[row, i], top)
            for i in range(start, end):
                mass += exp(x[row, i] - top)
            log_mass = log(mass)
            for i in range(start, end):
                y[row, i] = x[row, i] - top - log_mass


@Kernel
def _log_softmax_backward(rows: int, y: Columns, sizes: Scalars, dy: Columns, dx: Columns) -> None:
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for row in range(0, rows, LANES):
            above = lanes(0)
            for i in range(start, end):
                above += dy[row, i]
            for i in range(start, end):
                dx[row, i] = dy[row, i] - exp(y[row, i]) * above


@Kernel
def _categorical_sample(
    rows: int, params: Columns, sizes: Scalars, noise: Columns, action: Columns
) -> None:
    """The last legal value whose predecessors' probability does not pass the noise."""
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for row in range(0, rows, LANES):
            best = passed = lanes(0)
            for i in range(start, end):
                probability = exp(params[row, i])
                best = where((probability > 0) & (passed <= noise[row, choice]), i - start, best)
                passed += probability
            action[row, choice] = best


@Kernel
def _categorical_likeliest(rows: int, params: Columns, sizes: Scalars, action: Columns) -> None:
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for row in range(0, rows, LANES):
            best, top = lanes(0), params[row, start]
            for i in range(start, end):
                is_higher = params[row, i] > top
                best, top = where(is_higher, i - start, best), where(is_higher, params[row, i], top)
            action[row, choice] = best


@Kernel
def _categorical_log_prob(
    rows: int, params: Columns, sizes: Scalars, action: Columns, y: Columns
) -> None:
    for row in range(0, rows, LANES):
        logp, end = lanes(0), 0
        for choice in range(sizes.width):
            start, end = end, end + int(sizes[0, choice])
            for i in range(start, end):
                logp += where(action[row, choice] == i - start, params[row, i], 0)
        y[row, 0] = logp


@Kernel
def _categorical_log_prob_backward(
    rows: int, params: Columns, sizes: Scalars, action: Columns, dy: Columns, dx: Columns
) -> None:
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for i in range(start, end):
            for row in range(0, rows, LANES):
                dx[row, i] = where(action[row, choice] == i - start, dy[row, 0], 0)


@Kernel
def _categorical_entropy(rows: int, params: Columns, sizes: Scalars, y: Columns) -> None:
    for row in range(0, rows, LANES):
        entropy = lanes(0)
        for i in range(params.width):
            entropy -= exp(params[row, i]) * params[row, i]
        y[row, 0] = entropy


@Kernel
def _categorical_entropy_backward(
    rows: int, params: Columns, sizes: Scalars, dy: Columns, dx: Columns
) -> None:
    for i in range(params.width):
        for row in range(0, rows, LANES):
            dx[row, i] = -dy[row, 0] * exp(params[row, i]) * (params[row, i] + 1)


@Kernel
def _categorical_kl(rows: int, params: Columns, sizes: Scalars, old: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        kl = lanes(0)
        for i in range(params.width):
            kl += exp(old[row, i]) * (old[row, i] - params[row, i])
        y[row, 0] = kl


@Kernel
def _categorical_kl_backward(
    rows: int, params: Columns, sizes: Scalars, old: Columns, dy: Columns, dx: Columns
) -> None:
    for i in range(params.width):
        for row in range(0, rows, LANES):
            dx[row, i] = -dy[row, 0] * exp(old[row, i])


masked = Pair(_masked, _masked_backward, reads_output=True)
log_softmax = Pair(_log_softmax, _log_softmax_backward, reads_output=True)
CATEGORICAL = Family(
    _categorical_sample,
    _categorical_likeliest,
    Pair(_categorical_log_prob, _categorical_log_prob_backward, width=1),
    Pair(_categorical_entropy, _categorical_entropy_backward, width=1),
    Pair(_categorical_kl, _categorical_kl_backward, width=1),
)


@Kernel
def _gaussian_sample(rows: int, params: Columns, noise: Columns, action: Columns) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            action[row, i] = params[row, i] + exp(params[row, action.width + i]) * noise[row, i]


@Kernel
def _gaussian_log_prob(rows: int, params: Columns, action: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        logp = lanes(0)
        for i in range(action.width):
            log_std = params[row, action.width + i]
            z = (action[row, i] - params[row, i]) * exp(-log_std)
            logp -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
        y[row, 0] = logp


@Kernel
def _gaussian_log_prob_backward(
    rows: int, params: Columns, action: Columns, dy: Columns, dx: Columns
) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            inverse = exp(-params[row, action.width + i])
            z = (action[row, i] - params[row, i]) * inverse
            dx[row, i] = dy[row, 0] * z * inverse
            dx[row, action.width + i] = dy[row, 0] * (z * z - 1)


@Kernel
def _gaussian_entropy(rows: int, params: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        entropy = lanes(0)
        for i in range(params.width // 2, params.width):
            entropy += params[row, i] + (0.5 + HALF_LOG_TWO_PI)
        y[row, 0] = entropy


@Kernel
def _gaussian_entropy_backward(rows: int, params: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            dx[row, i], dx[row, size + i] = 0, dy[row, 0]


@Kernel
def _gaussian_kl(rows: int, params: Columns, old: Columns, y: Columns) -> None:
    size = params.width // 2
    for row in range(0, rows, LANES):
        kl = lanes(0)
        for i in range(size):
            shift = params[row, i] - old[row, i]
            log_std, log_old = params[row, size + i], old[row, size + i]
            spread = (exp(2 * log_old) + shift * shift) * exp(-2 * log_std)
            kl += log_std - log_old + 0.5 * spread - 0.5
        y[row, 0] = kl


@Kernel
def _gaussian_kl_backward(
    rows: int, params: Columns, old: Columns, dy: Columns, dx: Columns
) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            shift, precision = params[row, i] - old[row, i], exp(-2 * params[row, size + i])
            spread = (exp(2 * old[row, size + i]) + shift * shift) * precision
            slope = dy[row, 0]
            dx[row, i], dx[row, size + i] = slope * shift * precision, slope * (1 - spread)


GAUSSIAN = Family(
    _gaussian_sample,
    copy,
    Pair(_gaussian_log_prob, _gaussian_log_prob_backward, width=1),
    Pair(_gaussian_entropy, _gaussian_entropy_backward, width=1),
    Pair(_gaussian_kl, _gaussian_kl_backward, width=1),
)


@inlined
def _log_slope(u: Lanes) -> Lanes:
    """log(1 − tanh² u), whose derivative is −2 tanh u."""
    return 2 * (LN2 - abs(u) - log(1 + exp(-2 * abs(u))))


@Kernel
def _log_stretch(rows: int, action: Columns, y: Columns) -> None:
    """What squashing adds to the log-probability. It does not depend on the params."""
    for row in range(0, rows, LANES):
        change = lanes(0)
        for i in range(action.width):
            change -= _log_slope(action[row, i])
        y[row, 0] = change


@Kernel
def _mean_log_slope(rows: int, params: Columns, y: Columns) -> None:
    """What squashing adds to the entropy, by Gauss-Hermite quadrature."""
    size = params.width // 2
    for row in range(0, rows, LANES):
        change = lanes(0)
        for i in range(size):
            deviation = exp(params[row, size + i])
            for k in range(len(_NODES)):
                change += _WEIGHTS[k] * _log_slope(params[row, i] + deviation * _NODES[k])
        y[row, 0] = change


@Kernel
def _mean_log_slope_backward(rows: int, params: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            deviation, d_mean, d_log_std = exp(params[row, size + i]), lanes(0), lanes(0)
            for k in range(len(_NODES)):
                slope = -2 * _WEIGHTS[k] * tanh(params[row, i] + deviation * _NODES[k])
                d_mean, d_log_std = d_mean + slope, d_log_std + slope * deviation * _NODES[k]
            dx[row, i], dx[row, size + i] = dy[row, 0] * d_mean, dy[row, 0] * d_log_std


def _squashed_log_prob(tape: Tape, params: Matrix, action: Matrix) -> Matrix:
    tape.call(_log_stretch, action, change := tape.columns(1))
    return add(tape, GAUSSIAN.log_prob(tape, params, action), change)


def _squashed_entropy(tape: Tape, params: Matrix) -> Matrix:
    change = Pair(_mean_log_slope, _mean_log_slope_backward, width=1)(tape, params)
    return add(tape, GAUSSIAN.entropy(tape, params), change)


TANH_GAUSSIAN = GAUSSIAN._replace(log_prob=_squashed_log_prob, entropy=_squashed_entropy)
