"""Curves over the env step: "step:value,step:value", with rising steps.

`schedule` moves any live number along one. `batch_schedule` is one that jumps at its points, and
`lr_schedule=linear` is a factor of the step size that follows 0:1,total_steps:0.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from ppo_mpi.config.options import OPTIONS, Config


@lru_cache(maxsize=64)
def points_of(curve: str | None) -> list[tuple[int, float]]:
    """Of a curve as the config holds it."""
    pairs = (point.split(":") for point in curve.split(",")) if curve else ()
    return [(int(step), float(value)) for step, value in pairs]


def scheduled_values(schedule: Mapping[str, str], env_steps: int) -> dict[str, float]:
    values = {name: _value_at(points_of(curve), env_steps) for name, curve in schedule.items()}
    return {n: round(value) if OPTIONS[n].kind == "int" else value for n, value in values.items()}


def batch_sizes_passed(config: Config, env_steps: int) -> list[int]:
    return [int(size) for step, size in points_of(config.batch_schedule) if step <= env_steps]


def scheduled_lr(plan: Config, env_steps: int) -> float:
    """The step size of an iteration that starts after `env_steps`."""
    if plan.lr_schedule == "linear" and plan.total_steps:
        return plan.lr * _value_at([(0, 1.0), (plan.total_steps, 0.0)], env_steps)
    return plan.lr


def _value_at(points: Sequence[tuple[int, float]], step: int) -> float:
    """Linear between the points. Before the first and after the last, that point's value holds."""
    for (start, first), (end, last) in pairwise(points):
        if step < end:
            return first + (last - first) * max(0, step - start) / (end - start)
    return points[-1][1]
