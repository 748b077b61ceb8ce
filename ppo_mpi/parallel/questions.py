"""Rank 0 asks other ranks, each apart, so that it need not hold all of their answers at once."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ppo_mpi.parallel.world import Pulse, World

Answer = Callable[[Any], Any]
# Takes some ranks and a question, and returns their answers. Both may be of any size.
Ask = Callable[[Sequence[int], Any], list[Any]]
_QUESTION, _ANSWER = 3, 4


class NoAnswer(Exception):
    """Names the rank."""


class Questions:
    def __init__(self, comm: Any, pulse: Pulse, patience: float = math.inf) -> None:
        """`comm` is private, or None. `patience` is how long rank 0 waits for each answer."""
        self._comm, self._pulse, self._patience = comm, pulse, patience
        if comm:
            from mpi4py.util import pkl5

            self._comm = pkl5.Intracomm(comm)

    def session(self, answer: Answer, conduct: Callable[[Ask], None]) -> None:
        """Collective. Rank 0 runs `conduct`, and every rank answers until that is over."""
        if self._comm and self._comm.rank:
            return self.serve(answer)
        try:
            conduct(self.asker(answer))
        finally:
            for rank in range(1, self._comm.size) if self._comm else ():
                self._comm.send(None, rank, _QUESTION)

    def asker(self, answer: Answer) -> Ask:
        """For rank 0, which answers itself with `answer`."""

        def ask(ranks: Sequence[int], question: Any) -> list[Any]:
            for rank in filter(None, ranks):
                if not self._comm:
                    raise NoAnswer(rank)
                with self._pulse:
                    self._comm.send(question, rank, _QUESTION)
            return [self._receive(rank, _ANSWER) if rank else answer(question) for rank in ranks]

        return ask

    def is_asked(self) -> bool:
        return bool(self._comm and self._comm.Iprobe(0, _QUESTION))

    def serve(self, answer: Answer) -> None:
        while (question := self._receive(0, _QUESTION)) is not None:
            reply = answer(question)
            with self._pulse:
                self._comm.send(reply, 0, _ANSWER)

    def _receive(self, rank: int, tag: int) -> Any:
        deadline = time.monotonic() + (self._patience if rank else math.inf)
        with self._pulse:
            # MPI's own wait would spin, and take a core from the rank that is at work.
            while not self._comm.Iprobe(rank, tag):
                if time.monotonic() > deadline:
                    raise NoAnswer(rank)
                time.sleep(5e-4)
            return self._comm.recv(source=rank, tag=tag)


@contextmanager
def questions_of(world: World) -> Iterator[Questions]:
    """Collective."""
    comm = world.comm.Dup() if world.size > 1 else None
    try:
        yield Questions(comm, world.pulse)
    finally:
        if comm:
            comm.Free()
