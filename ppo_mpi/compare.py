"""Compare settings over their seeds: mean, interquartile mean, intervals, and who beats whom."""

import csv
import io
import json
import math
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from ppo_mpi.base.messages import inert, log, show
from ppo_mpi.config.arguments import spread
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.config.values import as_typed, read_count
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.process import launcher_rank

if TYPE_CHECKING:  # what loads NumPy is imported where it is used, so that --help need not wait
    from ppo_mpi.tools.curves import Group, RunCurves

_WHOLE = ("finished", None)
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
    """The lists of `runs` to `scores` have one entry for each seed that has a score."""

    name: str
    options: dict[str, object]
    # The keyword arguments among those, under names such as policy_loss.eps.
    arguments: dict[str, object]
    fingerprints: dict[str, str] | None
    changes: list[dict[str, Any]]
    runs: list[str]
    seeds: list[int]
    statuses: list[str | None]
    env_steps: list[int]
    scores: list[float]
    # The seeds that failed or were killed, with a score or not.
    failed: list[int]
    # The run, seed and cause of each that has no score.
    left_out: list[dict[str, Any]]
    mean: float | None
    interval: tuple[float, float] | None
    iqm: float | None
    iqm_interval: tuple[float, float] | None
    # For each setting, the chance that a run of this one scores higher. None across tasks.
    beats: list[float | None]


class _Score(NamedTuple):
    run: "RunCurves"
    env_steps: int = 0
    value: float = math.nan
    # Why the run has none.
    lack: str | None = None


def main(words: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="runs, or folders of them")
    add("--column", default="episode_return", metavar="NAME", help="the score (episode_return)")
    add("--at", metavar="STEPS", help="score each run at this env step, not at its end")
    add("--by-options", action="store_true", help="pool seeds whatever their code")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--format", choices=(*_STYLES, "csv", "json"), type=str.lower)
    add("--json", dest="format", action="store_const", const="json", help="as --format json")
    flags = parser.parse_intermixed_args(words)
    at = None if flags.at is None else read_count("--at", flags.at)
    if launcher_rank() == 0:
        settings = compare_runs(flags.runs, flags.column, at, flags.by_options)
        kind = flags.format or "table"
        for_programs = {"csv": _csv, "json": _json}.get(kind)
        show(for_programs(settings) if for_programs else _table(settings, kind), sys.stdout)
    return 0


def compare_runs(
    paths: Sequence[Path], column: str, at: int | None, by_options: bool = False
) -> list[Setting]:
    """A run's score is its last value of `column`, or its last one up to env step `at`."""
    from ppo_mpi.tools.curves import check_column, group_runs, read_runs

    check_column(column, runs := read_runs(paths, [column]))
    groups = group_runs(runs, by_options=by_options)
    scored = [(group, _scores(group, column, at)) for group in groups]
    everyone = [score for _, scores in scored for score in scores]
    if at is not None and all(score.lack for score in everyone):
        raise UsageError(f"No run has a value of {column} at step {at}. Change --at.")
    for score in (score for score in everyone if score.lack):
        log.warning(f"{score.run.path} is left out: {score.lack}.")
    return [_setting(group, scores, scored) for group, scores in scored]


def _scores(group: "Group", column: str, at: int | None) -> list[_Score]:
    some_finished = not all(run.is_unfinished for run in group.runs)

    def score(run: "RunCurves") -> _Score:
        steps, values = run.curves.get(column, ((), ()))
        count = len(steps) if at is None else bisect_right(steps, at)
        is_outdone = run.is_unfinished and (some_finished or not count)
        if at is None and (is_outdone or run.status == "failed"):
            return _Score(run, lack=f"it is {run.status}")
        if not count:
            return _Score(run, lack=f"it has logged no {column}{' by then' * bool(at)}")
        # A run ends less than one step of each environment before its limit.
        if at and run.curves["env_steps"].steps[-1] + run.options.get("num_envs", 1) <= at:
            return _Score(run, lack=f"it has not reached step {at:,}")
        return _Score(run, int(steps[count - 1]), float(values[count - 1]))

    return [score(run) for run in sorted(group.runs, key=lambda run: run.seed)]


def _setting(
    group: "Group", scores: list[_Score], everyone: list[tuple["Group", list[_Score]]]
) -> Setting:
    from ppo_mpi.tools import interval

    own, identity = [score for score in scores if not score.lack], group.runs[0].identity
    values, beats = [score.value for score in own], []
    for rival, theirs in everyone:
        others = [score.value for score in theirs if not score.lack]
        is_match = rival is not group and identity.has_task_of(rival.runs[0].identity)
        can_tell = is_match and own and others
        beats.append(interval.chance_of_beating(values, others) if can_tell else None)
    return Setting(
        group.name,
        group.runs[0].settings,
        {key: value for key, value in spread(group.runs[0].settings).items() if "." in key},
        identity.fingerprints,
        [change._asdict() for change in identity.changes],
        [str(score.run.path) for score in own],
        [score.run.seed for score in own],
        [score.run.status for score in own],
        [score.env_steps for score in own],
        values,
        [score.run.seed for score in scores if score.run.has_failed],
        [
            {"run": str(run.path), "seed": run.seed, "status": run.status, "cause": lack}
            for run, _, _, lack in scores
            if lack
        ],
        fmean(values) if own else None,
        interval.mean_interval(values),
        float(interval.interquartile_mean(values)) if own else None,
        interval.interquartile_interval(values),
        beats,
    )


def _notes(setting: Setting) -> str:
    """Of the runs that did not finish with a score."""
    notes = [f"{status} and counted" for status in setting.statuses if status not in _WHOLE]
    notes += ["with no score" if r["status"] in _WHOLE else r["status"] for r in setting.left_out]
    return ", ".join(f"{count} {note}" for note, count in Counter(notes).items())


def _varied_arguments(settings: Sequence[Setting]) -> list[str]:
    from ppo_mpi.tools.curves import varied_keys

    return varied_keys([setting.arguments for setting in settings])


def _table(settings: Sequence[Setting], kind: str) -> str:
    from tabulate import tabulate

    rivals = [k for k in range(len(settings)) if any(s.beats[k] is not None for s in settings)]
    arguments = _varied_arguments(settings)
    head = ["no.", "setting", *map(_one_line, arguments), "seeds", "env steps"]
    head += ["mean", "95% interval", "IQM", "95% interval"]
    has_notes = any(map(_notes, settings))
    rows = [head + [f"beats {k + 1}" for k in rivals] + ["incomplete runs"] * has_notes]
    for number, s in enumerate(settings, 1):
        ends = sorted(s.env_steps)
        steps = " to ".join(f"{n:,}" for n in sorted({*ends[:1], *ends[-1:]}))
        size = max(map(abs, s.scores), default=0) or 1
        digits = max(0, 3 - math.floor(math.log10(size)))  # four of them in the largest score
        figures = (
            " to ".join(f"{value:.{digits}f}" for value in values or () if value is not None)
            for values in ([s.mean], s.interval, [s.iqm], s.iqm_interval)
        )
        chances = ("" if s.beats[k] is None else f"{s.beats[k]:.2f}" for k in rivals)
        given = (as_typed(s.arguments.get(key, "")) for key in arguments)
        rows.append([str(number), *map(_one_line, [s.name, *given]), str(len(s.seeds)), steps])
        rows[-1] += [*figures, *chances, *[_notes(s)] * has_notes]
    style, escapes = _STYLES[kind]
    cells = [[cell.translate(str.maketrans(escapes)) for cell in row] for row in rows]
    sides = ["left" if name in ("setting", "incomplete runs") else "right" for name in rows[0]]
    return tabulate(cells, "firstrow", style, colalign=sides, disable_numparse=True)


def _csv(settings: Sequence[Setting]) -> str:
    from ppo_mpi.tools.curves import varied_options

    varied = varied_options([setting.options for setting in settings])
    varied += _varied_arguments(settings)
    figures = ["seeds", "env_steps", "mean", "low", "high", "iqm", "iqm_low", "iqm_high"]
    rivals = [f"beats_{number}" for number in range(1, len(settings) + 1)]
    rows: list[list[Any]] = [["number", "name", *map(_one_line, varied), *figures, *rivals]]
    rows[0] += ["failed", "left_out"]
    for number, s in enumerate(settings, 1):
        values = ((s.options | s.arguments).get(key, "") for key in varied)
        options = (v if type(v) in (int, float) else as_typed(v) for v in values)
        row = [number, s.name, *options, len(s.seeds), min(s.env_steps, default=None)]
        row += [s.mean, *(s.interval or ["", ""]), s.iqm, *(s.iqm_interval or ["", ""]), *s.beats]
        row += [len(s.failed), len(s.left_out)]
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
