"""Loss sums over an epoch, and their means over all shards.

The types are plain tuples, which cost least to make at each step and to send at each epoch.
"""

from collections.abc import Iterable, Mapping, Sequence

# One shard's share of a minibatch: its rows, its weight, and sums over it by name.
Entry = tuple[int, float, Mapping[str, float]]
# Each name's sum, with the weight of the minibatches that reported it.
Sums = dict[str, tuple[float, float]]


def totals_of(entries: Sequence[Entry]) -> tuple[list[int], float, Sums]:
    """One shard's epoch: the rows of each share, their whole weight, and the sums."""
    totals: Sums = {}
    for name in {name: None for _, _, sums in entries for name in sums}:
        total = reported = 0.0
        for _, weight, sums in entries:
            if name in sums:
                total += sums[name]
                reported += weight
        totals[name] = total, reported
    return [rows for rows, _, _ in entries], sum(weight for _, weight, _ in entries), totals


def global_means(shards: Iterable[Sums]) -> dict[str, float]:
    """Sums over sums of weights, added in the order given: never a mean of means."""
    merged: Sums = {}
    for sums in shards:
        for name, (value, weight) in sums.items():
            before = merged.get(name, (0.0, 0.0))
            merged[name] = before[0] + value, before[1] + weight
    return {name: value / weight for name, (value, weight) in merged.items() if weight}
