"""Categorical choices. `params` are log-probabilities, and `sizes` counts each one's values."""

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.elementary import exp, log
from ppo_mpi.kernels.heads.interface import Family
from ppo_mpi.kernels.lanes import lanes, where
from ppo_mpi.kernels.matrix import Columns, Scalars
from ppo_mpi.kernels.tape import Pair

_ILLEGAL = -1e30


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
def _sample(rows: int, params: Columns, sizes: Scalars, noise: Columns, action: Columns) -> None:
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
def _likeliest(rows: int, params: Columns, sizes: Scalars, action: Columns) -> None:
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
def _log_prob(rows: int, params: Columns, sizes: Scalars, action: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        logp, end = lanes(0), 0
        for choice in range(sizes.width):
            start, end = end, end + int(sizes[0, choice])
            for i in range(start, end):
                logp += where(action[row, choice] == i - start, params[row, i], 0)
        y[row, 0] = logp


@Kernel
def _log_prob_backward(
    rows: int, params: Columns, sizes: Scalars, action: Columns, dy: Columns, dx: Columns
) -> None:
    end = 0
    for choice in range(sizes.width):
        start, end = end, end + int(sizes[0, choice])
        for i in range(start, end):
            for row in range(0, rows, LANES):
                dx[row, i] = where(action[row, choice] == i - start, dy[row, 0], 0)


@Kernel
def _entropy(rows: int, params: Columns, sizes: Scalars, y: Columns) -> None:
    for row in range(0, rows, LANES):
        entropy = lanes(0)
        for i in range(params.width):
            entropy -= exp(params[row, i]) * params[row, i]
        y[row, 0] = entropy


@Kernel
def _entropy_backward(rows: int, params: Columns, sizes: Scalars, dy: Columns, dx: Columns) -> None:
    for i in range(params.width):
        for row in range(0, rows, LANES):
            dx[row, i] = -dy[row, 0] * exp(params[row, i]) * (params[row, i] + 1)


@Kernel
def _kl(rows: int, params: Columns, sizes: Scalars, old: Columns, y: Columns) -> None:
    for row in range(0, rows, LANES):
        kl = lanes(0)
        for i in range(params.width):
            kl += exp(old[row, i]) * (old[row, i] - params[row, i])
        y[row, 0] = kl


@Kernel
def _kl_backward(
    rows: int, params: Columns, sizes: Scalars, old: Columns, dy: Columns, dx: Columns
) -> None:
    for i in range(params.width):
        for row in range(0, rows, LANES):
            dx[row, i] = -dy[row, 0] * exp(old[row, i])


masked = Pair(_masked, _masked_backward, reads_output=True)
log_softmax = Pair(_log_softmax, _log_softmax_backward, reads_output=True)
CATEGORICAL = Family(
    _sample,
    _likeliest,
    Pair(_log_prob, _log_prob_backward, width=1),
    Pair(_entropy, _entropy_backward, width=1),
    Pair(_kl, _kl_backward, width=1),
)
