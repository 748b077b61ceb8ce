"""Train the points of a sweep, a few at a time, each in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ppo_mpi.launch import children
from ppo_mpi.launch.grid import Point
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.storage.files import read_json
from ppo_mpi.storage.names import SUMMARY, holds_run

LOG = "train.log"
_POLL_SECONDS = 0.05


class Outcome(NamedTuple):
    point: Point
    # "finished", "stopped" or "failed".
    status: str
    detail: str
    warnings: list[str]


def train_points(points: Sequence[Point], flags: Sequence[str], jobs: int) -> Iterator[Outcome]:
    """After a signal, the live runs save and stop, and no other starts."""
    waiting, live = list(points), list[_Training]()
    try:
        while live or (waiting and not STOP_SIGNALS.received):
            if STOP_SIGNALS.received:
                for training in live:
                    training.stop()
            elif waiting and len(live) < jobs:
                point = waiting.pop(0)
                try:
                    live.append(_Training(point, flags))
                except OSError as error:
                    yield Outcome(point, "failed", str(error), [])
                continue
            time.sleep(_POLL_SECONDS)
            for training in [each for each in live if each.process.poll() is not None]:
                live.remove(training)
                yield training.outcome()
    finally:
        for training in live:
            training.process.kill()
            training.process.communicate()


class _Training:
    def __init__(self, point: Point, flags: Sequence[str]) -> None:
        self._point, self._was_stopped = point, False
        point.folder.mkdir(parents=True, exist_ok=True)
        place = f"--{'resume' if holds_run(point.folder) else 'out'}={point.folder}"
        command = [sys.executable, "-m", children.__name__, "ppo_mpi.train"]
        with (point.folder / LOG).open("ab") as log:
            self._log_start = log.seek(0, os.SEEK_END)
            self.process = subprocess.Popen(
                [*command, *flags, *point.flags, place],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=children.child_environment(),
            )

    def stop(self) -> None:
        if not self._was_stopped:
            self._was_stopped = True
            self.process.terminate()

    def outcome(self) -> Outcome:
        self.process.communicate()
        code, summary = self.process.returncode, read_json(self._point.folder / SUMMARY)
        lines = self._new_lines()
        warnings = [line.partition(" ")[2] for line in lines if line.startswith("warning: ")]
        if code == 0 and summary.get("status") in ("finished", "stopped"):
            score = summary.get("episode_return")
            detail = f"{summary['env_steps']:,} steps"
            detail += "" if score is None else f", return {score:.5g}"
            return Outcome(self._point, summary["status"], detail, warnings)
        if self._was_stopped and (code < 0 or code == 130):
            return Outcome(self._point, "stopped", "as it was starting", warnings)
        errors = [line.partition(" ")[2] for line in lines if line.startswith("error: ")]
        cause = (errors or lines or ["it printed nothing"])[-1]
        if code <= 0:
            cause = f"killed by signal {-code}" if code else "it exited before its end"
        detail = f"{cause} (see {self._point.folder / LOG})"
        return Outcome(self._point, "failed", detail, warnings)

    def _new_lines(self) -> list[str]:
        try:
            with (self._point.folder / LOG).open("rb") as log:
                log.seek(self._log_start)
                return log.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return []
