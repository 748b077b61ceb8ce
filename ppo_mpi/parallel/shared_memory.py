"""How the ranks of one host meet without messages."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

LINE = 128  # bytes; a flag has a cache line to itself
_NOTE_BYTES = 1 << 15
_YIELDS_BEFORE_SLEEP = 2000


class SharedMemory:
    """Memory that the ranks of one host share: an allgather with no message and a yielding wait.

    MPI libraries spin while they wait, which starves the other ranks when they outnumber the cores.
    Every buffer comes twice. Turns alternate between the copies, so that a rank can write the
    next turn while a slower one still reads the last, and one wait a turn is enough.
    """

    def __init__(self, comm: Any) -> None:
        self._comm, self._rank, self._size = comm, comm.rank, comm.size
        self._windows: list[Any] = []
        # How often each rank has come to `meet`.
        flags = self.allocate(self._size * LINE)
        self._flags, self.flags_address = flags.data.cast("q"), flags.ctypes.data
        self._places = [rank * LINE // 8 for rank in range(self._size)]
        notes = self.allocate(2 * self._size * _NOTE_BYTES).reshape(2, self._size, _NOTE_BYTES)
        self._notes = [[note.data for note in copy] for copy in notes]
        self._fence = self._windows[0].Sync
        self._turn = 0

    @classmethod
    def open(cls, comm: Any) -> "SharedMemory | None":
        """Collective. None on every rank if the library has no shared windows.

        Open MPI has none where a site has chosen its one-sided component for the network.
        """
        from mpi4py import MPI

        try:
            window = MPI.Win.Allocate_shared(LINE, 1, comm=comm)
        except (MPI.Exception, NotImplementedError):
            window = None
        try:
            works = window is not None and len(window.Shared_query(0)[0]) >= LINE
        except MPI.Exception:
            works = False
        all_opened, all_work = map(all, zip(*comm.allgather((bool(window), works)), strict=True))
        if window and all_opened:  # freeing is collective too
            window.Free()
        return cls(comm) if all_work else None

    def allocate(self, size: int) -> np.ndarray:
        """Zeroed bytes that all ranks see. Collective."""
        from mpi4py import MPI

        window = MPI.Win.Allocate_shared(size + LINE if self._rank == 0 else 0, 1, comm=self._comm)
        window.Lock_all(MPI.MODE_NOCHECK)
        self._windows.append(window)
        buffer: Any = window.Shared_query(0)[0]
        memory = np.frombuffer(buffer, dtype=np.uint8)
        start = self._comm.bcast(-memory.ctypes.data % LINE)
        if self._rank == 0:
            memory[:] = 0
        window.Sync()
        self._comm.Barrier()
        return memory[start : start + size]

    def meet(self) -> None:
        """A barrier, after which each rank sees what the others wrote before it."""
        self._fence()
        self._flags[self._places[self._rank]] += 1
        self.wait()

    def wait(self) -> None:
        """For the others, once this rank has arrived."""
        flags, tries = self._flags, 0
        arrivals = flags[self._places[self._rank]]
        for place in self._places:
            while flags[place] < arrivals:
                tries += 1
                if tries < _YIELDS_BEFORE_SLEEP:
                    os.sched_yield()
                else:
                    # Another rank may be waiting on a message that only a call to MPI moves on.
                    self._comm.Iprobe()
                    time.sleep(1e-4 if tries < 2 * _YIELDS_BEFORE_SLEEP else 2e-3)
        self._fence()

    def exchange(self, note: bytes) -> Sequence[bytes | memoryview]:
        """Every rank's note, valid until the next call."""
        self._turn ^= 1
        notes = self._notes[self._turn]
        notes[self._rank][:8] = len(note).to_bytes(8, "little")
        if len(note) <= _NOTE_BYTES - 8:
            notes[self._rank][8 : 8 + len(note)] = note
        self.meet()
        ends = [8 + int.from_bytes(other[:8], "little") for other in notes]
        if max(ends) > _NOTE_BYTES:
            return self._comm.allgather(note)
        return [other[8:end] for other, end in zip(notes, ends, strict=True)]

    def close(self) -> None:
        """Collective. Nothing from `allocate` may be touched afterwards."""
        for window in self._windows:
            window.Unlock_all()
            window.Free()
