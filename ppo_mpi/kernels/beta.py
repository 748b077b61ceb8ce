"""Beta of `nets/distributions.py`. `params` are the αs, then the βs, all at least 1."""

import math
from typing import Any

import numpy as np

from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.heads import HALF_LOG_TWO_PI, Family
from ppo_mpi.kernels.lanes import LN2, Lanes, clamp, exp, lanes, log, polynomial, sigmoid, where
from ppo_mpi.kernels.matrix import Columns, Scalars
from ppo_mpi.kernels.tape import Pair

_BOUND = 1 - 1e-6
# The asymptotic series in 1/x², which are used at x + 4, where they are good to 1e-8.
_LOG_GAMMA = -1 / 1680, 1 / 1260, -1 / 360, 1 / 12
_DIGAMMA = -1 / 240, 1 / 252, -1 / 120, 1 / 12
_TRIGAMMA = -1 / 30, 1 / 42, -1 / 30, 1 / 6


@inlined
def log_gamma(x: Lanes) -> Lanes:
    far = x + 4
    series = polynomial(1 / (far * far), _LOG_GAMMA) / far
    passed = log((x / far) * ((x + 1) / far) * ((x + 2) / far) * ((x + 3) / far))
    return (x - 0.5) * log(far) - far + HALF_LOG_TWO_PI + series - passed


@inlined
def digamma(x: Lanes) -> Lanes:
    u = 1 / (x + 4)
    passed = 1 / x + 1 / (x + 1) + 1 / (x + 2) + 1 / (x + 3)
    return log(x + 4) - 0.5 * u - u * u * polynomial(u * u, _DIGAMMA) - passed


@inlined
def trigamma(x: Lanes) -> Lanes:
    u = 1 / (x + 4)
    result = u + u * u * (0.5 + u * polynomial(u * u, _TRIGAMMA))
    for n in range(4):
        result += 1 / ((x + n) * (x + n))
    return result


@inlined
def _log_beta(alpha: Lanes, beta: Lanes) -> Lanes:
    return log_gamma(alpha) + log_gamma(beta) - log_gamma(alpha + beta)


@inlined
def _mean_logs(alpha: Lanes, beta: Lanes) -> tuple[Lanes, Lanes]:
    """E log x and E log(1 − x), which are also the derivatives of `_log_beta`."""
    both = digamma(alpha + beta)
    return digamma(alpha) - both, digamma(beta) - both


@inlined
def _logs(action: Lanes) -> tuple[Lanes, Lanes]:
    """log x and log(1 − x), for the x in (0, 1) that an action stands for."""
    x = 0.5 * (clamp(action, -_BOUND, _BOUND) + 1)
    return log(x), log(1 - x)


@Kernel
def _concentrations(rows: int, x: Columns, y: Columns) -> None:
    """1 + softplus(x)."""
    for i in range(x.width):
        for row in range(0, rows, LANES):
            value = x[row, i]
            y[row, i] = 1 + where(value > 0, value, 0) + log(1 + exp(-abs(value)))


@Kernel
def _concentrations_backward(rows: int, x: Columns, dy: Columns, dx: Columns) -> None:
    for i in range(x.width):
        for row in range(0, rows, LANES):
            dx[row, i] = dy[row, i] * sigmoid(x[row, i])


@inlined
def _uniform(state: Any) -> tuple[Any, float]:
    """The next state of the generator SplitMix64, and its draw from (0, 1)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    z = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) / 2.0**52


@Kernel
def _sample(rows: int, params: Scalars, noise: Scalars, action: Scalars) -> None:
    """By Cheng's rejection from a log-logistic. Each value's noise seeds its own draws."""
    for i in range(action.width):
        for row in range(rows):
            a, b = np.float64(params[row, i]), np.float64(params[row, action.width + i])
            spread = math.sqrt((a + b - 2) / (2 * a * b - a - b)) if min(a, b) > 1 else 1.0
            state, is_rejected, odds = np.uint64(np.int64(noise[row, i] * 2.0**56)), True, 1.0
            while is_rejected:  # NaN is accepted, so that a diverged policy ends the loop
                state, u = _uniform(state)
                state, height = _uniform(state)
                v = spread * math.log(u / (1 - u))
                odds = a * math.exp(v)
                fit = (a + b) * math.log((a + b) / (b + odds)) + (a + 1 / spread) * v
                is_rejected = bool(fit < math.log(4 * u * u * height))
            value = (odds - b) / (odds + b)
            action[row, i] = math.copysign(_BOUND, value) if abs(value) > _BOUND else value


@Kernel
def _mean(rows: int, params: Columns, action: Columns) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            alpha, beta = params[row, i], params[row, action.width + i]
            action[row, i] = (alpha - beta) / (alpha + beta)


@Kernel
def _log_prob(rows: int, params: Columns, action: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        logp = lanes(0)
        for i in range(action.width):
            alpha, beta = params[row, i], params[row, action.width + i]
            up, down = _logs(action[row, i])
            logp += (alpha - 1) * up + (beta - 1) * down - _log_beta(alpha, beta) - LN2
        y[row, 0] = logp


@Kernel
def _log_prob_backward(
    rows: int, params: Columns, action: Columns, dy: Columns, dx: Columns
) -> None:
    for i in range(action.width):
        for row in range(0, rows, LANES):
            up, down = _logs(action[row, i])
            mean_up, mean_down = _mean_logs(params[row, i], params[row, action.width + i])
            dx[row, i] = dy[row, 0] * (up - mean_up)
            dx[row, action.width + i] = dy[row, 0] * (down - mean_down)


@Kernel
def _entropy(rows: int, params: Columns, y: Columns) -> None:
    size = params.width // 2
    for row in range(0, rows, LANES):
        entropy = lanes(0)
        for i in range(size):
            alpha, beta = params[row, i], params[row, size + i]
            up, down = _mean_logs(alpha, beta)
            entropy += _log_beta(alpha, beta) - (alpha - 1) * up - (beta - 1) * down + LN2
        y[row, 0] = entropy


@Kernel
def _entropy_backward(rows: int, params: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            alpha, beta = params[row, i], params[row, size + i]
            both = (alpha + beta - 2) * trigamma(alpha + beta)
            dx[row, i] = dy[row, 0] * (both - (alpha - 1) * trigamma(alpha))
            dx[row, size + i] = dy[row, 0] * (both - (beta - 1) * trigamma(beta))


@Kernel
def _kl(rows: int, params: Columns, old: Columns, y: Columns) -> None:
    size = params.width // 2
    for row in range(0, rows, LANES):
        kl = lanes(0)
        for i in range(size):
            alpha, beta = params[row, i], params[row, size + i]
            a, b = old[row, i], old[row, size + i]
            up, down = _mean_logs(a, b)
            kl += _log_beta(alpha, beta) - _log_beta(a, b) + (a - alpha) * up + (b - beta) * down
        y[row, 0] = kl


@Kernel
def _kl_backward(rows: int, params: Columns, old: Columns, dy: Columns, dx: Columns) -> None:
    size = params.width // 2
    for i in range(size):
        for row in range(0, rows, LANES):
            up, down = _mean_logs(params[row, i], params[row, size + i])
            old_up, old_down = _mean_logs(old[row, i], old[row, size + i])
            slope = dy[row, 0]
            dx[row, i], dx[row, size + i] = slope * (up - old_up), slope * (down - old_down)


concentrations = Pair(_concentrations, _concentrations_backward)
BETA = Family(
    _sample,
    _mean,
    Pair(_log_prob, _log_prob_backward, width=1),
    Pair(_entropy, _entropy_backward, width=1),
    Pair(_kl, _kl_backward, width=1),
)
