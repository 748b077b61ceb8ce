"""Sum one float32 vector from every shard, with the same result on every rank."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ppo_mpi.parallel.world import World

# Up to this many bytes over all shards, one collective that moves everything beats two lean ones.
GATHER_LIMIT = 1 << 20


class ShardSum(Protocol):
    def rows(self) -> Sequence[Any]:
        """One vector for each of this rank's shards, to fill before `total`."""

    def total(self) -> Any:
        """The sum over all shards, valid until the next call. The rows keep their contents."""


def shard_sum(world: World, shards: int, length: int, ordered: bool = True) -> ShardSum:
    """Collective."""
    if world.size == 1 or not ordered:
        return NativeSum(world, shards, length)
    if 4 * shards * length > GATHER_LIMIT:
        return SlicedSum(world, shards, length)
    return SharedSum(world, shards, length) if world.shared else GatheredSum(world, shards, length)


def add_in_order(rows: Sequence[np.ndarray] | np.ndarray, out: np.ndarray) -> np.ndarray:
    # Float addition is not associative: shard order keeps the sum the same on any rank count.
    if len(rows) == 1:
        out[:] = rows[0]
        return out
    np.add(rows[0], rows[1], out)
    for row in rows[2:]:
        np.add(out, row, out)
    return out


class NativeSum:
    """The library's Allreduce, whose order depends on the rank count."""

    def __init__(self, world: World, shards: int, length: int) -> None:
        self._world = world
        self._rows = list(np.zeros((len(world.shards_of(shards)), length), np.float32))
        self._total = np.zeros(length, np.float32)

    def rows(self) -> Sequence[np.ndarray]:
        return self._rows

    def total(self) -> np.ndarray:
        self._world.pulse.beats += 1
        self._world.add_native(add_in_order(self._rows, self._total))
        return self._total


class SharedSum:
    """Small vectors on one host: shards write into shared memory, and every rank adds them."""

    def __init__(self, world: World, shards: int, length: int) -> None:
        assert world.shared
        self._meet, self._pulse = world.shared.meet, world.pulse
        padded = -(-length // 32) * 32  # no two ranks write one cache line
        memory = world.shared.allocate(2 * shards * padded * 4).view(np.float32)
        self._copies = [list(copy) for copy in memory.reshape(2, shards, padded)[..., :length]]
        self._mine = [[copy[shard] for shard in world.shards_of(shards)] for copy in self._copies]
        self._total = np.zeros(length, np.float32)
        self._turn = 0

    def rows(self) -> Sequence[np.ndarray]:
        return self._mine[self._turn]

    def total(self) -> np.ndarray:
        with self._pulse:
            self._meet()
        rows, self._turn = self._copies[self._turn], self._turn ^ 1
        return add_in_order(rows, self._total)


class GatheredSum:
    """Small vectors across hosts: one Allgatherv, and every rank adds them."""

    def __init__(self, world: World, shards: int, length: int) -> None:
        self._world = world
        self._counts = [len(world.shards_of(shards, rank)) * length for rank in range(world.size)]
        self._mine = np.zeros((len(world.shards_of(shards)), length), np.float32)
        self._all = np.zeros((shards, length), np.float32)
        self._total = np.zeros(length, np.float32)

    def rows(self) -> Sequence[np.ndarray]:
        return list(self._mine)

    def total(self) -> np.ndarray:
        with self._world.pulse:
            self._world.comm.Allgatherv(self._mine, [self._all, self._counts])
        return add_in_order(self._all, self._total)


class SlicedSum:
    """Large vectors: each rank adds one slice of every shard's vector, then shares its slice.

    A rank sends and holds one vector for each of its own shards, plus the total, whatever the
    number of ranks.
    """

    def __init__(self, world: World, shards: int, length: int) -> None:
        self._world, self._length = world, length
        width = -(-length // world.size)
        owned = [world.shards_of(shards, rank) for rank in range(world.size)]
        self._mine = np.zeros((len(owned[world.rank]), world.size * width), np.float32)
        self._slices = np.zeros((shards, width), np.float32)
        self._own_total = np.zeros(width, np.float32)
        self._total = np.zeros(world.size * width, np.float32)
        # In round k every rank sends the slices of its k-th shard, if it has one.
        self._rounds = []
        for k in range(max(map(len, owned))):
            sent = self._mine[k] if k < len(self._mine) else self._total[:0]
            counts = [width * (k < len(theirs)) for theirs in owned]
            places = [width * theirs[min(k, len(theirs) - 1)] for theirs in owned]
            self._rounds.append(
                ([sent, [len(sent) // world.size] * world.size], [self._slices, (counts, places)])
            )

    def rows(self) -> Sequence[np.ndarray]:
        return list(self._mine[:, : self._length])

    def total(self) -> np.ndarray:
        world = self._world
        with world.pulse:
            if world.shared:
                world.shared.meet()  # wait for slow ranks here, not in MPI's spin
            for sent, received in self._rounds:
                world.comm.Alltoallv(sent, received)
            world.comm.Allgather(add_in_order(self._slices, self._own_total), self._total)
        return self._total[: self._length]
