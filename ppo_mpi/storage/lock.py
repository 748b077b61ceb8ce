"""One job a folder. The system drops the lock when its process dies, so none is ever stale."""

import fcntl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ppo_mpi.errors import UsageError

LOCK = ".lock"
# A killed job's ranks take a moment to go, and `is_alive` holds the lock for an instant.
_PATIENCE_SECONDS = 3.0


def lock_folder(run: Path, warn: Callable[[str], None]) -> BinaryIO:
    """Held until the returned file is closed."""
    try:
        file = (run / LOCK).open("ab")
    except OSError as error:
        raise UsageError(
            f"Cannot write in {run}: {error.strerror}. Pass another folder as --out."
        ) from None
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
    # Closing is not enough: a child that an environment forked shares the lock.
    with suppress(OSError):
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
