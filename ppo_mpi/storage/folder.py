"""Create, continue and write a run folder."""

import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.storage.files import json_line, read_rows, write_json, write_whole
from ppo_mpi.storage.lock import lock_folder, unlock
from ppo_mpi.storage.names import (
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
)


def check_free(path: Path) -> None:
    if holds_run(path):
        raise UsageError(
            f"{path} already holds a run. Continue it with --resume, or pass another --out."
        )
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. Pass a folder as --out.")
    for name in CONFIG, SUMMARY, EPOCHS, METRICS, CHANGES, POLICY, CHECKPOINTS, CONTROL:
        if (path / name).exists():
            raise UsageError(
                f"{path} already holds {name}, which a new run would overwrite. Pass another --out."
            )


def new_folder(title: str, scratch: bool) -> Path:
    """An empty folder for a run that was given no `out`."""
    if scratch:
        return Path(tempfile.mkdtemp(prefix="ppo_mpi-scratch-"))
    task = re.sub(r"[^\w.-]+", "-", title).strip("-.")[-60:]
    stem = f"{task}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        if _make_folder(path):
            break
    return path


class RunFolder:
    """Holds the folder's lock until it is closed."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        _make_folder(path)
        # Absolute, since an environment may change the working folder.
        self.path = path.absolute()
        self._lock = lock_folder(path, warn)
        self._logs: dict[str, BinaryIO] = {}

    def create(self, config_text: str, given: dict[str, Any]) -> None:
        check_free(self.path)
        write_json(self.path / GIVEN, given)
        write_whole(self.path / CONFIG, config_text.encode())  # from here on, it is a run

    def copy_run(self, source: Path, checkpoint: Path | None) -> None:
        check_free(self.path)
        if checkpoint:
            shutil.copytree(checkpoint, self.path / CHECKPOINTS / checkpoint.name)
        if (source / MODEL).is_dir():
            shutil.copytree(source / MODEL, self.path / MODEL)
        names = [path.name for path in source.glob("*.jsonl")]
        for name in *names, POLICY, BEST_POLICY, GIVEN, CONFIG:
            if (source / name).exists():
                shutil.copyfile(source / name, self.path / name)

    def rewind(self, iteration: int, changes: list[dict[str, Any]]) -> None:
        """Drop log rows after `iteration`, which the run is about to write again."""
        write_whole(self.path / CHANGES, b"".join(map(json_line, changes)))
        for name in EPOCHS, METRICS, SAMPLES, RESTARTS:
            if (self.path / name).exists():
                rows = read_rows(self.path / name)
                ends = (end for row, end in rows if row.get("iteration", 0) <= iteration)
                os.truncate(self.path / name, max(ends, default=0))

    def append(self, name: str, row: dict[str, Any]) -> None:
        try:
            if name not in self._logs:
                self._logs[name] = (self.path / name).open("ab")
            self._logs[name].write(json_line(row))
            self._logs[name].flush()
            if name == CHANGES:  # unlike the other rows, a resumed run could not work this one out
                os.fsync(self._logs[name].fileno())
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self.path / name}: {error.strerror}. The last checkpoint stands. "
                "Free some space, then resume."
            ) from None

    def sync_logs(self) -> None:
        for log in self._logs.values():
            os.fsync(log.fileno())

    def close(self) -> None:
        while self._logs:
            with suppress(OSError):  # every row is flushed, so `append` has reported this already
                self._logs.popitem()[1].close()
        unlock(self._lock)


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
