"""How the kernels of one host's ranks wait for each other, and call Python."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ppo_mpi.kernels.compiler import Kernel, inlined
from ppo_mpi.kernels.matrix import Scalars
from ppo_mpi.kernels.pointers import WORD, address_of, observe, publish, python_raises, words
from ppo_mpi.kernels.tape import Matrix, Tape
from ppo_mpi.parallel.shared_memory import LINE
from ppo_mpi.parallel.world import World

_yield: Any = types.ExternalFunction("sched_yield", types.intc())
_read_clock: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, WORD))
# Python takes over a wait of so many nanoseconds: it sleeps, and tells the watchdog why.
_LONG_WAIT = 20_000_000


class _Words(NamedTuple):
    rank: int
    ranks: int
    flags: int
    clock: int
    wait: int
    # These change.
    waited: int
    # Once Python has raised, no rank is waited for, so what is computed must not be used.
    has_raised: int
    seconds: int
    nanoseconds: int


M: Any = _Words._make(range(len(_Words._fields)))


class Meeting:
    """Of the ranks that share memory. Its kernels keep count with `SharedMemory.meet`."""

    def __init__(self, world: World) -> None:
        self.shared, self.pulse = world.shared, world.pulse
        self.rank, self.ranks = world.block.index(world.rank), len(world.block)
        self._long_wait = self._wait
        flags = self.shared.flags_address if self.shared else 0
        fixed = self.rank, self.ranks, flags, time.CLOCK_MONOTONIC, id(self._long_wait)
        self._words = np.array([*fixed, *[0] * (len(M) - len(fixed))], np.int64)
        self.address, self.place = self._words.ctypes.data, Matrix(self._words, 0, 0)

    @staticmethod
    def compile() -> list[int]:
        return [meet.address, _in_python.address]

    def add_call(self, tape: Tape, function: Callable[[], object]) -> None:
        tape.call(_in_python, self.place, tape.python(function))

    def meet(self) -> None:
        """From Python."""
        assert self.shared
        with self.pulse:
            self.shared.meet()

    def report(self) -> None:
        """Tell the pulse of the waits since the last report."""
        self.pulse.seconds_waited += self._words.item(M.waited) / 1e9
        self._words[M.waited] = 0

    def _wait(self) -> None:
        assert self.shared
        with self.pulse:
            self.shared.wait()


@inlined
def now(meeting: int) -> int:
    own = words(meeting, 0)
    _read_clock(own[M.clock], meeting + 8 * M.seconds)
    return own[M.seconds] * 1_000_000_000 + own[M.nanoseconds]


@Kernel
def _in_python(rows: int, place: Scalars, function: Scalars) -> None:
    own = words(address_of(place), 0)
    own[M.has_raised] |= python_raises(words(address_of(function), 0)[0])


@Kernel
def meet(rows: int, place: Scalars) -> None:
    """SharedMemory.meet."""
    address = address_of(place)
    own = words(address, 0)
    if own[M.has_raised]:
        return
    began, flag = now(address), own[M.flags] + LINE * own[M.rank]
    arrivals, waited = observe(flag) + 1, 0
    publish(flag, arrivals)
    for rank in range(own[M.ranks]):
        while observe(own[M.flags] + LINE * rank) < arrivals and waited < _LONG_WAIT:
            _yield()
            waited = now(address) - began
    own[M.waited] += waited
    if waited >= _LONG_WAIT:
        own[M.has_raised] = python_raises(own[M.wait])
