"""Which rows draw number k takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mpi.buffers.layout import to_numpy
from ppo_mpi.buffers.ring import Ring
from ppo_mpi.buffers.sum_tree import SumTree
from ppo_mpi.errors import UsageError

# Far beyond any real error, and low enough that a whole buffer's sum cannot overflow.
_LARGEST_PRIORITY = 1e250


@dataclass(frozen=True)
class Sampler:
    """Draws from `ring`: by the masses in `tree`, or uniformly if there is none."""

    ring: Ring
    tree: SumTree | None
    seed: int
    beta: float

    def draw(self, number: int, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Row ids and their importance weights (N·P)^−beta over the batch's largest. [size]."""
        generator = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(number,)))
        if self.tree is None or self.tree.total == 0 or size == 0:
            ids = generator.integers(self.ring.first_id, self.ring.next_id, size)
            return ids, None if self.tree is None else np.ones(size, np.float32)
        points = (np.arange(size) + generator.random(size)) * (self.tree.total / size)
        # The strata run in slot order; shuffled, any slice of the batch is a fair sample too.
        slots = generator.permutation(self.tree.find(points))
        masses = self.tree.masses(slots)
        weights = (masses.min() / masses) ** self.beta
        return self.ring.ids_in(slots), weights.astype(np.float32)


def row_priorities(priorities: Any, rows: int) -> np.ndarray:
    """One priority a row, from one for all, [rows], or [rows, steps] as 0.9·max + 0.1·mean."""
    values = to_numpy(priorities)
    if values.dtype.kind not in "biuf":
        raise UsageError(f"Priorities must be real numbers, not {values.dtype}.")
    values = values.astype(np.float64)
    bad = ~((values >= 0) & (values <= _LARGEST_PRIORITY))
    if bad.any():
        raise UsageError(
            f"Priorities must be finite numbers from 0 to {_LARGEST_PRIORITY:g}, but the one at "
            f"{np.argwhere(bad)[0].tolist()} is {values[bad][0]}. Pass absolute errors, and check "
            "the loss they came from. The buffer is unchanged."
        )
    if values.ndim == 0:
        return np.full(rows, values)
    if len(values) != rows or 0 in values.shape[1:]:
        raise UsageError(
            f"The priorities have shape {values.shape} for {rows} rows. "
            f"Give them shape [{rows}], or [{rows}, steps]."
        )
    if values.size == rows:
        return values.reshape(rows)
    steps = values.reshape(rows, -1)
    return 0.9 * steps.max(axis=1) + 0.1 * steps.mean(axis=1)
