"""Read runs' logs as curves over env steps, and group the runs that differ only in their seed."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ppo_mpi.config import OPTIONS
from ppo_mpi.errors import UsageError
from ppo_mpi.job.steering import DERIVED_SOURCES
from ppo_mpi.options.files import read_config
from ppo_mpi.storage.files import check_format, read_json, read_rows
from ppo_mpi.storage.names import CHANGES, CONFIG, EPOCHS, METRICS, SUMMARY, holds_run

_OF_METRICS = ("episode_return", "eval_return", "batch_size", "noise_scale", "steps_per_second")
_OF_EPOCHS = ("loss_policy", "loss_value", "entropy")
_SIZES = frozenset({"batch_size", "num_envs", "rollout_steps"})
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {name for name, option in OPTIONS.items() if option.group == "Output"} | {
    "seed",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "timeout",
}
_MAX_POINTS = 300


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
    curves: dict[str, Curve]
    resizes: list[float]
    resumes: list[float]
    # The changes that were asked for, and so not made by the run's own schedule or controller.
    requests: list[Any]


class Group(NamedTuple):
    label: str
    runs: list[RunCurves]


def read_run(path: Path) -> RunCurves:
    """It takes no lock, and leaves out torn lines, so the run may be live."""
    if not holds_run(path):
        raise UsageError(f"There is no run in {path}. Name run folders.")
    summary = read_json(path / SUMMARY)
    check_format(summary.get("format"), path)
    points: dict[str, dict[float, list[float]]] = {name: {} for name in _OF_METRICS + _OF_EPOCHS}
    step_of: dict[float, float] = {}
    for log, names in (METRICS, _OF_METRICS), (EPOCHS, _OF_EPOCHS):
        for row, _ in read_rows(path / log):
            iteration = row.get("iteration")
            if not _is_number(iteration):
                continue
            if log == METRICS and _is_number(row.get("env_steps")):
                step_of[iteration] = row["env_steps"]
            if iteration in step_of and row.get("phase", "policy") == "policy":
                for name in (name for name in names if _is_number(row.get(name))):
                    points[name].setdefault(step_of[iteration], []).append(row[name])
    changes = [row for row, _ in read_rows(path / CHANGES) if isinstance(row.get("values"), dict)]
    resizes = [row for row in changes if _SIZES & row["values"].keys()]
    logged = sorted({0, *step_of.values()})
    return RunCurves(
        path,
        read_config(path / CONFIG),
        {name: _means(found) for name, found in points.items() if found},
        _places(resizes, logged),
        _places(summary.get("resumes") or [], logged),
        [(r.get("epoch"), r["values"]) for r in changes if r.get("source") not in DERIVED_SOURCES],
    )


def group_runs(runs: Sequence[RunCurves], separate: bool = False) -> list[Group]:
    parts = [[run] for run in runs] if separate else _repeats(runs)
    names = Counter(_name(run) for run in runs)
    settings = [_settings(part[0]) for part in parts]
    varied = [key for key in OPTIONS if len({repr(s.get(key)) for s in settings}) > 1]
    labels = []
    for part, own in zip(parts, settings, strict=True):
        first = _name(part[0]) if names[_name(part[0])] == 1 else str(part[0].path)
        if len(part) == 1:
            labels.append(first + ("" if part[0].curves else " (nothing logged yet)"))
            continue
        # Options name a group only where they are few and tell it from every other.
        telling = 0 < len(varied) <= 3 and settings.count(own) == 1
        name = ", ".join(f"{key}={own.get(key)}" for key in varied) if telling else f"{first}, …"
        labels.append(f"{name} ({len(part)} seeds)")
    return list(map(Group, labels, parts))


def band_of(curves: Sequence[Curve], stepwise: bool = False) -> Band:
    """At each step, the mean and the range of the curves that reach it."""
    curves = curves if stepwise else [_thinned(curve) for curve in curves]
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    table = np.array([_values_at(curve, steps, stepwise) for curve in curves])
    return Band(steps, np.nanmean(table, 0), np.nanmin(table, 0), np.nanmax(table, 0))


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


def _repeats(runs: Sequence[RunCurves]) -> list[list[RunCurves]]:
    """One seed twice means two experiments, which then differ in what was asked of them live."""
    groups = []
    for alike in _partition(runs, _settings):
        for part in [alike] if _seeds_differ(alike) else _partition(alike, lambda r: r.requests):
            groups += [part] if _seeds_differ(part) else [[run] for run in part]
    return groups


def _partition(runs: Sequence[RunCurves], key: Any) -> list[list[RunCurves]]:
    parts = defaultdict(list)
    for run in runs:
        parts[repr(key(run))].append(run)
    return list(parts.values())


def _seeds_differ(runs: Sequence[RunCurves]) -> bool:
    return len({run.options.get("seed") for run in runs}) == len(runs)


def _settings(run: RunCurves) -> dict[str, Any]:
    return {key: value for key, value in sorted(run.options.items()) if key not in _INCIDENTAL}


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
