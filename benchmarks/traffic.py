"""Count the messages of a gradient sum on real ranks, and predict its time on a cluster.

mpirun -n 64 python -m benchmarks.traffic
"""

import math
from typing import Any

import numpy as np
from mpi4py import MPI

from ppo_mpi.parallel.sums import PIECE, SPLIT_ABOVE, butterfly, shard_sum
from ppo_mpi.parallel.world import World, subtrees

# Two 64 × 64 MLPs, two 209 × 209 ones, and the Nature CNN.
SIZES = 9_155, 90_483, 1_686_000
# Assumed: seconds for a message, and bytes a second.
ALPHA, BETA = 2e-6, 10e9


class Counting(MPI.Intracomm):
    """Notes the bytes of each message sent, and pretends that hosts have `per_host` ranks."""

    sent: list[int]
    per_host: int

    def Split(self, color: int = 0, key: int = 0) -> Any:
        return Counting(super().Split(color, key))

    def Split_type(self, split_type: int, key: int = 0) -> Any:
        return self.Split(self.rank // Counting.per_host, key)

    def Send(self, data: np.ndarray, *rest: Any) -> None:
        Counting.sent.append(data.nbytes)
        super().Send(data, *rest)

    def Sendrecv(self, data: np.ndarray, *rest: Any) -> None:
        Counting.sent.append(data.nbytes)
        super().Sendrecv(data, *rest)


def counted(comm: Any, per_host: int) -> list[str]:
    """What the first host, which is the busiest, sends in one sum with a shard on each rank."""
    Counting.per_host, world, cells = per_host, World(Counting(comm)), []
    with world.sharing_memory():
        for size in SIZES:
            Counting.sent = []
            shard_sum(world, comm.size, size).total()
            messages, volume = formula(comm.size // per_host, size)
            found = f"{len(Counting.sent)}, {sum(Counting.sent) / 1e3:,.0f} kB"
            cells.append(f"{found} ({messages}, {volume / 1e3:,.0f} kB)")
    return cells


def formula(hosts: int, size: int) -> tuple[int, float]:
    """Messages and bytes, for a power of two of hosts."""
    pieces, rounds = math.ceil(size / PIECE), int(math.log2(hosts))
    splits = min(rounds, max(0, math.ceil(math.log2(size / pieces / SPLIT_ABOVE))))
    volume = 4 * size * (2 - (2 - rounds + splits) / 2**splits)
    return pieces * (rounds + splits), volume


def predicted(ranks: int, shards: int, per_host: int, size: int) -> float:
    """Seconds, from the messages that the slowest host would send or await."""
    starts = [rank * shards // ranks for rank in range(0, ranks, per_host)] + [shards]
    slowest = 0.0
    for host in range(len(starts) - 1):
        wire = _Wire(host)
        nodes = subtrees(range(shards), range(starts[host], starts[host + 1]))
        sums, total = np.zeros((len(nodes), size), np.float32), np.zeros(size, np.float32)
        with np.errstate(all="ignore"):
            for step in butterfly(wire, starts, sums, total):
                step()
        slowest = max(slowest, wire.seconds)
    # On a host there are three waits, and the vector is written, added and read.
    return slowest + (per_host > 1) * 3 * (ALPHA + 4 * size / BETA)


class _Wire:
    def __init__(self, rank: int) -> None:
        self.rank, self.seconds = rank, 0.0

    def Sendrecv(self, *arguments: Any) -> None:
        self.seconds += ALPHA + max(getattr(item, "nbytes", 0) for item in arguments) / BETA

    Send = Recv = Sendrecv


def main() -> None:
    everyone = World(MPI.COMM_WORLD)
    say = print if everyone.is_root else lambda *line: None
    say("Messages and bytes that a host sends: counted (by the formula)")
    say("| Ranks | Hosts |", " | ".join(f"{size:,} parameters" for size in SIZES), "|")
    with everyone.sharing_memory():
        for ranks in (2**k for k in range(1, everyone.size.bit_length())):
            comm = MPI.COMM_WORLD.Split(0 if everyone.rank < ranks else MPI.UNDEFINED)
            for per_host in (1, 8)[: 1 + (ranks > 8)] if comm else ():
                say(f"| {ranks} | {ranks // per_host} |", " | ".join(counted(comm, per_host)), "|")
            everyone.allgather(None)  # the others sleep here
    if everyone.is_root:
        say("\n| Ranks | Shards | Ordered, 1 rank a host | Ordered, 32 ranks a host | Native |")
        for ranks, shards in (8, 8), (64, 64), (256, 256), (1024, 1024), (1000, 1024):
            native = 2 * ALPHA * math.ceil(math.log2(ranks)) + 8 * SIZES[0] / BETA
            times = [predicted(ranks, shards, per_host, SIZES[0]) for per_host in (1, 32)]
            cells = (f"{seconds * 1e6:.0f} µs" for seconds in (*times, native))
            say(f"| {ranks:,} | {shards:,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
