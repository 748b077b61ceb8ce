"""Finish a tree sum by messages, in a number of rounds that is the logarithm of the members'.

Each member starts with the subtree sums of its consecutive shards. In round k it swaps them with
the member 2^k places away, and both add what has become a whole subtree. While the vector is long
they also split it, so that each goes on with one half, and the halves are swapped back at the end.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo_mpi.parallel.tree import Steps, additions, spare_rows, subtrees

# Splitting costs one more message, which takes about as long as sending this many floats.
SPLIT_ABOVE = 4096


def butterfly(comm: Any, starts: Sequence[int], sums: np.ndarray, total: np.ndarray) -> Steps:
    """Steps that turn every member's `sums`, a row for each of its subtrees, into `total`.

    Member m of `comm` holds the shards from `starts[m]` to `starts[m + 1]`.
    """
    me, members = comm.rank, len(starts) - 1
    root, spare = range(starts[-1]), spare_rows(starts[-1], len(total))
    steps: Steps = []
    steps_back: Steps = []

    def nodes_of(first: int, stop: int) -> list[range]:
        return subtrees(root, range(starts[first], starts[stop]))

    def empty(nodes: list[range], width: int) -> np.ndarray:
        return np.empty((len(nodes), width), np.float32)

    def add(known: dict[range, np.ndarray], nodes: list[range], own: np.ndarray) -> np.ndarray:
        merged = own[None] if nodes == [root] else empty(nodes, len(own))
        for node, out in zip(nodes, merged, strict=True):
            steps.extend(additions(node, known, out, spare))
        return merged

    # The rounds need a power of two of members. The first few pair up, and one of each sits out.
    rounds = members.bit_length() - 1
    pairs = members - (1 << rounds)
    nodes, place = nodes_of(me, me + 1), max(me // 2, me - pairs)
    if me < 2 * pairs:
        if me % 2:
            return [partial(comm.Send, sums, me - 1), partial(comm.Recv, total, me - 1)]
        theirs = nodes_of(me + 1, me + 2)
        received = empty(theirs, len(total))
        steps.append(partial(comm.Recv, received, me + 1))
        steps_back.append(partial(comm.Send, total, me + 1))
        known = dict(zip(nodes + theirs, [*sums, *received], strict=True))
        nodes = nodes_of(me, me + 2)
        sums = add(known, nodes, total)

    def member(place: int) -> int:
        return place + min(place, pairs)

    def nodes_around(place: int, count: int) -> list[range]:
        first = place - place % count
        return nodes_of(member(first), member(first + count))

    for distance in (1 << k for k in range(rounds)):
        partner, kept, given = member(place ^ distance), slice(None), slice(None)
        if len(total) > SPLIT_ABOVE:
            halves = slice(len(total) // 2), slice(len(total) // 2, None)
            kept, given = halves[::-1] if place & distance else halves
            steps_back.append(
                partial(comm.Sendrecv, total[kept], partner, 0, total[given], partner)
            )
        sent, total = sums[:, given], total[kept]
        if not sent.flags.c_contiguous:
            sent = np.empty(sent.shape, np.float32)
            steps.append(partial(np.copyto, sent, sums[:, given]))
        theirs = nodes_around(place ^ distance, distance)
        received = empty(theirs, len(total))
        steps.append(partial(comm.Sendrecv, sent, partner, 0, received, partner))
        known = dict(zip(nodes + theirs, [*sums[:, kept], *received], strict=True))
        nodes = nodes_around(place, 2 * distance)
        sums = add(known, nodes, total)
    return steps + steps_back[::-1]
