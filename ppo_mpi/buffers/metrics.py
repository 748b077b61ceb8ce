"""A buffer's counts of what came, went and was sampled, and how several buffers' are merged.

A report holds each buffer's own figures, and a merged figure is never fed back into a buffer. That
is what keeps a lifetime total exact however often it is read.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_mpi.errors import UsageError

_COUNTERS = (
    "num_env_steps_added",
    "num_env_steps_evicted",
    "num_episodes_added",
    "num_episodes_evicted",
    "num_env_steps_sampled",
    "num_env_steps_per_sample",
    "num_env_steps_reused",
)
_MEANS = ("env_step_utilization", "sample_age_env_steps", "sample_age_adds")


@dataclass(frozen=True)
class Metric:
    """A count, or with a weight a mean. Both parts add up, so a buffer weighs what it saw."""

    total: int
    weight: int | None = None

    def __add__(self, other: "Metric") -> "Metric":
        weight = None if self.weight is None else self.weight + (other.weight or 0)
        return Metric(self.total + other.total, weight)

    @property
    def figure(self) -> float | int | None:
        if self.weight is None:
            return self.total
        return self.total / self.weight if self.weight else None


Metrics = Mapping[str, Metric]


def merge_reports(reports: Sequence[Metrics]) -> dict[str, float | int | None]:
    """One figure a name. A mean of nothing is None."""
    return {name: metric.figure for name, metric in merge_metrics(reports).items()}


def merge_metrics(reports: Sequence[Metrics]) -> Metrics:
    merged: dict[str, Metric] = {}
    for report in reports:
        for name, metric in report.items():
            if not isinstance(metric, Metric):
                raise UsageError(
                    f"{metric!r} is a figure, not a metric. Merge the results of report()."
                )
            merged[name] = merged[name] + metric if name in merged else metric
    return merged


class Ledger:
    """Everything is an integer, so no figure depends on the order of adding."""

    def __init__(self, window: int) -> None:
        self._lifetime = dict.fromkeys(_COUNTERS, 0)
        self._unread = dict.fromkeys(_COUNTERS, 0)
        # An entry a sample: its steps, then the total over those steps for each of _MEANS.
        self._recent: deque[list[int]] = deque(maxlen=window)

    @property
    def window(self) -> int:
        return self._recent.maxlen or 0

    @window.setter
    def window(self, samples: int) -> None:
        self._recent = deque(self._recent, maxlen=samples)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._lifetime[name] += amount
            self._unread[name] += amount

    def count_sample(
        self, *, steps: int, distinct: int, reused: int, age_steps: int, age_adds: int
    ) -> None:
        self.count(
            num_env_steps_sampled=steps,
            num_env_steps_per_sample=distinct,
            num_env_steps_reused=reused,
        )
        self._recent.append([steps, distinct, age_steps, age_adds])

    def report(self) -> dict[str, Metric]:
        """Every counter and mean. Starts a new interval."""
        report: dict[str, Metric] = {}
        for name in _COUNTERS:
            report[name] = Metric(self._unread[name])
            report[f"{name}_lifetime"] = Metric(self._lifetime[name])
        steps = sum(sample[0] for sample in self._recent)
        for place, name in enumerate(_MEANS, start=1):
            report[name] = Metric(sum(sample[place] for sample in self._recent), steps)
        report["env_step_utilization_lifetime"] = Metric(
            self._lifetime["num_env_steps_per_sample"], self._lifetime["num_env_steps_sampled"]
        )
        self._unread = dict.fromkeys(_COUNTERS, 0)
        return report

    def to_json(self) -> dict[str, Any]:
        return {
            "window": self.window,
            "lifetime": dict(self._lifetime),
            "unread": dict(self._unread),
            "recent": [list(sample) for sample in self._recent],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Ledger":
        ledger = cls(saved["window"])
        ledger._lifetime = {name: int(saved["lifetime"][name]) for name in _COUNTERS}
        ledger._unread = {name: int(saved["unread"][name]) for name in _COUNTERS}
        ledger._recent.extend(list(sample) for sample in saved["recent"])
        return ledger

    def continue_totals(self, metrics: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            self._lifetime[name] += metrics.get(f"{name}_lifetime", 0)

    def absorb(self, other: "Ledger") -> None:
        for name in _COUNTERS:
            self._lifetime[name] += other._lifetime[name]
            self._unread[name] += other._unread[name]
        self._recent.extend(other._recent)
