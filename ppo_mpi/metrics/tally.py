"""Loss sums over an epoch, and their means over all shards."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Totals(NamedTuple):
    rows: list[int]
    weight: float
    # Each name's sum, with the weight of the minibatches that reported it.
    sums: dict[str, tuple[float, float]]


class Tally:
    """One shard's minibatches in one epoch."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._steps: list[tuple[float, Mapping[str, float]]] = []

    def add(self, rows: int, weight: float, sums: Mapping[str, float]) -> None:
        self._rows.append(rows)
        self._steps.append((weight, sums))

    def totals(self) -> Totals:
        sums: dict[str, float] = {}
        weights: dict[str, float] = {}
        for weight, step in self._steps:
            for name, value in step.items():
                sums[name] = sums.get(name, 0.0) + value
                weights[name] = weights.get(name, 0.0) + weight
        weight = sum(weight for weight, _ in self._steps)
        return Totals(self._rows, weight, {name: (sums[name], weights[name]) for name in sums})


def global_means(shards: Iterable[Totals]) -> dict[str, float]:
    """Sums over sums of weights, added in the order given: never a mean of means."""
    merged: dict[str, tuple[float, float]] = {}
    for totals in shards:
        for name, (value, weight) in totals.sums.items():
            before = merged.get(name, (0.0, 0.0))
            merged[name] = before[0] + value, before[1] + weight
    return {name: value / weight for name, (value, weight) in merged.items() if weight}
