"""Draw slots in proportion to their masses, in time logarithmic in the number of slots."""

import numpy as np


class SumTree:
    """A binary tree in one array: node i is the sum of nodes 2i and 2i + 1."""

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
