"""Loss sums over an epoch, and their means over all shards.

The types are plain tuples, which cost least to make at each step and to send at each epoch.
"""

from collections.abc import Mapping, Sequence

# One shard's share of a minibatch: its rows, its weight, and sums over it by name.
Entry = tuple[int, float, Mapping[str, float]]
# Each name's sum, with the weight of the minibatches that reported it.
Sums = dict[str, tuple[float, float]]
# An epoch: the rows of each minibatch, their whole weight, and the sums.
Totals = tuple[list[int], float, Sums]


def totals_of(entries: Sequence[Entry]) -> Totals:
    totals: Sums = {}
    for name in {name: None for _, _, sums in entries for name in sums}:
        total = reported = 0.0
        for _, weight, sums in entries:
            if name in sums:
                total += sums[name]
                reported += weight
        totals[name] = total, reported
    return [rows for rows, _, _ in entries], sum(weight for _, weight, _ in entries), totals


def merged_totals(shards: list[Totals]) -> Totals:
    rows, weights, all_sums = zip(*shards, strict=True)
    merged: Sums = {}
    for sums in all_sums:
        for name, (value, weight) in sums.items():
            before = merged.get(name, (0.0, 0.0))
            merged[name] = before[0] + value, before[1] + weight
    return list(map(sum, zip(*rows, strict=True))), sum(weights), merged


def global_means(sums: Sums) -> dict[str, float]:
    """Sums over sums of weights: never a mean of means."""
    return {name: value / weight for name, (value, weight) in sums.items() if weight}
