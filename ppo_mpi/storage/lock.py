"""One job a folder. The system drops the lock when its process dies, so none is ever stale."""

import fcntl
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ppo_mpi.errors import UsageError

LOCK = ".lock"
# A killed job's ranks take a moment to go, and `is_alive` holds the lock for an instant.
_PATIENCE_SECONDS = 3.0
_OPEN: "weakref.WeakSet[BinaryIO]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A worker that an environment forked would otherwise hold the lock after its job has died.
    for file in list(_OPEN):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def lock_folder(run: Path, warn: Callable[[str], None]) -> BinaryIO:
    """Held until the returned file is closed."""
    try:
        file = (run / LOCK).open("ab")
    except OSError as error:
        raise UsageError(
            f"Cannot write in {run}: {error.strerror}. Pass another folder as --out."
        ) from None
    _OPEN.add(file)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() > deadline:
                file.close()
                raise UsageError(
                    f"Another job is writing {run}. Stop it with the control command, "
                    "or pass another folder as --out."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            warn(f"{run} cannot be locked ({error.strerror}). Take care to run only one job in it.")
            return file


def unlock(file: BinaryIO) -> None:
    # Closing is not enough: a child that native code forked shares the lock.
    with suppress(OSError, ValueError):
        fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


def is_alive(run: Path) -> bool | None:
    """Whether a job holds the folder; None on a file system that has no locks."""
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False
