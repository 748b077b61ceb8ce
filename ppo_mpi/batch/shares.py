"""Cut an epoch into exact global minibatches, and those into each shard's share."""

from functools import lru_cache

import numpy as np


def minibatch_sizes(total: int, batch_size: int) -> list[int]:
    """All of `batch_size` but the last. A remainder under half a batch joins the one before."""
    whole, remainder = divmod(total, batch_size)
    sizes = [batch_size] * whole
    if sizes and 2 * remainder < batch_size:
        sizes[-1] += remainder
    elif remainder:
        sizes.append(remainder)
    return sizes


def even_sizes(total: int, parts: int) -> list[int]:
    """Exactly `parts` sizes that add up to `total` and differ by at most one."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)


@lru_cache(maxsize=4)
def shard_shares(counts: tuple[int, ...], sizes: tuple[int, ...]) -> np.ndarray:
    """Rows that each shard gives to each minibatch, as [shards, minibatches].

    A shard gives in proportion to what it still holds, so its shares add up to its count.
    """
    left = np.array(counts, dtype=np.int64)
    shares = np.zeros((len(counts), len(sizes)), dtype=np.int64)
    for minibatch, size in enumerate(sizes):
        held = np.cumsum(left)
        # Rounding the running total, not each share, makes the shares add up to `size`.
        edges = (held * size + held[-1] // 2) // max(held[-1], 1)
        shares[:, minibatch] = np.diff(edges, prepend=0)
        left -= shares[:, minibatch]
    shares.flags.writeable = False
    return shares
