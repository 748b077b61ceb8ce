"""Requests to a live run and its replies, as files in a folder that only its owner can open."""

import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ppo_mpi.base.files import CONTROL, read_json, write_json, writing
from ppo_mpi.errors import UsageError
from ppo_mpi.run.folder import is_alive

_MAX_BYTES = 1 << 16
_POLL_SECONDS = 0.05
_PLAN = "plan.json"

Reply = Callable[[dict[str, Any]], None]


class Inbox:
    """The run's side."""

    def __init__(self, find_run: Callable[[], Path]) -> None:
        self._find_run, self._next_look, run = find_run, 0.0, find_run()
        # Requests left for an earlier job are not meant for this one. They all go at once, so a
        # sender that still waits finds its marker gone too, and sends again.
        with (
            writing(run / CONTROL),
            TemporaryDirectory(prefix=".old-", dir=run, ignore_cleanup_errors=True) as discarded,
        ):
            with suppress(FileNotFoundError):
                self._folder.rename(Path(discarded, CONTROL))
            self._folder.mkdir(mode=0o700)

    @property
    def _folder(self) -> Path:
        return self._find_run() / CONTROL

    def publish(self, plan: dict[str, Any]) -> None:
        with suppress(OSError):
            write_json(self._folder / _PLAN, plan, sync=False)

    def take(self) -> Iterator[tuple[dict[str, Any], Reply]]:
        """New requests, oldest first. One that cannot be read comes as an empty dict."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _POLL_SECONDS
        try:
            names = sorted(name for name in os.listdir(self._folder) if name.endswith(".request"))
        except OSError:
            with suppress(OSError):  # someone has tidied it away
                self._folder.mkdir(mode=0o700)
            return
        for path in (self._folder / name for name in names):
            request = None
            with suppress(OSError, ValueError, RecursionError):
                facts = path.lstat()
                if stat.S_ISREG(facts.st_mode) and facts.st_size <= _MAX_BYTES:
                    request = json.loads(path.read_bytes())
            try:
                path.unlink()
            except OSError:  # withdrawn in the meantime, or not a file
                continue
            yield request if isinstance(request, dict) else {}, partial(self._reply, path)

    def _reply(self, request: Path, answer: dict[str, Any]) -> None:
        with suppress(OSError):
            write_json(self._folder / f"{request.stem}.reply", answer, sync=False)


def send(run: Path, request: dict[str, Any], wait: float | None) -> dict[str, Any]:
    """The run's reply; or {"gone": True} or {"late": whether the request was withdrawn}."""
    path = run / CONTROL / f"{time.time_ns()}-{os.getpid()}.request"
    answer, marker = path.with_suffix(".reply"), path.with_suffix(".sender")
    deadline = time.monotonic() + (float("inf") if wait is None else wait)
    sent = False
    try:
        while True:
            alive = is_alive(run)
            if answer.exists():
                return read_json(answer)
            if not alive:
                return {"gone": True}
            if not (sent := sent and marker.exists()):
                with suppress(FileNotFoundError):  # the job has the lock but no inbox yet
                    marker.touch()
                    write_json(path, request, sync=False)
                    sent = True
            if time.monotonic() > deadline:
                return {"late": not sent or _withdraw(path)}
            time.sleep(_POLL_SECONDS)
    except PermissionError:
        raise UsageError(f"Only the owner of {run} can control it.") from None
    except OSError as error:
        raise UsageError(f"Cannot write the request in {run}: {error.strerror}.") from None
    finally:
        for own in path, answer, marker:
            _withdraw(own)


def published_plan(run: Path) -> dict[str, Any]:
    """The plan now in force; the summary's can be an iteration old. Empty but for the owner."""
    return read_json(run / CONTROL / _PLAN)


def _withdraw(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
