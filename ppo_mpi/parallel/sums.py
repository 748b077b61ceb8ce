"""Sum one float32 vector from every shard, with the same result on every rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from ppo_mpi.parallel.world import Pulse, World, children, leaves, subtrees

# Work on buffers that are laid out once, to be repeated at every gradient step.
Steps = list[Callable[[], object]]
# Splitting costs one more message, which takes about as long as sending this many floats.
SPLIT_ABOVE = 4096
# Up to this many bytes over all ranks, every rank adding all of them beats a second wait.
SHARED_LIMIT = 1 << 20
# A longer vector is summed in pieces of so many floats. They stay in the cache, and they bound the
# shared memory, of which a container may have 64 MiB.
PIECE = 1 << 18
# Floats; no two ranks write one cache line.
_LINE = 32


class ShardSum(Protocol):
    def rows(self) -> Any:
        """[this rank's shards, length], to fill before `total`."""

    def total(self) -> Any:
        """The sum over all shards, valid until the rows are filled again. It may be a lone row."""


@dataclass(frozen=True, eq=False)
class Addition:
    """Of two vectors; or a copy of one."""

    terms: Sequence[np.ndarray]
    out: np.ndarray

    def __call__(self) -> None:
        if len(self.terms) == 1:
            self.out[:] = self.terms[0]
        else:
            np.add(self.terms[0], self.terms[1], self.out)


@dataclass(frozen=True, eq=False)
class Wait:
    """Steps that may wait for other ranks."""

    pulse: Pulse
    steps: Steps

    def __call__(self) -> None:
        with self.pulse:
            for step in self.steps:
                step()


class HostSum:
    """Rows in the host's memory, and the steps that add them. Two such sets take turns."""

    def __init__(self, result: np.ndarray, turns: list[tuple[np.ndarray, Steps]]) -> None:
        self.result, self.turns, self.turn = result, (turns[0], turns[-1]), 0

    def rows(self) -> np.ndarray:
        return self.turns[self.turn][0]

    def total(self) -> np.ndarray:
        for step in self.turns[self.turn][1]:
            step()
        self.turn ^= 1
        return self.result


def shard_sum(world: World, shards: int, length: int, ordered: bool = True) -> HostSum:
    """Collective."""
    if world.size == 1 or not ordered:
        return native_sum(world, shards, length)
    if (
        len(world.block) == world.size
        and 4 * len(_of_ranks(world, shards)) * length <= SHARED_LIMIT
    ):
        return shared_sum(world, shards, length)
    return tree_sum(world, shards, length)


def native_sum(world: World, shards: int, length: int) -> HostSum:
    """A rank's own shards by the tree, and the ranks by the library's Allreduce, in its order."""
    own = range(len(world.shards_of(shards)))
    rows = np.zeros((len(own), length), np.float32)
    total = np.zeros(length, np.float32) if shards > 1 else rows[0]
    spare, steps = spare_rows(len(own), min(length, PIECE)), Steps()
    for piece in _pieces(length, PIECE) if shards > 1 else ():
        known = dict(zip(leaves(own), rows[:, piece], strict=True))
        steps += additions(own, known, total[piece], spare)
    return HostSum(
        total, [(rows, [*steps, partial(world.add_native, total)] if world.size > 1 else steps)]
    )


def shared_sum(world: World, shards: int, length: int) -> HostSum:
    """Small vectors on one host: each rank shares its subtrees' sums, and every rank adds them."""
    assert world.shared
    root, own, spare = range(shards), world.shards_of(shards), spare_rows(shards, length)
    nodes, total = _of_ranks(world, shards), np.zeros(length, np.float32)
    rows = np.zeros((len(own), _whole_lines(length)), np.float32)[:, :length]
    meet, turns = Wait(world.pulse, [world.shared.meet]), list[tuple[np.ndarray, Steps]]()
    for copy in np.split(_block_rows(world, 2 * len(nodes), _whole_lines(length))[:, :length], 2):
        slots, steps = dict(zip(nodes, copy, strict=True)), Steps()
        if len(own) == 1:  # it is written in place
            rows = slots[own][None]
        for node in subtrees(root, own) if len(own) > 1 else ():
            steps += additions(node, dict(zip(leaves(own), rows, strict=True)), slots[node], spare)
        turns.append((rows, [*steps, meet, *additions(root, slots, total, spare)]))
    return HostSum(total, turns)


def tree_sum(world: World, shards: int, length: int, nodes: Sequence[range] = ()) -> HostSum:
    """Each rank adds its own shards, each host its ranks', and the hosts exchange the rest.

    `nodes` says what the rows are, if they are sums of this rank's shards already.
    """
    root, own = range(shards), world.shards_of(shards)
    nodes = nodes or leaves(own)
    count = -(-length // PIECE)
    width = _whole_lines(-(-length // count))
    slots, piece_total, joint_steps = _joint_sum(world, shards, width)
    rows, total = np.zeros((len(nodes), length), np.float32), np.zeros(length, np.float32)
    spare, steps = spare_rows(len(own), width), Steps()
    for piece in _pieces(length, width):
        known, out = dict(zip(nodes, rows[:, piece], strict=True)), total[piece]
        for node in subtrees(root, own):
            steps += additions(node, known, slots[node][: len(out)], spare)
        steps += [*joint_steps, Addition([piece_total[: len(out)]], out)]
    return HostSum(total, [(rows, [Wait(world.pulse, steps)])])


def additions(
    node: range, known: Mapping[range, np.ndarray], out: np.ndarray, spare: np.ndarray
) -> Steps:
    """The steps of `fold` for vectors, which leave the node's sum in `out`."""
    if node in known:
        return [Addition([known[node]], out)]
    steps: Steps = []
    terms: list[np.ndarray] = []
    free = [out, *spare[:1, : len(out)]]
    for child in children(node):
        if child in known:
            terms.append(known[child])
        else:
            terms.append(free.pop(0))
            steps += additions(child, known, terms[-1], spare if free else spare[1:])
    return [*steps, Addition(terms, out)]


def spare_rows(shards: int, width: int) -> np.ndarray:
    """Enough for `additions` to hold its partial sums."""
    return np.empty((shards.bit_length(), width), np.float32)


def _of_ranks(world: World, shards: int) -> list[range]:
    """The subtrees of each rank of this block."""
    owned = (world.shards_of(shards, rank) for rank in world.block)
    return [node for theirs in owned for node in subtrees(range(shards), theirs)]


def _joint_sum(
    world: World, shards: int, width: int
) -> tuple[dict[range, np.ndarray], np.ndarray, Steps]:
    """Where the ranks put their subtree sums, where the total appears, and the steps between."""
    root, block, shared = range(shards), world.block, world.shared
    owned = [world.shards_of(shards, rank) for rank in block]
    of_ranks = _of_ranks(world, shards)
    sums = _block_rows(world, len(of_ranks), width)
    slots, steps = dict(zip(of_ranks, sums, strict=True)), Steps()
    if shared:  # every rank of the block adds some of the columns
        of_block = subtrees(root, range(owned[0].start, owned[-1].stop))
        sums, share = _block_rows(world, len(of_block), width), _whole_lines(width / len(block))
        mine = slice(block.index(world.rank) * share, (block.index(world.rank) + 1) * share)
        known, spare = {node: slot[mine] for node, slot in slots.items()}, spare_rows(shards, share)
        for node, out in zip(of_block, sums[:, mine], strict=True):
            steps += additions(node, known, out, spare)
        steps = [shared.meet, *steps, shared.meet]
    if len(block) == world.size:
        return slots, sums[0], steps
    (total,) = _block_rows(world, 1, width)
    if world.rank == block.start:
        starts = [world.shards_of(shards, rank).start for rank in world.block_starts]
        steps += butterfly(world.leaders, [*starts, shards], sums, total)
    return slots, total, [*steps, shared.meet] if shared else steps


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


def _block_rows(world: World, count: int, width: int) -> np.ndarray:
    """Zeros that all ranks of the block see. Collective."""
    if not world.shared:
        return np.zeros((count, width), np.float32)
    return world.shared.allocate(4 * count * width).view(np.float32).reshape(count, width)


def _whole_lines(floats: float) -> int:
    return int(-(-floats // _LINE)) * _LINE


def _pieces(length: int, width: int) -> list[slice]:
    return [slice(start, start + width) for start in range(0, length, width)]
