"""Which rows draw number k takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mpi.buffers.columns import Ring, to_numpy
from ppo_mpi.errors import UsageError

# Far beyond any real error, and low enough that a whole buffer's sum cannot overflow.
_LARGEST_PRIORITY = 1e250


class SumTree:
    """Finds slots in proportion to their masses. Node i is the sum of nodes 2i and 2i + 1."""

    def __init__(self, slots: int) -> None:
        self._depth = (slots - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def masses(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[self._first_leaf + slots]

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Replace the masses of distinct slots."""
        nodes = self._first_leaf + slots
        self._nodes[nodes] = masses
        # Summing children afresh, rather than adding the change, leaves no rounding history:
        # a tree rebuilt from saved masses has the same bits.
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, points: np.ndarray) -> np.ndarray:
        """The slot under each point of [0, total], with the masses laid end to end."""
        nodes = np.ones(len(points), np.int64)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._nodes[nodes]
            # Rounding can carry a point past the last mass; it must not land on an empty slot.
            go_right = (points >= left) & (self._nodes[nodes + 1] > 0)
            points = points - left * go_right
            nodes += go_right
        return nodes - self._first_leaf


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
