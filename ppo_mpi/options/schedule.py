"""The `schedule` option: live numbers as piecewise-linear functions of the env step."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

from ppo_mpi.config import OPTIONS


@lru_cache(maxsize=64)
def points_of(curve: str) -> list[tuple[int, float]]:
    """Of a curve as the config holds it: "step:value,step:value", with rising steps."""
    pairs = (point.split(":") for point in curve.split(","))
    return [(int(step), float(value)) for step, value in pairs]


def scheduled_values(schedule: Mapping[str, str], env_steps: int) -> dict[str, float]:
    """Before a curve's first point and after its last, that point's value holds."""
    values = {name: _value_at(points_of(curve), env_steps) for name, curve in schedule.items()}
    return {n: round(value) if OPTIONS[n].kind == "int" else value for n, value in values.items()}


def _value_at(points: list[tuple[int, float]], step: int) -> float:
    for (start, first), (end, last) in pairwise(points):
        if step < end:
            return first + (last - first) * max(0, step - start) / (end - start)
    return points[-1][1]
