"""Compare settings over their seeds: mean, interquartile mean, intervals, and who beats whom."""

import csv
import io
import json
import math
import sys
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ppo_mpi.base.messages import inert, log, show
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.config.values import as_typed, read_count
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.process import launcher_rank

if TYPE_CHECKING:  # what loads NumPy is imported where it is used, so that --help need not wait
    from ppo_mpi.tools.curves import Group, RunCurves

# With fewer, a bootstrap interval misses the true mean in a fifth of all cases or more.
ENOUGH_SEEDS = 5
_UNFINISHED = ("running", "stopped", "failed")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "…": r"\ldots{}",
}
# For each format, tabulate's name of it, and the escapes that keep a run's name from being markup.
_STYLES = {
    "table": ("plain", {}),
    "markdown": ("pipe", {character: f"\\{character}" for character in "\\`*_|<>[]&~$"}),
    "latex": ("latex_raw", _LATEX),
}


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
    run: "RunCurves"
    env_steps: int
    value: float


def main(words: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="runs, or folders of them")
    add("--column", default="episode_return", metavar="NAME", help="the score (episode_return)")
    add("--at", metavar="STEPS", help="score each run at this env step, not at its end")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--format", choices=(*_STYLES, "csv", "json"), type=str.lower)
    add("--json", dest="format", action="store_const", const="json", help="as --format json")
    flags = parser.parse_intermixed_args(words)
    at = None if flags.at is None else read_count("--at", flags.at)
    if launcher_rank() == 0:
        settings, kind = compare_runs(flags.runs, flags.column, at), flags.format or "table"
        for_programs = {"csv": _csv, "json": _json}.get(kind)
        show(for_programs(settings) if for_programs else _table(settings, kind), sys.stdout)
    return 0


def compare_runs(paths: Sequence[Path], column: str, at: int | None) -> list[Setting]:
    """A run's score is its last value of `column`, or its last one up to env step `at`."""
    from ppo_mpi.tools.curves import check_column, group_runs, read_runs

    check_column(column, runs := read_runs(paths))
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


def _scores(group: "Group", column: str, at: int | None) -> list[_Score]:
    scores = []
    some_finished = any(run.status not in _UNFINISHED for run in group.runs)
    for run in sorted(group.runs, key=lambda run: run.options.get("seed", 0)):
        unfinished = at is None and run.status in _UNFINISHED
        steps, values = run.curves.get(column, ((), ()))
        count = len(steps) if at is None else bisect_right(steps, at)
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


def _falls_short(run: "RunCurves", at: int) -> bool:
    # A run ends less than one step of each environment before its limit.
    return bool(run.curves["env_steps"].steps[-1] + run.options.get("num_envs", 1) <= at)


def _setting(group: "Group", own: list[_Score], everyone: list[list[_Score]]) -> Setting:
    import numpy as np

    from ppo_mpi.tools.interval import bootstrap_interval, chance_of_beating, interquartile_mean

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


def _table(settings: Sequence[Setting], kind: str) -> str:
    from tabulate import tabulate

    rivals = [k for k in range(len(settings)) if any(s.beats[k] is not None for s in settings)]
    head = ["no.", "setting", "seeds", "env steps", "mean", "95% interval", "IQM", "95% interval"]
    rows = [head + [f"beats {k + 1}" for k in rivals]]
    for number, s in enumerate(settings, 1):
        steps = " to ".join(f"{n:,}" for n in sorted({min(s.env_steps), max(s.env_steps)}))
        size = max(map(abs, s.scores)) or 1
        digits = max(0, 3 - math.floor(math.log10(size)))  # four of them in the largest score
        figures = (
            " to ".join(f"{value:.{digits}f}" for value in values or ())
            for values in ([s.mean], s.interval, [s.iqm], s.iqm_interval)
        )
        chances = ("" if s.beats[k] is None else f"{s.beats[k]:.2f}" for k in rivals)
        rows.append([str(number), _one_line(s.name), str(len(s.seeds)), steps, *figures, *chances])
    style, escapes = _STYLES[kind]
    cells = [[cell.translate(str.maketrans(escapes)) for cell in row] for row in rows]
    sides = ["left" if name == "setting" else "right" for name in rows[0]]
    return tabulate(cells, "firstrow", style, colalign=sides, disable_numparse=True)


def _csv(settings: Sequence[Setting]) -> str:
    from ppo_mpi.tools.curves import varied_options

    varied = varied_options([setting.options for setting in settings])
    figures = ["seeds", "env_steps", "mean", "low", "high", "iqm", "iqm_low", "iqm_high"]
    rivals = [f"beats_{number}" for number in range(1, len(settings) + 1)]
    rows: list[list[Any]] = [["number", "name", *varied, *figures, *rivals]]
    for number, s in enumerate(settings, 1):
        options = (
            v if type(v) in (int, float) else as_typed(v) for v in map(s.options.get, varied)
        )
        row = [number, s.name, *options, len(s.seeds), min(s.env_steps)]
        row += [s.mean, *(s.interval or ["", ""]), s.iqm, *(s.iqm_interval or ["", ""]), *s.beats]
        rows.append([_not_a_formula(cell) if isinstance(cell, str) else cell for cell in row])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().removesuffix("\n")


def _json(settings: Sequence[Setting]) -> str:
    plain = json.dumps([setting._asdict() for setting in settings], default=str)
    # Strict JSON has no word for an infinite value in env_kwargs.
    return json.dumps(json.loads(plain, parse_constant=str), indent=1)


def _one_line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def _not_a_formula(text: str) -> str:
    """A spreadsheet would run a cell that begins like one."""
    text = _one_line(text).strip()
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


if __name__ == "__main__":
    sys.exit(run_command(main))
