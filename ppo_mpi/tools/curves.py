"""Read runs' logs as curves over env steps, and group the runs that differ only in their seed."""

import math
import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ppo_mpi.base.files import (
    CHANGES,
    CONFIG,
    EPOCHS,
    GIVEN,
    METRICS,
    NOT_STARTED,
    SUMMARY,
    check_format,
    holds_run,
    read_json,
    read_rows,
)
from ppo_mpi.base.messages import log
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.arguments import spread
from ppo_mpi.config.files import read_config
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.values import as_typed
from ppo_mpi.errors import UsageError, did_you_mean
from ppo_mpi.run.folder import is_alive
from ppo_mpi.tools.identity import Identity, is_repeat
from ppo_mpi.tools.interval import student_quantile

_OF_AUXILIARY_PHASE = ("loss_auxiliary", "loss_clone")
_SIZES = frozenset({"batch_size", "num_envs", "rollout_steps"})
_MAX_POINTS = 300
_MAX_NAMED_OPTIONS = 4


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Band(NamedTuple):
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class RunCurves:
    path: Path
    options: dict[str, Any]
    # The options that the user gave, which a preset did not merely fill in.
    given: dict[str, Any]
    identity: Identity
    # False for a sweep's point that failed before it was a run.
    has_started: bool
    status: str | None
    curves: dict[str, Curve]
    resizes: list[float]
    resumes: list[float]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """To be shown: an older version stored its secrets."""
        return hidden(self.identity.settings)

    @property
    def seed(self) -> int:
        return int(self.options.get("seed", Config.seed))

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "killed")

    @property
    def is_unfinished(self) -> bool:
        return self.has_failed or self.status in ("running", "stopped")

    @property
    def task(self) -> str:
        return str(self.settings["lm"] or self.settings["env"])


class Group(NamedTuple):
    name: str
    runs: list[RunCurves]

    @property
    def label(self) -> str:
        if len(self.runs) > 1:
            failed = sum(run.has_failed for run in self.runs)
            return f"{self.name} ({len(self.runs)} seeds{f', {failed} failed' * bool(failed)})"
        return self.name + ("" if self.runs[0].curves else " (nothing logged yet)")


def read_runs(paths: Sequence[Path], columns: Sequence[str] = ()) -> list[RunCurves]:
    """Each path is a run, or a folder with runs below it. A run that is named twice counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not (runs := list(_runs_in(path, set()))):
            raise UsageError(f"There is no run in {path}. Name run folders, or folders of them.")
        found |= {run.resolve(): run for run in runs}
    evaluated = any(column.startswith("eval_") for column in columns)
    return [read_run(path, evaluated) for path in found.values()]


def check_column(name: str, runs: Sequence[RunCurves]) -> None:
    logged = sorted({column for run in runs for column in run.curves})
    if name not in logged:
        known = f"The runs have: {', '.join(logged)}." if logged else "They have no rows yet."
        raise UsageError(f"No run has logged {name!r}.{did_you_mean(name, logged)} {known}")


def read_run(path: Path, evaluated: bool = False) -> RunCurves:
    """It takes no lock, and leaves out torn lines, so the run may be live."""
    summary = read_json(path / SUMMARY)
    check_format(summary.get("format"), path)
    points: dict[str, dict[float, list[float]]] = {}
    step_of: dict[float, float] = {}
    for file in METRICS, EPOCHS:
        taken = set(points)  # a column of both logs is read from the first
        for row, _ in read_rows(path / file):
            iteration = row.get("iteration")
            if not _is_number(iteration):
                continue
            if file == METRICS and _is_number(row.get("env_steps")):
                step_of[iteration] = row["env_steps"]
            if iteration not in step_of:
                continue
            is_policy = row.get("phase", "policy") == "policy"
            names = [n for n in row if is_policy or n.partition("/")[0] in _OF_AUXILIARY_PHASE]
            for name in (name for name in names if name not in taken and _is_number(row.get(name))):
                points.setdefault(name, {}).setdefault(step_of[iteration], []).append(row[name])
    changes = [row for row, _ in read_rows(path / CHANGES) if isinstance(row.get("values"), dict)]
    resizes = [row for row in changes if _SIZES & row["values"].keys()]
    logged = sorted({0, *step_of.values()})
    if has_started := holds_run(path):
        options, given = read_config(path / CONFIG), read_json(path / GIVEN)
        status = summary.get("status")
        if status == "running" and not is_alive(path):
            status = "killed"
    else:
        options = given = read_json(path / NOT_STARTED)
        status = "failed"
    return RunCurves(
        path,
        options,
        given,
        Identity.read(path, options, int(max(step_of, default=0)), evaluated),
        has_started,
        status,
        {name: _means(found) for name, found in points.items()},
        _places(resizes, logged),
        _places(summary.get("resumes") or [], logged),
    )


def group_runs(
    runs: Sequence[RunCurves], separate: bool = False, by_options: bool = False
) -> list[Group]:
    """`by_options` pools seeds whatever their code and their live changes."""
    parts = [[run] for run in runs] if separate else _repeats(runs, by_options)
    folders = Counter(_name(run) for run in runs)
    options = _telling_options([part[0] for part in parts])
    flat = [spread({key: part[0].settings[key] for key in options}) for part in parts]
    varied = varied_keys(flat)
    texts = [
        ", ".join(f"{key}={as_typed(own.get(key, 'default'))}" for key in varied) for own in flat
    ]
    groups = []
    for part, text in zip(parts, texts, strict=True):
        first = _name(part[0]) if folders[_name(part[0])] == 1 else str(part[0].path)
        # Options name a group only where they are few and tell it from every other.
        telling = 0 < len(varied) <= _MAX_NAMED_OPTIONS and texts.count(text) == 1
        groups.append(Group(first if len(part) == 1 else text if telling else f"{first}, …", part))
    return groups


def varied_options(settings: Sequence[dict[str, Any]]) -> list[str]:
    return [key for key in OPTIONS if len({repr(s.get(key)) for s in settings}) > 1]


def varied_keys(tables: Sequence[dict[str, Any]]) -> list[str]:
    """Of options that are `spread`, each before its arguments."""
    keys = {key for table in tables for key in table}
    varied = [key for key in keys if len({repr(table.get(key, ...)) for table in tables}) > 1]
    return sorted(varied, key=lambda key: (list(OPTIONS).index(key.partition(".")[0]), key))


def band_of(curves: Sequence[Curve], stepwise: bool = False, interval: bool = False) -> Band:
    """At each step, the mean of the curves that reach it, and their range or its t interval."""
    curves = curves if stepwise else [_thinned(curve) for curve in curves]
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    table = np.array([_values_at(curve, steps, stepwise) for curve in curves])
    mean = np.nanmean(table, 0)
    if not interval:
        return Band(steps, mean, np.nanmin(table, 0), np.nanmax(table, 0))
    counts, radius = np.isfinite(table).sum(0), np.full(len(steps), np.nan)
    for count in set(counts) - {1}:
        deviation = np.nanstd(table[:, counts == count], 0, ddof=1)
        radius[counts == count] = student_quantile(count - 1) * deviation / math.sqrt(count)
    return Band(steps, mean, mean - radius, mean + radius)


def _runs_in(path: Path, seen: set[Path]) -> Iterator[Path]:
    if not os.access(path, os.R_OK | os.X_OK) or not path.is_dir() or path.resolve() in seen:
        return
    seen.add(path.resolve())
    if holds_run(path) or (path / NOT_STARTED).is_file():
        yield path
        return
    for child in sorted(path.iterdir(), key=_in_number_order):
        if not child.name.startswith("."):
            yield from _runs_in(child, seen)


def _in_number_order(path: Path) -> list[Any]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[+-]?\d+)?)", path.name, flags=re.ASCII)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _telling_options(runs: Sequence[RunCurves]) -> list[str]:
    """The options that differ. Where the given ones suffice, not those that follow from them."""
    settings = [run.settings for run in runs]
    varied = varied_options(settings)
    given = [key for key in varied if any(key in run.given for run in runs)]
    kinds = [len({repr([s.get(k) for k in keys]) for s in settings}) for keys in (varied, given)]
    return given if kinds[0] == kinds[1] else varied


def _values_at(curve: Curve, steps: np.ndarray, stepwise: bool) -> np.ndarray:
    if stepwise:  # a row's value held from the row before it
        values = curve.values[np.searchsorted(curve.steps, steps).clip(max=len(curve.steps) - 1)]
    else:
        values = np.interp(steps, *curve)
    return np.where((steps >= curve.steps[0]) & (steps <= curve.steps[-1]), values, np.nan)


def _thinned(curve: Curve) -> Curve:
    """Means over equal spans of steps, where a curve has more points than a panel can show."""
    if len(curve.steps) <= _MAX_POINTS:
        return curve
    edges = np.linspace(curve.steps[0], curve.steps[-1], _MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(curve.steps, edges))
    counts = np.diff(starts, append=len(curve.steps))
    return Curve(*(np.add.reduceat(column, starts) / counts for column in curve))


def _repeats(runs: Sequence[RunCurves], by_options: bool) -> list[list[RunCurves]]:
    """A group's first run is the one of which most is known. One seed twice is two experiments."""
    by_settings: dict[str, list[list[RunCurves]]] = defaultdict(list)
    differences = {}
    for run in sorted(runs, key=_how_little_is_known):
        alike = by_settings[run.identity.key]
        for group in alike if run.has_started else chain(*by_settings.values()):
            if not run.has_started:
                fits = is_repeat(run.given, group[0].given)
            elif cause := run.identity.difference(group[0].identity, run.is_unfinished):
                differences[run.path] = f"{group[0].path} and {run.path} may differ in {cause}"
                fits = by_options
            else:
                fits = True
            if fits and all(other.seed != run.seed for other in group):
                group.append(run)
                differences.pop(run.path, None)
                break
        else:
            alike.append([run])
    if differences:
        log.warning(
            f"Some runs with equal options are not pooled: {next(iter(differences.values()))}. "
            "If they are seeds of one experiment, pass --by-options."
        )
    places = {run.path: place for place, run in enumerate(runs)}
    return sorted(chain(*by_settings.values()), key=lambda part: min(places[r.path] for r in part))


def _how_little_is_known(run: RunCurves) -> tuple[Any, ...]:
    known = run.identity
    return not run.has_started, run.is_unfinished, -len(known.changes), known.fingerprints is None


def _name(run: RunCurves) -> str:
    return run.path.absolute().name if run.path.name != ".." else run.path.resolve().name


def _means(points: dict[float, list[float]]) -> Curve:
    steps = sorted(points)
    means = [sum(points[step]) / len(points[step]) for step in steps]
    return Curve(np.array(steps, float), np.array(means, float))


def _places(events: list[Any], logged: list[float]) -> list[float]:
    """The step at which each event's iteration began. Those that the logs have not reached go."""
    places = set()
    for event in events:
        step = event.get("env_steps") if isinstance(event, dict) else None
        if _is_number(step) and step <= logged[-1]:
            began = logged[max(bisect_left(logged, step) - 1, 0)]
            places.add(step if event.get("before_rollout", True) else began)
    return sorted(places)


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, (int, float)) and math.isfinite(value)
