"""One job a folder.

The system drops a lock when its process dies, but many shared file systems show it to one host
alone. So the file also names its holder's host and carries a heartbeat, for the others to go by.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import read_json
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.process import CLOSED_IN_FORKS

LOCK = ".lock"
# A killed job's ranks take a moment to go, and `is_alive` holds the lock for an instant.
_PATIENCE_SECONDS = 3.0
_BEAT_SECONDS, _STALE_SECONDS = 2.0, 30.0
# Every record has this length, so that one write replaces it and no reader finds the file empty.
_RECORD_BYTES = 512


class FolderLock:
    """Held until it is closed."""

    def __init__(self, run: Path) -> None:
        try:
            self._file = os.fdopen(os.open(run / LOCK, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
        except OSError as error:
            raise UsageError(
                f"Cannot write in {run}: {error.strerror}. Pass another folder as --out."
            ) from None
        CLOSED_IN_FORKS.add(self._file)
        self._identity, self._job = os.fstat(self._file.fileno()), uuid.uuid4().hex
        self.taken_over, self._closing = False, threading.Event()
        try:
            _outwait_holder(run, self._acquire(run))
        except BaseException:
            self._file.close()
            raise
        self._beat()
        self._thread = threading.Thread(target=self._go_on, name="ppo_mpi lock", daemon=True)
        self._thread.start()

    def holds(self, run: Path) -> bool:
        """False once the folder is renamed or deleted, or another host's job has taken it."""
        try:
            return os.path.samestat(os.stat(run / LOCK), self._identity) and not self.taken_over
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a file system that stumbles has not taken the folder away
            return True

    def find_folder(self) -> Path | None:
        """Where the folder is now, if it still exists and the system can tell."""
        with suppress(OSError, ValueError):
            run = Path(os.readlink(f"/proc/self/fd/{self._file.fileno()}")).parent
            return run if self.holds(run) else None
        return None

    def withdraw(self) -> None:
        """End the heartbeat. The system's lock stays."""
        self._closing.set()
        self._thread.join()
        with suppress(OSError, ValueError):
            if self._is_ours():
                self._file.truncate(0)

    def close(self) -> None:
        self.withdraw()
        with suppress(OSError, ValueError):
            # Closing is not enough: a child that native code forked shares the lock.
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _acquire(self, run: Path) -> bool:
        """False on a file system that has no locks."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise _in_use(run, read_json(run / LOCK)) from None
                time.sleep(0.05)
            except OSError:
                return False

    def _go_on(self) -> None:
        while not self._closing.wait(_BEAT_SECONDS):
            if not self._is_ours():
                self.taken_over = True
                return
            self._beat(sync=True)

    def _is_ours(self) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(os.pread(self._file.fileno(), _RECORD_BYTES, 0))
            return bool(record["job"] == self._job)
        return True

    def _beat(self, sync: bool = False) -> None:
        record = {"host": socket.gethostname(), "job": self._job, "heartbeat": time.time()}
        with suppress(OSError, ValueError):
            os.pwrite(self._file.fileno(), json.dumps(record).encode().ljust(_RECORD_BYTES), 0)
            if sync:  # a network file system may otherwise keep it from the other hosts
                os.fsync(self._file.fileno())


def is_alive(run: Path) -> bool:
    """Whether a job holds the folder."""
    has_locks = True
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        has_locks = False
    return _may_live(read_json(run / LOCK), has_locks)


def _may_live(record: dict[str, Any], has_locks: bool) -> bool:
    """Of a holder whose lock looks free, which settles the matter only on its own host."""
    heartbeat, host = record.get("heartbeat"), record.get("host")
    if not (isinstance(heartbeat, float) and host) or (has_locks and host == socket.gethostname()):
        return False
    return time.time() - heartbeat < _STALE_SECONDS


def _outwait_holder(run: Path, has_locks: bool) -> None:
    """A job that was killed and requeued must get its folder, so a heartbeat is watched."""
    first, began = read_json(run / LOCK), time.monotonic()
    while _may_live(record := read_json(run / LOCK), has_locks):
        if record != first:
            raise _in_use(run, record)
        waited = time.monotonic() - began
        if waited > _STALE_SECONDS:  # its clock is ahead of ours
            return
        if waited > 2 * _BEAT_SECONDS:
            log.warning(
                f"A job on {record['host']} wrote to {run} a moment ago. It counts as dead once it "
                f"has been silent for {_STALE_SECONDS:g} s; waiting for that."
            )
        time.sleep(0.05)


def _in_use(run: Path, record: dict[str, Any]) -> UsageError:
    where = f", on {record['host']}" if "host" in record else ""
    return UsageError(
        f"Another job is writing {run}{where}. Stop it with the control command, "
        "or pass another folder as --out."
    )
