"""Whether raw observations fit their space. `predict` and the first steps of a run both ask."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.spaces.nesting import leaves, path_name, pick

# Relative to a bound, what rounding to another float type can add.
_ROUNDING = 1e-5


def parts_of(observation: Any, space: Space) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each leaf's name, space and values. A part that is absent comes as an array of None."""
    for path, leaf in leaves(space, "observation"):
        try:
            values = np.asarray(pick(observation, path))
        except (KeyError, IndexError, TypeError, ValueError):
            values = np.array(None)
        yield path_name("observation", path), leaf, values


def misfit(name: str, space: Any, values: np.ndarray, batch: tuple[int, ...] = ()) -> str | None:
    """Why the values would be misread, as a clause. `batch` is the shape of their leading axis."""
    if values.dtype.kind not in "buif":
        return f"the policy needs {name} as numbers, from {space}"
    if values.shape != (*batch, *space.shape):
        return f"{name} has shape {values.shape}, but the policy takes {(*batch, *space.shape)}"
    # Pixels scaled to [0, 1] would otherwise turn into a black picture, unnoticed.
    if space.dtype.kind != "f" and values.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            if (values.astype(space.dtype) != values).any():
                return f"{name} holds values that are not {space.dtype}, as its space {space} is"
    if not isinstance(space, spaces.Box) and is_out_of_bounds(values, space):
        return f"{name} holds a value outside its space {space}: {values.tolist()}"
    return None


def is_out_of_bounds(values: np.ndarray, space: Any) -> bool:
    low: Any
    high: Any
    if isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    elif isinstance(space, spaces.Box):
        low, high = space.low, space.high
    else:
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = space.start, space.start + (sizes - 1)
    if not ((values < low).any() or (values > high).any()):
        return False
    slack = _ROUNDING * (1 + abs(values.astype(np.float64))) if space.dtype.kind == "f" else 0
    with np.errstate(invalid="ignore"):
        return bool((values + slack < low).any() or (values - slack > high).any())
