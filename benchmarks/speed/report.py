"""Turn the results into Markdown tables and raw JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from benchmarks.speed.comparisons import BARE, COMPILED_PEERS, Duration, Ratio, Run
from benchmarks.speed.measurement import (
    PHASES,
    BenchError,
    Measurement,
    Spread,
    ratio_of,
    require_equal_work,
    speed_ratio,
)
from benchmarks.speed.rounds import Results


@dataclass(frozen=True)
class Verdict:
    """A comparison's figure and whether it meets the target, or why there is no figure."""

    figure: Spread | None
    outcome: str


def judge(comparison: Ratio, results: Results) -> Verdict:
    for run in comparison.runs:
        if run in results.failed:
            return Verdict(None, f"no figure: {run.label} failed")
    ours = results.measured[comparison.run]
    theirs = results.measured[comparison.baseline]
    try:
        require_equal_work(ours if comparison.baseline.label == BARE else ours + theirs)
    except BenchError as error:
        return Verdict(None, f"refused: {error}")
    figure, sign = speed_ratio(ours, theirs), 1
    if isinstance(comparison, Duration):
        figure, sign = ratio_of(*([m.whole_seconds for m in ms] for ms in (ours, theirs))), -1
    if comparison.target is None:
        return Verdict(figure, "")
    return Verdict(figure, "met" if sign * (figure.median - comparison.target) >= 0 else "missed")


def markdown(results: Results) -> str:
    measured = [(run, results.measured[run]) for run in results.runs if run in results.measured]
    timed = [(run, ms) for run, ms in measured if ms[0].phase_seconds]
    tables = [
        _table(
            ["Workload", "Comparison", "Environments", "Median", "Range", "Target", "Result"],
            [_comparison_row(c, results) for c in results.comparisons],
        ),
        _table(
            [
                *("Workload", "Run", "Setting", "Env steps/s", "Range"),
                *(
                    "Gradient steps an iteration",
                    "Start-up (s)",
                    "Whole (s)",
                    "Largest process (GB)",
                ),
            ],
            [_run_row(run, ms) for run, ms in measured],
        ),
        _table(
            ["Workload", "Run", "Environment", "Acting", "Learning", "Waiting", "Other"],
            [_time_row(run, ms) for run, ms in timed],
        ),
    ]
    return "\n\n".join(table for table in tables if table)


def raw_figures(results: Results) -> dict[str, object]:
    return {
        "runs": [
            {
                "workload": asdict(run.workload),
                "run": run.label,
                "rounds": [asdict(m) | {"rate": m.rate} for m in results.measured.get(run, [])],
                "error": results.failed.get(run),
            }
            for run in results.runs
        ],
        "comparisons": [
            {"workload": c.run.workload.name, "comparison": c.label, "target": c.target}
            | asdict(judge(c, results))
            for c in results.comparisons
        ],
    }


def _environments(run: Run, results: Results) -> str:
    """Ours are told by what the run recorded, and not by what it was asked for."""
    vector = results.measured[run][0].setting.get("vector")
    return "compiled" if vector == "compiled" or run.label in COMPILED_PEERS else "Python"


def _comparison_row(comparison: Ratio, results: Results) -> list[str]:
    verdict = judge(comparison, results)
    kinds = [_environments(run, results) for run in comparison.runs if run in results.measured]
    sign = "≤" if isinstance(comparison, Duration) else "≥"
    figure = verdict.figure
    return [
        comparison.run.workload.name,
        comparison.label,
        f"unlike: {' / '.join(kinds)}" if len(set(kinds)) > 1 else "".join(kinds[:1]),
        f"{figure.median:.2f}×" if figure else "",
        f"{figure.low:.2f}–{figure.high:.2f}" if figure else "",
        "" if comparison.target is None else f"{sign} {comparison.target:g}×",
        verdict.outcome,
    ]


def _run_row(run: Run, ms: Sequence[Measurement]) -> list[str]:
    rate = Spread.of([m.rate for m in ms])
    digits = 0 if rate.median > 100 else 2
    grad_steps = ms[0].grad_steps * run.workload.iteration_steps / ms[0].env_steps
    return [
        run.workload.name,
        run.label,
        ", ".join(f"{key} {value}" for key, value in ms[0].setting.items()),
        f"{rate.median:,.{digits}f}",
        f"{rate.low:,.{digits}f}–{rate.high:,.{digits}f}",
        f"{grad_steps:g}",
        f"{Spread.of([m.startup_seconds for m in ms]).median:.1f}",
        f"{Spread.of([m.whole_seconds for m in ms]).median:.1f}",
        f"{max(m.peak_bytes for m in ms) / 1e9:.2f}",
    ]


def _time_row(run: Run, ms: Sequence[Measurement]) -> list[str]:
    total = sum(m.seconds for m in ms)
    shares = [sum(m.phase_seconds[phase] for m in ms) / total for phase in PHASES]
    return [run.workload.name, run.label, *(f"{s:z.0%}" for s in [*shares, 1 - sum(shares)])]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    body = list(rows)
    if not body:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
