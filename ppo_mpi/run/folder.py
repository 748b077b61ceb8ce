"""Create, continue and write a run folder."""

import itertools
import os
import re
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ppo_mpi.base.files import (
    BEST_MODEL,
    BEST_POLICY,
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
    read_rows,
    write_json,
    write_whole,
    writing,
)
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, WriteError
from ppo_mpi.run import checkpoints
from ppo_mpi.run.lock import FolderLock


def check_free(path: Path) -> None:
    if holds_run(path):
        raise UsageError(
            f"{path} already holds a run. Continue it with --resume, or pass another --out."
        )
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. Pass a folder as --out.")
    for name in (
        CONFIG,
        SUMMARY,
        EPOCHS,
        METRICS,
        CHANGES,
        POLICY,
        BEST_POLICY,
        CHECKPOINTS,
        CONTROL,
    ):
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
        # Absolute, since an environment may change the working folder.
        self._path = path.absolute()
        self._lock, self._moving = FolderLock(path), threading.RLock()
        # Open files outlive their folder, which can then be made again from them.
        self._logs: dict[str, BinaryIO] = {}
        self._held: dict[str, BinaryIO] = {}
        self.moved_to: Path | None = None
        # Whether the folder was made again, and has had no checkpoint since.
        self._is_bare = False

    @property
    def path(self) -> Path:
        """It follows a folder that is renamed. One that is lost is made again, beside its place."""
        self._find()
        return self._path

    def create(self, config_text: str, given: dict[str, Any]) -> None:
        check_free(self._path)
        write_json(self._path / GIVEN, given)
        write_whole(self._path / CONFIG, config_text.encode())  # from here on, it is a run

    def copy_run(self, source: Path) -> None:
        """All but its checkpoint, which the job holds and saves anew before it trains."""
        check_free(self._path)
        names = [path.name for path in source.glob("*.jsonl")]
        with writing(self._path):
            for name in MODEL, BEST_MODEL:
                if (source / name).is_dir():
                    shutil.copytree(source / name, self._path / name)
            for name in *names, POLICY, BEST_POLICY, GIVEN:
                if (source / name).exists():
                    shutil.copyfile(source / name, self._path / name)
            if (source / CONFIG).exists():  # last, since it makes this a run
                write_whole(self._path / CONFIG, (source / CONFIG).read_bytes())

    def reopen(self, checkpoint: Path | None, config_text: str, given: dict[str, Any]) -> None:
        """Go on with a stored run. A missing config is written again from the one in force."""
        checkpoints.remove_partial(self._path)
        if checkpoint:
            checkpoints.set_aside_later(self._path, checkpoint)
        if not (self._path / GIVEN).exists():
            write_json(self._path / GIVEN, given)
        if not (self._path / CONFIG).exists():
            write_whole(self._path / CONFIG, config_text.encode())

    def rewind(self, iteration: int, changes: list[dict[str, Any]]) -> None:
        """Drop log rows after `iteration`, which the run is about to write again."""
        write_whole(self._path / CHANGES, b"".join(map(json_line, changes)))
        with writing(self._path):
            for name in EPOCHS, METRICS, SAMPLES, RESTARTS:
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
                self._path = self.moved_to = found
            else:
                self._make_again()

    def _make_again(self) -> None:
        old, path = self._path, _unused_folder(Path(f"{self._path}-recovered"))
        lock = FolderLock(path)
        self._lock.close()
        self._close_logs()
        self._path, self.moved_to, self._lock, self._is_bare = path, path, lock, True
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
