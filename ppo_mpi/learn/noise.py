"""The gradient noise scale (McCandlish et al., arXiv 1812.06162), and the batch size it calls for.

It is measured on random halves of a shard's share, by a small extra pass at some gradient steps.
"""

import math
from typing import Any

import numpy as np

from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import bounded, row_samples
from ppo_mpi.learn.state import Context, NoiseEstimate
from ppo_mpi.nets.backend import Vector

DECAY = 0.97
# The extra pass takes at most this many of a shard's samples, and comes seldom enough to add this
# share of samples to an epoch.
_SAMPLES, _SHARE = 64, 1 / 62
# A doubling overshoots unless the target is √2 away; the rest of the margin is hysteresis.
MARGIN = 1.8
# Fresh noise measurements needed between two moves of the size, since a move shifts the estimate.
PATIENCE = 10


class NoiseMeter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scratch: Any = None

    def interval(self, batch_rows: int) -> int:
        """Gradient steps from one measurement to the next."""
        plan = self._context.plan
        share = max(2, batch_rows // plan.shards)
        interval = self._first_half(share) / share / _SHARE
        # The controller steers by the estimate, so it pays for more of it. The floor is for the
        # fixed cost of a pass, which outweighs its few samples in a large batch.
        return math.ceil(interval / 3 - 1e-9 if plan.batch_auto else max(4, interval - 1e-9))

    def variance(
        self, share: Tree, plan: Config, whole: Vector, weight: float, key: int
    ) -> float | None:
        """The per-sample gradient variance. A share is shuffled, so its first rows are random."""
        rows = self._first_half(len(share["target"]))
        if rows == 0:
            return None
        if self._scratch is None:
            self._scratch = whole + 0  # a copy, whether it is an array or a tensor
        first = tree_map(lambda tensor: tensor[:rows], share)
        [(first_weight, _)] = self._context.backend.gradients([first], plan, [self._scratch], [key])
        with np.errstate(all="ignore"):
            return variance_from_halves(self._scratch, first_weight, whole, weight)

    def record(self, variance: float, norm: float, count: float) -> None:
        """Takes the shards' mean variance, and the norm of the mean over `count` samples."""
        if math.isfinite(variance):
            policy = self._context.policy
            policy.noise = updated_noise(policy.noise, variance, norm**2, count)

    def _first_half(self, rows: int) -> int:
        return min(rows // 2, max(1, _SAMPLES // row_samples(self._context.plan)))


def variance_from_halves(first: Any, first_count: float, whole: Any, count: float) -> float:
    """S = b₁b₂/(b₁+b₂)·|g₁ − g₂|², from the gradient sums of a share's first half and its whole.

    With g the whole share's mean, g₁ − g₂ = (b/b₂)·(g₁ − g), so the second half needs no pass.
    """
    difference = first / first_count - whole / count
    return first_count * count / (count - first_count) * float((difference * difference).sum())


def updated_noise(
    old: NoiseEstimate,
    variance: float,
    gradient_square: float,
    count: float,
    decay: float = DECAY,
) -> NoiseEstimate:
    """Add one minibatch: the shards' mean S, and |g|² of the mean over all `count` samples."""
    signal = gradient_square - variance / count
    return NoiseEstimate(
        decay * old.variance + (1 - decay) * variance,
        decay * old.signal + (1 - decay) * signal,
        old.measurements + 1,
    )


def next_batch_size(config: Config, noise: NoiseEstimate) -> int:
    """Double, or halve as often as needed, toward √(r × noise scale)."""
    size = config.batch_size
    if noise.variance > 0:
        # A gradient that is lost in the noise has no scale to log, but calls for a larger batch.
        target = math.sqrt(config.batch_overhead * noise.scale) if noise.scale else 2 * size
        if not size / MARGIN <= target <= size * MARGIN:
            # A signal near zero makes the scale too large by any factor, so it only ever doubles.
            size = int(size * 2 ** min(1, round(math.log2(max(1, target) / size))))
    return bounded(size, config)
