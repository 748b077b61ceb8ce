"""Create, continue and write a run folder, which one job holds at a time."""

import fcntl
import itertools
import json
import os
import re
import shutil
import socket
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ppo_mpi.base.files import (
    BEST_MODEL,
    BEST_POLICY,
    CALLS,
    CHANGES,
    CHECKPOINTS,
    CONFIG,
    CONTROL,
    EPOCHS,
    GIVEN,
    METRICS,
    MODEL,
    POLICY,
    RESTARTS,
    SAMPLES,
    SUMMARY,
    holds_run,
    json_line,
    kept_best_policies,
    read_json,
    read_rows,
    write_json,
    write_whole,
    writing,
)
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, WriteError
from ppo_mpi.parallel.process import CLOSED_IN_FORKS

LOCK = ".lock"
# A killed job's ranks take a moment to go, and `is_alive` holds the lock for an instant.
_PATIENCE_SECONDS = 3.0
_BEAT_SECONDS, _STALE_SECONDS = 2.0, 30.0
# Every record has this length, so that one write replaces it and no reader finds the file empty.
_RECORD_BYTES = 512
_OF_A_RUN = CONFIG, SUMMARY, EPOCHS, METRICS, CHANGES, POLICY, BEST_POLICY, CHECKPOINTS, CONTROL


def check_free(path: Path) -> None:
    if holds_run(path):
        raise UsageError(
            f"{path} already holds a run. Continue it with --resume, move it aside with "
            "--overwrite, or pass another --out."
        )
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. Pass a folder as --out.")
    for name in _OF_A_RUN:
        if (path / name).exists():
            raise UsageError(
                f"{path} already holds {name}, which a new run would overwrite. Pass another --out."
            )


def new_folder(title: str, scratch: bool) -> Path:
    """An empty folder for a run that was given no `out`."""
    if scratch:
        return Path(tempfile.mkdtemp(prefix="ppo_mpi-scratch-"))
    task = re.sub(r"[^\w.-]+", "-", title).strip("-.")[-60:]
    return _unused_folder(Path("runs", f"{task}-{time.strftime('%Y%m%d-%H%M%S')}"))


class RunFolder:
    """Holds the folder's lock until it is closed. The job writes only where `path` says."""

    def __init__(self, path: Path) -> None:
        _make_folder(path)
        # Where the user is told that it is.
        self.out = path
        # Absolute, since an environment may change the working folder.
        self._path = path.absolute()
        self._lock, self._moving = FolderLock(path), threading.RLock()
        # Open files outlive their folder, which can then be made again from them.
        self._logs: dict[str, BinaryIO] = {}
        self._held: dict[str, BinaryIO] = {}
        # Whether the folder was made again, and has had no checkpoint since.
        self._is_bare = False

    @property
    def path(self) -> Path:
        """It follows a folder that is renamed. One that is lost is made again, beside its place."""
        self._find()
        return self._path

    def copy_run(self, source: Path) -> None:
        """All but its checkpoint, which the job holds and saves anew before it trains."""
        check_free(self._path)
        names = [path.name for path in source.glob("*.jsonl")]
        with writing(self._path):
            for name in MODEL, BEST_MODEL:
                if (source / name).is_dir():
                    shutil.copytree(source / name, self._path / name)
            for name in *names, POLICY, BEST_POLICY, *kept_best_policies(source), GIVEN:
                if (source / name).exists():
                    shutil.copyfile(source / name, self._path / name)
            if (source / CONFIG).exists():  # last, since it makes this a run
                write_whole(self._path / CONFIG, (source / CONFIG).read_bytes())

    def write_options(self, config_text: str, given: dict[str, Any]) -> None:
        """Those files that are missing. The config comes last, since it makes this a run."""
        if not (self._path / GIVEN).exists():
            write_json(self._path / GIVEN, given)
        if not (self._path / CONFIG).exists():
            write_whole(self._path / CONFIG, config_text.encode())

    def rewind(self, iteration: int, changes: list[dict[str, Any]]) -> None:
        """Drop log rows after `iteration`, which the run is about to write again."""
        write_whole(self._path / CHANGES, b"".join(map(json_line, changes)))
        with writing(self._path):
            for name in EPOCHS, METRICS, SAMPLES, RESTARTS, CALLS:
                if (self._path / name).exists():
                    rows = read_rows(self._path / name)
                    ends = (end for row, end in rows if row.get("iteration", 0) <= iteration)
                    os.truncate(self._path / name, max(ends, default=0))
        self.hold(GIVEN, CONFIG, BEST_POLICY, *(path.name for path in self._path.glob("*.jsonl")))

    def note_checkpoint(self) -> None:
        self._is_bare = False

    def lacks_checkpoint(self) -> bool:
        """Whether the checkpoints went with a folder that was lost."""
        self._find()
        return self._is_bare

    def hold(self, *names: str) -> None:
        """Keep the present content of these files within reach."""
        for name in names:
            with self._moving, suppress(OSError):
                if name in self._held:
                    self._held.pop(name).close()
                self._held[name] = (self._path / name).open("rb")

    def append(self, name: str, row: dict[str, Any]) -> None:
        try:
            with self._moving:
                if name not in self._logs or self._lock.taken_over:
                    self._open_log(name)
                self._logs[name].write(json_line(row))
                self._logs[name].flush()
                if name == CHANGES:  # unlike the other rows, a resume could not work this one out
                    os.fsync(self._logs[name].fileno())
        except OSError as error:
            raise WriteError.of(self._path / name, error) from None

    def sync_logs(self) -> None:
        with self._moving, writing(self._path):
            for file in self._logs.values():
                os.fsync(file.fileno())

    def release(self) -> None:
        """Tell other hosts that the job is over, which they would otherwise have to wait to see."""
        self._lock.withdraw()

    def close(self) -> None:
        with self._moving:
            self._close_logs()
            while self._held:
                self._held.popitem()[1].close()
            self._lock.close()

    def _open_log(self, name: str) -> None:
        path = self.path / name
        self._logs[name] = path.open("ab")
        self.hold(name)

    def _close_logs(self) -> None:
        while self._logs:
            with suppress(OSError):  # every row is flushed, so `append` has reported this already
                self._logs.popitem()[1].close()

    def _find(self) -> None:
        with self._moving:
            if self._lock.holds(self._path):
                return
            if found := self._lock.find_folder():
                log.warning(f"{self._path} was renamed. The run goes on in {found}.")
                self._path = self.out = found
            else:
                self._make_again()

    def _make_again(self) -> None:
        old, path = self._path, _unused_folder(Path(f"{self._path}-recovered"))
        lock = FolderLock(path)
        self._lock.close()
        self._close_logs()
        self._path, self.out, self._lock, self._is_bare = path, path, lock, True
        log.warning(f"{old} was deleted or taken over. The run goes on in {path}.")
        for name, file in self._held.items():
            with suppress(OSError), (path / name).open("wb") as copy:  # the checkpoint matters more
                file.seek(0)
                shutil.copyfileobj(file, copy)
        self.hold(*self._held)


def _unused_folder(first_choice: Path) -> Path:
    paths = (Path(f"{first_choice}-{attempt}") for attempt in itertools.count(2))
    return next(filter(_make_folder, itertools.chain([first_choice], paths)))


def _make_folder(path: Path) -> bool:
    """False if it was there already."""
    try:
        path.mkdir(mode=0o755, parents=True)
    except OSError as error:
        if not path.is_dir():
            raise UsageError(
                f"Cannot create {path}: {error.strerror}. Pass another folder as --out."
            ) from None
        return False
    return True


class FolderLock:
    """Held until it is closed.

    The system drops a lock when its process dies, but many shared file systems show it to one host
    alone. So the file also names its holder's host and carries a heartbeat, for the others.
    """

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
