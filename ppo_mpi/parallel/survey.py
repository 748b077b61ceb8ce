"""Facts about the MPI library, and a timed reduction, for the doctor command."""

import json
import statistics
import time
from typing import NamedTuple

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.sums import shard_sum
from ppo_mpi.parallel.world import World

# The gradient of two 64 × 64 networks.
FLOATS = 9_000
_REPEATS = 30


class Library(NamedTuple):
    name: str
    allows_threads: bool


class Reduction(NamedTuple):
    ranks: int
    is_right: bool
    ordered_seconds: float
    native_seconds: float


def library() -> Library:
    """The library that mpi4py loads. Raises UsageError, with the cause, if there is none."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(str(error).partition("\n")[0]) from None
    name = " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())
    return Library(name, MPI.Query_thread() == MPI.THREAD_MULTIPLE)


def hosts_and_blocks(world: World) -> tuple[int, int]:
    """Collective."""
    with world.sharing_memory():
        firsts = int(world.host_rank == 0), int(world.rank == world.block.start)
        return world.reduce(firsts[0], sum), world.reduce(firsts[1], sum)


def timed_reduction(world: World) -> Reduction:
    """Collective. The median time of the trainer's own two sums, with one shard a rank."""
    with world.sharing_memory():
        (right, ordered), (also_right, native) = (_timed(world, kind) for kind in (True, False))
        return Reduction(world.size, world.reduce(right and also_right, all), ordered, native)


def _timed(world: World, ordered: bool) -> tuple[bool, float]:
    adder, right, times = shard_sum(world, world.size, FLOATS, ordered), True, []
    for repeat in range(_REPEATS):
        adder.rows()[0][:] = world.rank + repeat
        start = time.perf_counter()
        total = adder.total()
        times.append(time.perf_counter() - start)
        right &= bool((total == sum(range(repeat, repeat + world.size))).all())
    return right, statistics.median(times)


def _trial() -> None:
    """What the doctor starts under mpirun. A launcher of another library gives worlds of 1."""
    from mpi4py import MPI

    world = World(MPI.COMM_WORLD)
    reduction = timed_reduction(world)
    if world.is_root:
        print(json.dumps(reduction) + "\n", end="", flush=True)  # one write: ranks share the pipe


if __name__ == "__main__":
    _trial()
