"""Loss sums over an epoch, and their means over all shards.

The types are plain tuples, which cost least to make at each step and to send at each epoch.
"""

from collections.abc import Mapping, Sequence
from operator import add

# One shard's share of a minibatch: its rows, its weight, and sums over it by name.
Entry = tuple[int, float, Mapping[str, float]]
# Each name's sum, with the weight of the minibatches that reported it.
Sums = dict[str, tuple[float, float]]
# An epoch: the rows of each minibatch, their whole weight, and the sums.
Totals = tuple[list[int], float, Sums]
_NOTHING = 0.0, 0.0


def totals_of(entries: Sequence[Entry]) -> Totals:
    totals: Sums = {}
    sizes, whole = [], 0.0
    for rows, weight, sums in entries:
        sizes.append(rows)
        whole += weight
        for name, value in sums.items():
            before, reported = totals.get(name, _NOTHING)
            totals[name] = before + value, reported + weight
    return sizes, whole, totals


def merged_totals(shards: list[Totals]) -> Totals:
    sizes, whole, merged = shards[0][0], shards[0][1], dict(shards[0][2])
    for rows, weight, sums in shards[1:]:
        sizes, whole = list(map(add, sizes, rows)), whole + weight
        for name, (value, reported) in sums.items():
            before = merged.get(name, _NOTHING)
            merged[name] = before[0] + value, before[1] + reported
    return sizes, whole, merged


def global_means(sums: Sums) -> dict[str, float]:
    """Sums over sums of weights: never a mean of means."""
    return {name: value / weight for name, (value, weight) in sums.items() if weight}
