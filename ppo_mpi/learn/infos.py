"""Read the values of `info_keys`: an episode's last for the logs, and every step's for hooks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import on_host
from ppo_mpi.errors import UsageError

# Of one step, by key.
Numbers = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


def numbers_in(info: Mapping[str, Any], keys: Sequence[str]) -> Numbers:
    """Copies, since an environment may use its arrays again. None counts as absent."""
    found = {}
    for key in keys:
        if (value := info.get(key)) is not None:
            try:
                found[key] = np.array(on_host(value), np.float64)
            except (TypeError, ValueError):
                log.warning(
                    f"info[{key!r}] is a {type(value).__name__}, not a number, and is left out."
                )
    return found


def info_values(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Those that can be logged."""
    return {key: array.item() for key, array in numbers_in(info, keys).items() if array.size == 1}


def laid_out(steps: Iterable[tuple[Any, Numbers]], shape: tuple[int, ...]) -> Numbers:
    """An array [*shape, ...] for each key that came up, with each step's value at its place."""
    arrays: Numbers = {}
    for place, numbers in steps:
        for key, value in numbers.items():
            if key not in arrays:
                arrays[key] = np.zeros((*shape, *value.shape))
            _check_shape(key, arrays[key].shape[len(shape) :], value.shape)
            arrays[key][place] = value
    return arrays


def merged_shapes(parts: Iterable[Shapes]) -> Shapes:
    shapes: Shapes = {}
    for key, shape in (item for part in parts for item in part.items()):
        _check_shape(key, shapes.setdefault(key, shape), shape)
    return shapes


def completed(arrays: Numbers, count: int, keys: Sequence[str], shapes: Shapes) -> Numbers:
    """With zeros for the keys that none of these `count` steps had."""
    return {k: arrays[k] if k in arrays else np.zeros((count, *shapes.get(k, ()))) for k in keys}


def _check_shape(key: str, before: tuple[int, ...], now: tuple[int, ...]) -> None:
    if before != now:
        raise UsageError(
            f"info[{key!r}] has the shape {list(before)} at one step and {list(now)} at another. "
            "Give it one shape, or leave it out of info_keys."
        )
