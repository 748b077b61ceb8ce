"""The kinds of metric, and how each is merged across the parts that report it.

A report holds each part's own figures, and a merged figure is never fed back into a part. That is
what keeps a lifetime total exact however often it is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ppo_mpi.errors import UsageError


@dataclass(frozen=True)
class Interval:
    """Events since the last report. Merged by adding; successive reports add up too."""

    count: int


@dataclass(frozen=True)
class Lifetime:
    """Events since the start. Merged by adding; a later report replaces an earlier one."""

    count: int


@dataclass(frozen=True)
class Gauge:
    """An amount held now, which can fall. Merged by adding what the parts hold."""

    level: int


@dataclass(frozen=True)
class Mean:
    """A mean kept as its two parts, so that merging weights each part by what it saw."""

    total: float
    weight: float


Metric = Interval | Lifetime | Gauge | Mean
Report = Mapping[str, Metric]


def merge_reports(reports: Sequence[Report]) -> dict[str, float | int | None]:
    """One figure a name, added in list order. A mean of nothing is None."""
    return {name: _figure(metric) for name, metric in merge_metrics(reports).items()}


def merge_metrics(reports: Sequence[Report]) -> Report:
    merged: dict[str, Metric] = {}
    for report in reports:
        for name, metric in report.items():
            merged[name] = _merge(name, merged[name], metric) if name in merged else metric
    return merged


def _merge(name: str, first: Metric, second: Metric) -> Metric:
    match first, second:
        case Interval(a), Interval(b):
            return Interval(a + b)
        case Lifetime(a), Lifetime(b):
            return Lifetime(a + b)
        case Gauge(a), Gauge(b):
            return Gauge(a + b)
        case Mean() as left, Mean() as right:
            return Mean(left.total + right.total, left.weight + right.weight)
    raise UsageError(
        f"'{name}' is {first!r} in one report and {second!r} in another. "
        "Give each kind of metric its own name."
    )


def _figure(metric: Metric) -> float | int | None:
    match metric:
        case Interval(figure) | Lifetime(figure) | Gauge(figure):
            return figure
        case Mean(total, weight):
            return total / weight if weight else None
    raise UsageError(f"{metric!r} is a figure, not a metric. Merge the results of report().")
