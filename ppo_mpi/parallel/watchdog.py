"""End the whole job, with one report, when any rank fails, is stuck, or falls silent.

Each rank has a thread with a communicator of its own. Failures go to rank 0's thread, which
reports the first and aborts. The threads also form a ring and tell their neighbour that they are
alive, which catches a rank that is frozen or cut off and so cannot report itself.
"""

import atexit
import faulthandler
import os
import stat
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, ClassVar, NoReturn

from ppo_mpi.base.messages import inert
from ppo_mpi.base.secrets import hidden
from ppo_mpi.errors import UsageError, WriteError, spelled, worded
from ppo_mpi.parallel.process import CLOSED_IN_FORKS
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.world import AgreedUsageError, World

DEFAULT_TIMEOUT = 1800.0
INTERRUPTED = 130
_TICK = 0.2
_GRACE = 4.0
# After a failure, rank 0 has this long to report it.
_PATIENCE = 30.0
_LONGEST_TIMER = 1e9
_FAILURE, _ALIVE = 1, 2
_STDERR = 2
# It has the rank's connection to the launcher as its output, and sends what MPI_Abort sends. The
# first pause lets a launcher that is ending the job end the shell too; the second lets it print.
_SENTINEL = """trap '' INT TERM USR1 USR2 HUP
read -r line || { sleep 0.3; echo "$1" >&2; sleep 0.2; echo cmd=abort exitcode=1; }"""


@dataclass(frozen=True)
class Failure:
    rank: int
    # What the rank did, such as "is stuck".
    text: str
    stack: str = ""
    status: int = 1
    # Whatever the exception carried for the run folder, as its `evidence` attribute.
    evidence: Any = None
    # False where a debugger would find nothing: an interrupt, or a file that cannot be written.
    is_a_fault: bool = True
    # What the rank was at, as its `Pulse` says.
    stage: str | None = None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        evidence = getattr(error, "evidence", None)
        # A loop over epochs lets GeneratorExit through only after a second INT.
        if isinstance(error, (KeyboardInterrupt, GeneratorExit)):
            text = "was interrupted again, and stops at once."
            return cls(rank, text, status=INTERRUPTED, is_a_fault=False)
        if isinstance(error, (WriteError, AgreedUsageError)):
            return cls(rank, f"failed: {error}", is_a_fault=False)
        if isinstance(error, UsageError):
            return cls(rank, f"failed: {error}", status=2, evidence=evidence)
        stack = hidden("".join(traceback.format_exception(error)))
        text = hidden(f"failed: {type(error).__name__}: {error}")
        return cls(rank, text, stack, evidence=evidence)


def end_job_if_script_fails(world: World) -> None:
    """Outside a run too, an uncaught exception on one rank would leave the others waiting."""
    if world.size > 1:
        atexit.unregister(_abort_after_exception)
        atexit.register(_abort_after_exception)


def _abort_after_exception() -> None:
    # The interpreter sets this as it prints an uncaught exception; so does an interactive session.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        from mpi4py.run import set_abort_status

        time.sleep(_TICK)  # the launcher drops output that is still in its pipes
        set_abort_status(1)


class Watchdog:
    # In a rank that a caller started, this takes a failure in place of the terminal.
    hand_over: ClassVar[Callable[[Failure], None] | None] = None

    def __init__(self, world: World, report: Callable[[Failure], None] | None = None) -> None:
        """`report` runs on rank 0, once, after the failure is printed."""
        self.timeout: float | None = None
        self._world, self._report = world, report
        self._comm: Any = None
        self._sent: list[Any] = []
        self._neighbour_left = False
        self._closing, self._ending = threading.Event(), threading.Lock()
        self._watched = threading.get_ident()

    @contextmanager
    def watching(self, timeout: float | None) -> Iterator[None]:
        """Collective. It is also `guarding`."""
        self.timeout, self._watched = timeout, threading.get_ident()
        if self._world.size > 1:
            from mpi4py import MPI

            if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._comm = self._world.comm.Dup()
        thread = threading.Thread(target=self._watch, name="ppo_mpi watchdog", daemon=True)
        if timeout:
            thread.start()
        had_handler = faulthandler.is_enabled()
        if not had_handler:
            faulthandler.enable(_STDERR)
        try:
            with self.guarding():
                yield
            self._world.reduce(True, all)  # keep listening until no rank can fail any more
        finally:
            self._closing.set()
            if timeout:
                thread.join()
                faulthandler.cancel_dump_traceback_later()
            if not had_handler:
                faulthandler.disable()
            if self._comm:
                self._leave_ring()

    def set_timeout(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._arm_stack_dump()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """An exception ends the job, unless every rank raises it: then it goes on to the caller."""
        try:
            yield
        except BaseException as error:
            failure = Failure.of(error, self._world.rank)
            if self._world.size > 1 and not isinstance(error, AgreedUsageError):
                self.fail(failure)
            with self._ending:
                self._make_report(failure)
            raise

    def fail(self, failure: Failure) -> NoReturn:
        STOP_SIGNALS.hold_off_interrupts(_PATIENCE)
        failure = self._with_stage(failure)
        if Watchdog.hand_over:
            Watchdog.hand_over(failure)
        if not self._world.is_root:
            sending = self._comm.isend(failure, 0, _FAILURE) if self._comm else None
            # Rank 0 normally ends the job during this wait. Otherwise the lowest rank speaks first.
            wait = (_PATIENCE if failure.rank else _GRACE) if self._comm else 0
            deadline = time.monotonic() + wait + min(self._world.rank, 8) / 4
            while time.monotonic() < deadline:
                if sending:
                    sending.Test()
                time.sleep(0.02)
        self._ending.acquire()  # never released: one thread reports, any other waits for the end
        try:
            # A traceback ends with the exception, which need not be said twice.
            told = "failed:" if failure.stack.startswith("Traceback") else failure.text
            text = f"error: rank {failure.rank} {told}\n{failure.stack}"
            if not Watchdog.hand_over:
                os.write(_STDERR, inert(text).encode(errors="backslashreplace"))
            self._make_report(failure)
        finally:
            self._world.abort(failure.status)

    def _with_stage(self, failure: Failure) -> Failure:
        is_own = failure.rank == self._world.rank
        return replace(failure, stage=self._world.pulse.stage) if is_own else failure

    def _make_report(self, failure: Failure) -> None:
        report, self._report = self._report, None
        if report and self._world.is_root:
            STOP_SIGNALS.hold_off_interrupts(_PATIENCE)
            if self.timeout:  # the folder's file system may be what hangs
                faulthandler.dump_traceback_later(_PATIENCE, exit=True, file=_STDERR)
            report(self._with_stage(failure))

    def _watch(self) -> None:
        world, pulse, parent = self._world, self._world.pulse, os.getppid()
        beats = pulse.beats
        # Time is counted in ticks, so that a job that was suspended as a whole is not blamed.
        stuck = silent = ticks = 0
        while not self._closing.wait(_TICK) and self.timeout:
            excused = pulse.waiting or pulse.beats != beats or self._in_debugger()
            excused = excused or self._ending.locked()
            beats, stuck = pulse.beats, 0 if excused else stuck + 1
            if stuck * _TICK > self.timeout:
                stack = "".join(traceback.format_stack(self._frame()))
                cause = spelled(f"is stuck: no progress for {self.timeout:g} s (--timeout).")
                self.fail(Failure(world.rank, cause, stack))
            if world.size > 1 and os.getppid() != parent:
                os._exit(1)  # the launcher is gone, and nothing else would end this rank
            if ticks % 5 == 0:
                self._arm_stack_dump()
                self._tell_neighbour(True)
            ticks += 1
            silent = 0 if self._listen() else silent + 1
            if silent * _TICK > self.timeout + _GRACE:
                cause = f"is stuck or cut off: silent for over {self.timeout:g} s "
                cause += spelled("(--timeout).")
                self.fail(Failure((world.rank - 1) % world.size, cause))

    def _arm_stack_dump(self) -> None:
        # Native code that holds the interpreter lock stops our thread, but not faulthandler's.
        if self.timeout and not self._ending.locked():
            seconds = min(self.timeout + _GRACE / 2, _LONGEST_TIMER)
            faulthandler.dump_traceback_later(seconds, exit=not self._comm, file=_STDERR)

    def _listen(self) -> bool:
        """Act on any failure. True if the neighbour was heard, or need not be."""
        if not self._comm:
            return True
        # Probed twice: a first probe may only move a message in from the network.
        self._comm.Iprobe()
        if self._world.is_root and self._comm.Iprobe(tag=_FAILURE):
            self.fail(self._comm.recv(tag=_FAILURE))
        heard = self._neighbour_left
        while self._comm.Iprobe(tag=_ALIVE):
            heard, self._neighbour_left = True, not self._comm.recv(tag=_ALIVE)
        return heard

    def _tell_neighbour(self, staying: bool) -> None:
        if self._comm:
            self._drop_delivered()
            neighbour = (self._world.rank + 1) % self._world.size
            self._sent.append(self._comm.isend(staying, neighbour, _ALIVE))

    def _drop_delivered(self) -> None:
        self._sent = [request for request in self._sent if not request.Test()]

    def _leave_ring(self) -> None:
        self._tell_neighbour(False)
        while not self._neighbour_left or self._sent:
            self._listen()
            self._drop_delivered()
            time.sleep(1e-3)
        self._comm.Free()
        self._comm = None

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._watched)

    def _in_debugger(self) -> bool:
        frame = self._frame()
        frames = traceback.walk_stack(frame) if frame else ()
        return any(f.f_globals.get("__name__") == "cmd" for f, _ in frames)


@contextmanager
def sentinel(world: World) -> Iterator[None]:
    """Fail the job if this rank's process exits meanwhile, as launchers other than MPICH's do.

    MPICH's ends the other ranks, but passes on a status of 0 and says nothing. Nothing in the
    process can act on `_exit`, so a shell waits beside it for its end of a pipe to close.
    """
    message = worded(
        f"error: rank {world.rank} ended in the middle of the run: it was killed, it crashed, or "
        "code in it called exit. Go on from the last checkpoint with --resume."
    )
    shell: Any = None
    if world.size > 1 and "HYDI_CONTROL_FD" in os.environ:
        with suppress(OSError, KeyError, ValueError):
            connection = int(os.environ["PMI_FD"])
            if stat.S_ISSOCK(os.fstat(connection).st_mode):  # or another job set the variable
                command = ["/bin/sh", "-c", _SENTINEL, "sh", message]
                shell = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=connection, bufsize=0
                )
                CLOSED_IN_FORKS.add(shell.stdin)
    try:
        yield
    finally:
        if shell and not shell.stdin.closed:  # not in a forked child
            shell.communicate(b"\n")
