"""Gaussian and TanhGaussian of `nets/distributions.py`. `params` are means, then log deviations."""

import math

import numpy as np

from ppo_mpi.kernels.compiler import Kernel, inlined
from ppo_mpi.kernels.copies import copy
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.elementary import exp, log, tanh
from ppo_mpi.kernels.heads.interface import Family
from ppo_mpi.kernels.lanes import Lanes, lanes
from ppo_mpi.kernels.layers.joins import add
from ppo_mpi.kernels.matrix import Columns
from ppo_mpi.kernels.program import Matrix
from ppo_mpi.kernels.tape import Pair, Tape

_LN2, _HALF_LOG_TWO_PI = math.log(2), 0.5 * math.log(2 * math.pi)
_nodes, _weights = np.polynomial.hermite_e.hermegauss(16)
_NODES, _WEIGHTS = tuple(_nodes.tolist()), tuple((_weights / _weights.sum()).tolist())


@Kernel
def _sample(rows: int, params: Columns, noise: Columns, action: Columns) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            action[row, i] = params[row, i] + exp(params[row, action.width + i]) * noise[row, i]


@Kernel
def _log_prob(rows: int, params: Columns, action: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        logp = lanes(0)
        for i in range(action.width):
            log_std = params[row, action.width + i]
            z = (action[row, i] - params[row, i]) * exp(-log_std)
            logp -= 0.5 * z * z + log_std + _HALF_LOG_TWO_PI
        y[row, 0] = logp


@Kernel
def _log_prob_backward(
    rows: int, params: Columns, action: Columns, dy: Columns, dx: Columns
) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            inverse = exp(-params[row, action.width + i])
            z = (action[row, i] - params[row, i]) * inverse
            dx[row, i] = dy[row, 0] * z * inverse
            dx[row, action.width + i] = dy[row, 0] * (z * z - 1)


@Kernel
def _entropy(rows: int, params: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        entropy = lanes(0)
        for i in range(params.width // 2, params.width):
            entropy += params[row, i] + (0.5 + _HALF_LOG_TWO_PI)
        y[row, 0] = entropy


@Kernel
def _entropy_backward(rows: int, params: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            dx[row, i], dx[row, size + i] = 0, dy[row, 0]


@Kernel
def _kl(rows: int, params: Columns, old: Columns, y: Columns) -> None:
    size = params.width // 2
    for row in range(0, rows, LANES):
        kl = lanes(0)
        for i in range(size):
            shift, log_std, log_old = (
                params[row, i] - old[row, i],
                params[row, size + i],
                old[row, size + i],
            )
            spread = (exp(2 * log_old) + shift * shift) * exp(-2 * log_std)
            kl += log_std - log_old + 0.5 * spread - 0.5
        y[row, 0] = kl


@Kernel
def _kl_backward(rows: int, params: Columns, old: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            shift, precision = params[row, i] - old[row, i], exp(-2 * params[row, size + i])
            spread = (exp(2 * old[row, size + i]) + shift * shift) * precision
            dx[row, i], dx[row, size + i] = (
                dy[row, 0] * shift * precision,
                dy[row, 0] * (1 - spread),
            )


GAUSSIAN = Family(
    _sample,
    copy,
    Pair(_log_prob, _log_prob_backward, width=1),
    Pair(_entropy, _entropy_backward, width=1),
    Pair(_kl, _kl_backward, width=1),
)


@inlined
def _log_slope(u: Lanes) -> Lanes:
    """log(1 − tanh² u), whose derivative is −2 tanh u."""
    return 2 * (_LN2 - abs(u) - log(1 + exp(-2 * abs(u))))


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
