"""Means with intervals, as table cells and as curves."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np

from benchmarks.studies.runner import IMAGES, Result
from ppo_mpi.tools.interval import interquartile_mean, mean_interval

matplotlib.use("Agg")
SCORE_COLUMNS = "Final policy", "Worst seed", "CPU time"


def cell(values: Sequence[float], digits: int = 0) -> str:
    """The mean, ± half of its 95% interval."""
    interval = mean_interval(values)
    radius = (interval[1] - interval[0]) / 2 if interval else math.nan
    return f"{np.mean(values):,.{digits}f} ± {radius:,.{digits}f}"


def iqm_cell(values: np.ndarray, digits: int) -> str:
    """The interquartile mean, with its 95% bootstrap interval."""
    if np.isinf(interquartile_mean(values)):
        return "not reached"
    resamples = np.random.default_rng(0).choice(sorted(values), (20_000, len(values)))
    low, high = np.quantile(interquartile_mean(resamples), [0.025, 0.975])
    return f"{interquartile_mean(values):,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def finals(results: list[Result]) -> np.ndarray:
    return np.array([result["final"] for result in results])


def score_cells(results: list[Result]) -> list[str]:
    seconds = np.median([result["cpu_seconds"][-1] for result in results])
    return [iqm_cell(finals(results), 0), f"{finals(results).min():,.0f}", f"{seconds:.0f} s"]


def curves(results: list[Result], column: str = "episode_return") -> tuple[np.ndarray, np.ndarray]:
    """Env steps, and [seeds, points] of `column`, over the span that all seeds have."""
    known = [
        np.array([p for p in zip(r["env_steps"], r[column], strict=True) if p[1] is not None]).T
        for r in results
    ]
    steps = np.linspace(max(k[0, 0] for k in known), min(k[0, -1] for k in known), 200)
    return steps, np.array([np.interp(steps, *points) for points in known])


def draw_band(
    axes: Any,
    results: list[Result],
    label: str,
    column: str = "episode_return",
    color: str | None = None,
) -> None:
    """The mean over seeds, in a band from the lowest seed to the highest."""
    steps, values = curves(results, column)
    (line,) = axes.plot(steps / 1000, values.mean(0), label=label, color=color)
    band = values.min(0), values.max(0)
    axes.fill_between(steps / 1000, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="env steps (thousands)", ylabel=column.replace("_", " "))


def grid(rows: int, columns: int) -> tuple[Any, Any]:
    from matplotlib import pyplot

    size = 3.6 * columns, 2.8 * rows
    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")


def save(figure: Any, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(fontsize=8)
    figure.savefig(IMAGES / f"{name}.png", dpi=90)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print()
