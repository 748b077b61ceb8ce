"""Score each run by one figure, and sum up each setting over its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.tools.curves import Curve, Group, RunCurves, check_column, group_runs
from ppo_mpi.tools.interval import bootstrap_interval, chance_of_beating, interquartile_mean

# With fewer, a bootstrap interval misses the true mean in a fifth of all cases or more.
ENOUGH_SEEDS = 5
_UNFINISHED = ("running", "stopped", "failed")


class Setting(NamedTuple):
    """The lists of `runs` to `scores` have one entry for each seed."""

    name: str
    options: dict[str, object]
    runs: list[str]
    seeds: list[int]
    env_steps: list[int]
    scores: list[float]
    mean: float
    interval: tuple[float, float] | None
    iqm: float
    iqm_interval: tuple[float, float] | None
    # For each setting, the chance that a run of this one scores higher. None across tasks.
    beats: list[float | None]


class _Score(NamedTuple):
    run: RunCurves
    env_steps: int
    value: float


def compare_runs(runs: Sequence[RunCurves], column: str, at: int | None) -> list[Setting]:
    """A run's score is its last value of `column`, or its last one up to env step `at`."""
    check_column(column, runs)
    scored = [(group, _scores(group, column, at)) for group in group_runs(runs)]
    scored = [(group, scores) for group, scores in scored if scores]
    if not scored:
        raise UsageError(f"No run has a value of {column} at step {at}. Change --at.")
    settings = [_setting(group, scores, [s for _, s in scored]) for group, scores in scored]
    if few := [len(setting.seeds) for setting in settings if len(setting.seeds) < ENOUGH_SEEDS]:
        log.warning(
            f"Too few seeds: {len(few)} of {len(settings)} settings have fewer than "
            f"{ENOUGH_SEEDS}. Their intervals are too narrow, and their order may be luck."
        )
    return settings


def _scores(group: Group, column: str, at: int | None) -> list[_Score]:
    scores = []
    some_finished = any(run.status not in _UNFINISHED for run in group.runs)
    for run in sorted(group.runs, key=lambda run: run.options.get("seed", 0)):
        unfinished = at is None and run.status in _UNFINISHED
        steps, values = run.curves.get(column, Curve(np.zeros(0), np.zeros(0)))
        count = len(steps) if at is None else int(np.searchsorted(steps, at, "right"))
        if unfinished and some_finished:
            log.warning(f"{run.path} is left out: it is {run.status}, not finished. See --at.")
        elif not count:
            log.warning(
                f"{run.path} is left out: it has logged no {column}{' by then' * bool(at)}."
            )
        elif at is not None and _falls_short(run, at):
            log.warning(f"{run.path} is left out: it has not reached step {at:,}.")
        else:
            scores.append(_Score(run, int(steps[count - 1]), float(values[count - 1])))
            if unfinished:
                log.warning(
                    f"{run.path} is {run.status}, not finished: its score is the one so far."
                )
    if len({repr(score.run.requests) for score in scores}) > 1:
        log.warning(
            f"The runs of {group.name} were not all changed alike: see their changes.jsonl."
        )
    return scores


def _falls_short(run: RunCurves, at: int) -> bool:
    # A run ends less than one step of each environment before its limit.
    return bool(run.curves["env_steps"].steps[-1] + run.options.get("num_envs", 1) <= at)


def _setting(group: Group, own: list[_Score], everyone: list[list[_Score]]) -> Setting:
    values = [score.value for score in own]
    return Setting(
        group.name,
        own[0].run.settings,
        [str(score.run.path) for score in own],
        [score.run.options.get("seed", 0) for score in own],
        [score.env_steps for score in own],
        values,
        float(np.mean(values)),
        bootstrap_interval(values, np.mean),
        float(interquartile_mean(np.array(values))),
        bootstrap_interval(values, interquartile_mean),
        [
            chance_of_beating(values, [score.value for score in other])
            if other is not own and other[0].run.task == own[0].run.task
            else None
            for other in everyone
        ],
    )
