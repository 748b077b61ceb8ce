"""Train the points of a sweep, a few at a time, each in a process of its own."""

import hashlib
import itertools
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ppo_mpi.base.encoding import decode
from ppo_mpi.base.files import GIVEN, SUMMARY, holds_run, read_json
from ppo_mpi.config.files import INCIDENTAL_OPTIONS, as_typed, read_given, storable
from ppo_mpi.config.options import LOCATION_OPTIONS, OPTIONS
from ppo_mpi.config.values import flag_of, option_name, read_options, read_value
from ppo_mpi.errors import UsageError
from ppo_mpi.launch import children
from ppo_mpi.parallel.signals import STOP_SIGNALS

_MAX_POINTS = 100_000
_LONGEST_NAME = 200
# A value of the grid ends at a comma that is in no quotes and no brackets.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Point:
    folder: Path
    # Its own flags for the train command, beside those that all points share.
    flags: list[str]
    options: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        """A run that finished under other limits is not."""
        summary = read_json(self.folder / SUMMARY)
        limits = (name for name in self.options if OPTIONS[name].group == "Limits")
        plan = summary.get("plan", {})
        return summary.get("status") == "finished" and all(
            self.options[name] == plan.get(name) for name in limits
        )


def grid_points(
    grid: Sequence[str], seeds: Sequence[str], shared: dict[str, Any], out: Path
) -> list[Point]:
    """Each seed's settings come before the next seed's, so a sweep that is cut short is even."""
    shared = read_options(shared)
    axes: dict[str, dict[str, str]] = {}
    for word in [*grid, f"seed={','.join(seeds)}"] if seeds else grid:
        name, values = _axis(word)
        if name in axes or name in shared:
            raise UsageError(f"{name} is given twice, in the grid or beside it. Keep one.")
        axes[name] = values
    if not axes:
        raise UsageError("There is nothing to vary. Give --seeds 1 2 3, or --grid lr=1e-3,3e-4.")
    for name in {"resume", "scratch", "out"} & (axes.keys() | shared.keys()):
        raise UsageError(f"A sweep sets {name} itself: run it again with its --out to resume it.")
    if (count := math.prod(map(len, axes.values()))) > _MAX_POINTS:
        raise UsageError(f"The grid has {count:,} points. Keep it to {_MAX_POINTS:,}.")

    names = sorted(axes, key=lambda name: (name == "seed", name))
    points = []
    for labels in itertools.product(*(axes[name] for name in reversed(names))):
        chosen = dict(zip(names, reversed(labels), strict=True))
        typed = {name: axes[name][label] for name, label in chosen.items()}
        options = read_given(shared | read_options(typed))
        folder = out / _folder_name(",".join(f"{name}={label}" for name, label in chosen.items()))
        _check_same_experiment(folder, options)
        points.append(Point(folder, [f"{flag_of(n)}={text}" for n, text in typed.items()], options))
    return points


def _axis(word: str) -> tuple[str, dict[str, str]]:
    """An option, and its values as typed, under labels that do not depend on their spelling."""
    key, _, text = word.partition("=")
    if not text.strip():
        raise UsageError(f"--grid {word} must be an option and its values, such as lr=1e-3,3e-4.")
    name, values = option_name(key), {}
    for typed in _split(text):
        if typed[0] + typed[-1] in ('""', "''", *["[]", "()"] * (OPTIONS[name].kind == "ints")):
            typed = typed[1:-1]
        label = as_typed(read_value(name, typed)).replace(" ", "+")
        if label in values:
            raise UsageError(f"The grid has {name}={label} twice. Keep one.")
        values[label] = typed
    return name, values


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()] or [text]


def _folder_name(label: str) -> str:
    name = quote(label, safe="=,+:", errors="surrogateescape")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _check_same_experiment(folder: Path, options: dict[str, Any]) -> None:
    """A resume would take a new step size, say, from the middle of the run on."""
    if not (holds_run(folder) and (folder / GIVEN).is_file()):
        return
    there, here = decode(read_json(folder / GIVEN), {}), json.loads(json.dumps(storable(options)))
    for name, option in OPTIONS.items():
        may_change = name in (*INCIDENTAL_OPTIONS, *LOCATION_OPTIONS) or option.group == "Limits"
        if repr(there.get(name, ...)) != repr(here.get(name, ...)) and not may_change:
            was, now = (f"{name}={o[name]!r}" if name in o else f"no {name}" for o in (there, here))
            raise UsageError(
                f"{folder} was started with {was}, and this sweep gives {now}. "
                "Give the same options, or another --out."
            )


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
