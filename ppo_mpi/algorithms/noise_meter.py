"""Measure the gradient noise, by a small extra pass at some of the gradient steps."""

import math
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.backends.interface import Objective, Vector
from ppo_mpi.batch.plan import row_samples
from ppo_mpi.functional.noise import updated_noise, variance_from_halves
from ppo_mpi.functional.trees import Tree, tree_map

# The extra pass takes at most this many of a shard's samples, and comes seldom enough to add this
# share of samples to an epoch.
_SAMPLES, _SHARE = 64, 1 / 62


class NoiseMeter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scratch: Any = None

    def interval(self, batch_rows: int) -> int:
        """Gradient steps from one measurement to the next."""
        config = self._context.config
        share = max(2, batch_rows // config.shards)
        interval = self._first_half(share) / share / _SHARE
        # The controller steers by the estimate, so it pays for more of it. The floor is for the
        # fixed cost of a pass, which outweighs its few samples in a large batch.
        return math.ceil(interval / 3 - 1e-9 if config.batch_auto else max(4, interval - 1e-9))

    def variance(
        self, share: Tree, objective: Objective, whole: Vector, weight: float, key: int
    ) -> float | None:
        """The per-sample gradient variance. A share is shuffled, so its first rows are random."""
        rows = self._first_half(len(share["target"]))
        if rows == 0:
            return None
        if self._scratch is None:
            self._scratch = whole + 0  # a copy, whether it is an array or a tensor
        first = tree_map(lambda tensor: tensor[:rows], share)
        first_weight, _ = self._context.backend.gradient(first, objective, self._scratch, key)
        with np.errstate(all="ignore"):
            return variance_from_halves(self._scratch, first_weight, whole, weight)

    def record(self, variance: float, norm: float, count: float) -> None:
        """Takes the shards' mean variance, and the norm of the mean over `count` samples."""
        if math.isfinite(variance):
            policy = self._context.policy
            policy.noise = updated_noise(policy.noise, variance, norm**2, count)

    def _first_half(self, rows: int) -> int:
        return min(rows // 2, max(1, _SAMPLES // row_samples(self._context.config)))
