"""The ranks of a job, and the few collectives that everything else is built on."""

import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.process import available_cores, launcher_size, maybe_several_ranks
from ppo_mpi.parallel.shared_memory import SharedMemory

T = TypeVar("T")
# Up to this many ranks, one allgather is quicker than merging on the way to one rank and back.
FEW_RANKS = 8
_MERGE_TAG, _TURN_TAG = 1000, 1001


@cache
def children(node: range) -> tuple[range, range]:
    """The first has the largest power of two that leaves something for the second."""
    first = 1 << (len(node) - 1).bit_length() - 1
    return node[:first], node[first:]


@cache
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


@cache
def _pairings(node: range, parts: tuple[range, ...]) -> list[list[int]]:
    """The merges of `fold`, as places in a list that their results join.

    The list begins with the subtrees of each of `parts`; or without those, with the leaves.
    """
    nodes = [found for part in parts for found in subtrees(node, part)] if parts else leaves(node)
    pairs: list[list[int]] = []

    def note(pair: list[int]) -> int:
        pairs.append(pair)
        return len(nodes) + len(pairs) - 1

    fold(node, {known: place for place, known in enumerate(nodes)}, note)
    return pairs


def _paired(items: list[T], pairings: list[list[int]], merge: Callable[[list[T]], T]) -> T:
    for first, second in pairings:
        items.append(merge([items[first], items[second]]))
    return items[-1]


class Pulse:
    """Whether this rank makes progress. As a context, it marks a wait on other ranks."""

    def __init__(self) -> None:
        self.beats = 0
        self.waiting = False
        self.seconds_waited = 0.0
        # What this rank is at, for the report of a failure.
        self.stage: str | None = None
        self._since = 0.0

    def __enter__(self) -> None:
        self.waiting = True
        self._since = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds_waited += time.perf_counter() - self._since
        self.beats += 1
        self.waiting = False


class World:
    """With one rank, no method touches MPI, so a plain process needs no MPI library."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = _default_comm() if comm is None else comm
        self.rank: int = self.comm.Get_rank() if self.comm else 0
        self.size: int = self.comm.Get_size() if self.comm else 1
        self.is_root = self.rank == 0
        self.pulse = Pulse()
        self.host_rank, self.host_size = 0, 1
        self._share_nothing()

    @contextmanager
    def sharing_memory(self) -> Iterator[None]:
        """Let the consecutive ranks of each host, a block, combine in shared memory. Collective.

        A block whose library gives it no shared memory falls apart into blocks of one rank.
        """
        with ExitStack() as undo:
            if self.size > 1:
                self._form_blocks(undo)
            yield

    @property
    def leaders(self) -> Any:
        """On the first rank of a block, a communicator of such ranks that is ours alone."""
        return _private_copy(self.comm) if self._leaders is None else self._leaders

    def shards_of(self, shards: int, rank: int | None = None) -> range:
        """A rank's shards. They are consecutive, so rank order is shard order."""
        rank = self.rank if rank is None else rank
        return range(rank * shards // self.size, (rank + 1) * shards // self.size)

    def allgather(self, item: T) -> list[T]:
        if self.size == 1:
            self.pulse.beats += 1
            return [item]
        with self.pulse:
            if self.shared and len(self.block) == self.size:
                return [pickle.loads(note) for note in self.shared.exchange(_pickled(item))]
            return self.comm.allgather(item)

    def allgather_shards(self, items: list[T]) -> list[T]:
        """One item from each of this rank's shards in; one from every shard out, in order."""
        return [item for part in self.allgather(items) for item in part]

    def reduce(self, item: T, merge: Callable[[list[T]], T]) -> T:
        """All ranks' items as one, on every rank. No rank of a large job hears from all others.

        `merge` turns the items of consecutive ranks into one such item. How they are grouped
        depends on the job, so floats that must repeat bit for bit belong in `reduce_shards`.
        """
        if self.size <= FEW_RANKS:
            return merge(self.allgather(item))
        with self.pulse:
            notes = self.shared.exchange(_pickled(item)) if self.shared else None
            leads = self.rank == self.block.start
            if leads:
                item = merge([pickle.loads(note) for note in notes] if notes else [item])
                item = _merged_in_order(self.leaders, item, merge)
            if self.shared:
                return pickle.loads(self.shared.exchange(_pickled(item) if leads else b"")[0])
            return item

    def reduce_shards(self, items: list[T], shards: int, merge: Callable[[list[T]], T]) -> T:
        """An item from each of this rank's shards in; all shards', merged by the tree, out."""
        root, own = range(shards), self.shards_of(shards)
        if self.size == 1:
            self.pulse.beats += 1
            return _paired(list(items), _pairings(root, ()), merge)
        nodes = subtrees(root, own)
        sums = [
            _paired(
                items[node.start - own.start : node.stop - own.start], _pairings(node, ()), merge
            )
            for node in nodes
        ]
        if self.size <= FEW_RANKS:
            parts = tuple(self.shards_of(shards, rank) for rank in range(self.size))
            return _paired(self.allgather_shards(sums), _pairings(root, parts), merge)

        def join(parts: list[dict[range, T]]) -> dict[range, T]:
            known = {node: item for part in parts for node, item in part.items()}
            span = range(next(iter(known)).start, next(reversed(known)).stop)
            return {node: fold(node, known, merge) for node in subtrees(root, span)}

        return self.reduce(dict(zip(nodes, sums, strict=True)), join)[root]

    def broadcast(self, item: T) -> T:
        """Rank 0's item, of any size."""
        if self.size == 1:
            return item
        # Plain pickled messages stop at 2 GiB; these do not.
        from mpi4py.util import pkl5

        with self.pulse:
            if self.shared:
                self.shared.meet()  # wait for slow ranks here, not in MPI's spin
            return pkl5.Intracomm(self.comm).bcast(item)

    @contextmanager
    def gathering(self, item: T) -> Iterator[Iterator[T]]:
        """Rank 0 gets the ranks' items, each as it asks for it, so they need not fit at once."""
        comm = self._for_large_items()
        if not self.is_root:
            sending = comm.issend(item, 0, _TURN_TAG)
            self._sleep_until(lambda: sending.test()[0])
            yield iter(())
            return
        others = (self._receive(comm, rank) for rank in range(1, self.size))
        try:
            yield chain([item], others)
        finally:
            deque(others, 0)  # no rank may be left waiting

    def deal(self, item_for: Callable[[int], T]) -> T:
        """Rank 0 makes each rank's item and sends it, one at a time."""
        comm = self._for_large_items()
        if not self.is_root:
            return self._receive(comm, 0)
        for rank in range(1, self.size):
            item = item_for(rank)
            with self.pulse:
                comm.send(item, rank, _TURN_TAG)
            del item
        return item_for(0)

    def add_native(self, vector: np.ndarray) -> None:
        """Sum in place, in whatever order the library likes."""
        if self.size == 1:
            self.pulse.beats += 1
            return
        from mpi4py import MPI

        with self.pulse:
            self.comm.Allreduce(MPI.IN_PLACE, vector)

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises UsageError on any, all raise the first one."""
        if self.size == 1:
            return action()
        problem = None
        try:
            result = action()
        except UsageError as error:
            problem = str(error)
        if message := self.reduce(problem, lambda problems: next(filter(None, problems), None)):
            raise AgreedUsageError(message)
        return result

    def on_root(self, action: Callable[[], T]) -> T | None:
        """Run `action` on rank 0 alone. If it raises UsageError, all ranks do."""
        return self.together(action if self.is_root else lambda: None)

    def from_root(self, action: Callable[[], T]) -> T:
        """As `on_root`, and every rank gets the result."""
        return cast(T, self.broadcast(self.on_root(action)))

    def abort(self, status: int) -> NoReturn:
        """End every rank now."""
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        if self.size > 1:
            # The launcher drops output that is still in its pipes when the abort arrives.
            time.sleep(0.2)
            self.comm.Abort(status)
        os._exit(status)

    def _for_large_items(self) -> Any:
        if self.size == 1:
            return None
        from mpi4py.util import pkl5

        with self.pulse:
            return pkl5.Intracomm(_private_copy(self.comm))

    def _receive(self, comm: Any, rank: int) -> Any:
        self._sleep_until(lambda: comm.Iprobe(rank, _TURN_TAG))
        with self.pulse:
            return comm.recv(source=rank, tag=_TURN_TAG)

    def _sleep_until(self, is_done: Callable[[], bool]) -> None:
        # MPI's own wait would spin, and take a core from the rank that is at work.
        with self.pulse:
            while not is_done():
                time.sleep(2e-4)

    def _share_nothing(self) -> None:
        self.shared: SharedMemory | None = None
        self.block = range(self.rank, self.rank + 1)
        # The first rank of every block. Only those ranks know it.
        self.block_starts: Sequence[int] = range(self.size)
        self._leaders: Any = None

    def _form_blocks(self, undo: ExitStack) -> None:
        from mpi4py import MPI

        undo.callback(self._share_nothing)
        host = self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.host_rank, self.host_size = host.rank, host.size
        # The two ranks grow in step for as long as no other host's rank comes between.
        block = host.Split(self.rank - host.rank, self.rank)
        host.Free()
        undo.callback(block.Free)
        self.shared = SharedMemory.open(block) if block.size > 1 else None
        if self.shared:
            undo.callback(self.shared.close)
            self.block = range(self.rank - block.rank, self.rank - block.rank + block.size)
        leads = self.rank == self.block.start
        self._leaders = self.comm.Split(0 if leads else MPI.UNDEFINED, self.rank)
        if leads:
            undo.callback(self._leaders.Free)
            self.block_starts = self._leaders.allgather(self.rank)


class AgreedUsageError(UsageError):
    """A UsageError that every rank raises at the same point, so that none is left waiting."""


def _merged_in_order(comm: Any, item: T, merge: Callable[[list[T]], T]) -> T:
    """mpi4py's allreduce also calls `merge` for ranks that are not consecutive, and drops that."""
    distance = 1
    while distance < comm.size and not comm.rank & distance:
        if comm.rank + distance < comm.size:
            item = merge([item, comm.recv(source=comm.rank + distance, tag=_MERGE_TAG)])
        distance *= 2
    if comm.rank:
        comm.send(item, comm.rank - distance, _MERGE_TAG)
    return comm.bcast(item)


def _pickled(item: object) -> bytes:
    return pickle.dumps(item, protocol=5)


def _private_copy(comm: Any) -> Any:
    """Collective the first time. Our messages must not match a receive that the user has posted."""
    if comm.Get_attr(_copy_key()) is None:
        comm.Set_attr(_copy_key(), comm.Dup())
    return comm.Get_attr(_copy_key())


@cache
def _copy_key() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, copy: copy.Free())


def _default_comm() -> Any:
    if not maybe_several_ranks() and "mpi4py.MPI" not in sys.modules:
        return None
    if int(os.environ.get("MPI_LOCALNRANKS", 0)) > available_cores():
        # MPICH then sleeps in its waits, and leaves the cores to the ranks that it waits for.
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            "A launcher started several processes, but mpi4py finds no MPI library "
            f"({str(error).splitlines()[0]}). Load your cluster's MPI module, or install the "
            'mpich extra (`pip install ".[mpich]"`) and use its mpirun.'
        ) from None
    launched = launcher_size()
    if launched and launched[1] > 1 and MPI.COMM_WORLD.size == 1:
        library = " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())
        raise UsageError(
            f"The launcher started {launched[1]} processes ({launched[0]}), but each finds a world "
            f"of 1: it belongs to another MPI library than the one mpi4py loaded ({library}). "
            "Use that library's mpirun, or set MPI4PY_LIBMPI to the launcher's library."
        )
    return MPI.COMM_WORLD
