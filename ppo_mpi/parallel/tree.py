"""The order in which shards are added: a binary tree that depends on their number alone.

Float addition is not associative, so a fixed tree is what keeps a sum the same on any rank count.
A node is the range of the shards below it, and `range(shards)` is the root. Six shards are added as
((0 + 1) + (2 + 3)) + (4 + 5).
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

T = TypeVar("T")
# Work on buffers that are laid out once, to be repeated at every gradient step.
Steps = list[Callable[[], object]]


def children(node: range) -> tuple[range, range]:
    """The first has the largest power of two that leaves something for the second."""
    first = 1 << (len(node) - 1).bit_length() - 1
    return node[:first], node[first:]


def subtrees(node: range, shards: range) -> list[range]:
    """The fewest nodes below `node` that cover consecutive shards: at most two of each height."""
    if shards.start <= node.start and node.stop <= shards.stop:
        return [node]
    if max(shards.start, node.start) >= min(shards.stop, node.stop):
        return []
    return [found for child in children(node) for found in subtrees(child, shards)]


def leaves(shards: Iterable[int]) -> list[range]:
    return [range(shard, shard + 1) for shard in shards]


def fold(node: range, known: Mapping[range, T], merge: Callable[[list[T]], T]) -> T:
    """A node's value, from those of nodes that cover it."""
    if node in known:
        return known[node]
    return merge([fold(child, known, merge) for child in children(node)])


def additions(
    node: range, known: Mapping[range, np.ndarray], out: np.ndarray, spare: np.ndarray
) -> Steps:
    """The steps of `fold` for vectors, which leave the node's sum in `out`."""
    if node in known:
        return [partial(np.copyto, out, known[node])]
    steps: Steps = []
    terms: list[np.ndarray] = []
    free = [out, *spare[:1, : len(out)]]
    for child in children(node):
        if child in known:
            terms.append(known[child])
        else:
            terms.append(free.pop(0))
            steps += additions(child, known, terms[-1], spare if free else spare[1:])
    return [*steps, partial(np.add, *terms, out)]


def spare_rows(shards: int, width: int) -> np.ndarray:
    """Enough for `additions` to hold its partial sums."""
    return np.empty((shards.bit_length(), width), np.float32)
