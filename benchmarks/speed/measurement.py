"""One timed run, and the statistics over several."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

PHASES = ("env", "act", "learn", "wait")


class BenchError(Exception):
    """A run gave no usable figure, or two runs cannot be compared."""


@dataclass(frozen=True)
class Measurement:
    """The steady state of one run: everything after its first iteration."""

    env_steps: int
    grad_steps: int
    seconds: float
    startup_seconds: float
    phase_seconds: dict[str, float] = field(default_factory=dict)
    setting: dict[str, str | int] = field(default_factory=dict)
    # From launch to exit.
    whole_seconds: float = 0.0
    peak_bytes: int = 0

    @property
    def rate(self) -> float:
        return self.env_steps / self.seconds


def steady_state(
    rows: Sequence[Mapping[str, float]], startup_seconds: float, setting: dict[str, str | int]
) -> Measurement:
    """Measure from the end of the first row to the end of the last. Counters are cumulative."""
    if len(rows) < 2:
        raise BenchError(f"a steady rate needs at least 2 iterations; the run made {len(rows)}")
    first, last = rows[0], rows[-1]
    return Measurement(
        env_steps=int(last["env_steps"] - first["env_steps"]),
        grad_steps=int(last["grad_steps"] - first["grad_steps"]),
        seconds=last["seconds"] - first["seconds"],
        startup_seconds=startup_seconds,
        phase_seconds={
            phase: sum(row[f"time_{phase}"] for row in rows[1:])
            for phase in PHASES
            if f"time_{phase}" in first
        },
        setting=setting,
    )


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


def require_equal_work(measurements: Sequence[Measurement]) -> None:
    """Refuse runs that differ in counted optimiser steps per env step.

    Runs differ in length, since equal lengths would time one side for a blink or the other for
    minutes. So the counts are compared as exact fractions.
    """
    work = {Fraction(m.grad_steps, m.env_steps) for m in measurements}
    if len(work) > 1:
        found = " and ".join(str(fraction) for fraction in sorted(work))
        raise BenchError(f"gradient steps per env step differ: {found}")


def speed_ratio(over: Sequence[Measurement], under: Sequence[Measurement]) -> Spread:
    return ratio_of([m.rate for m in over], [m.rate for m in under])


def ratio_of(over: Sequence[float], under: Sequence[float]) -> Spread:
    """Of the medians, with the lowest and highest ratio within one round."""
    by_round = [a / b for a, b in zip(over, under, strict=True)]
    return Spread(statistics.median(over) / statistics.median(under), min(by_round), max(by_round))
