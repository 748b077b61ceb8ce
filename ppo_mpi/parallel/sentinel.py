"""Fail the job when a rank's process exits in the middle of a run.

MPICH's launcher ends the other ranks, but passes on a status of 0 and says nothing. Nothing in
the process can act on `_exit`, so a shell waits beside it for its end of a pipe to close.
"""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ppo_mpi.errors import worded
from ppo_mpi.parallel.world import World

# It has the rank's connection to the launcher as its output, and sends what MPI_Abort sends. The
# first pause lets a launcher that is ending the job end the shell too; the second lets it print.
_SCRIPT = """trap '' INT TERM USR1 USR2 HUP
read -r line || { sleep 0.3; echo "$1" >&2; sleep 0.2; echo cmd=abort exitcode=1; }"""
_PIPES: list[IO[bytes]] = []


def _close_inherited() -> None:
    while _PIPES:
        _PIPES.pop().close()


os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def sentinel(world: World) -> Iterator[None]:
    """It does nothing under other launchers, which report such an exit themselves."""
    message = worded(
        f"error: rank {world.rank} ended in the middle of the run: it was killed, it crashed, or "
        "code in it called exit. Go on from the last checkpoint with --resume."
    )
    with ExitStack() as stack:
        if world.size > 1 and "HYDI_CONTROL_FD" in os.environ:
            with suppress(OSError, KeyError, ValueError):
                connection = int(os.environ["PMI_FD"])
                if not stat.S_ISSOCK(os.fstat(connection).st_mode):
                    raise OSError("The variable was inherited from another job.")
                shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, "sh", message],
                    stdin=subprocess.PIPE,
                    stdout=connection,
                    bufsize=0,
                )
                assert shell.stdin
                _PIPES.append(shell.stdin)
                stack.callback(_dismiss, shell)
        yield


def _dismiss(shell: "subprocess.Popen[bytes]") -> None:
    if shell.stdin in _PIPES:  # not in a forked child
        _PIPES.remove(shell.stdin)
        shell.communicate(b"\n")
