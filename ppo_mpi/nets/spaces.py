"""Walk nested spaces, check values against them, and store them as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.errors import UsageError

Path = tuple[str | int, ...]
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Relative to a bound, what rounding to another float type can add.
_ROUNDING = 1e-5


def leaves(space: Space, role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            if not isinstance(key, (str, int)):
                raise UsageError(
                    f"The {path_name(role, path)} space {space} has the key {key!r}, which cannot "
                    "be saved with the policy. Use text keys."
                )
            yield from leaves(child, role, (*path, key))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        is_keyed = role == "observation" and path and isinstance(path[0], str)
        raise UsageError(
            f"The {path_name(role, path)} space is {space}, of type {type(space).__name__}, which "
            "is not supported. Wrap the environment so that it has only Box, Discrete, "
            "MultiDiscrete and MultiBinary spaces, in any nesting of Dict and Tuple."
            + (
                f" Or leave {path[0]!r} out, by listing the others in --obs-keys."
                if is_keyed
                else ""
            )
        )


def path_name(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def categories(leaf: Any) -> Any:
    """How many values each entry of a Discrete or MultiDiscrete space can take."""
    return leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec


def nest(space: Space, leaf_value: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value in the shape of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(child, leaf_value, (*path, key)) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(child, leaf_value, (*path, i)) for i, child in enumerate(space))
    return leaf_value(path)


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
        low, high = space.start, space.start + (categories(space) - 1)
    if not ((values < low).any() or (values > high).any()):
        return False
    slack = _ROUNDING * (1 + abs(values.astype(np.float64))) if space.dtype.kind == "f" else 0
    with np.errstate(invalid="ignore"):
        return bool((values + slack < low).any() or (values - slack > high).any())


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, space_to_json(s)] for k, s in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space]}
    kind = next(leaf for leaf in _LEAVES if isinstance(space, leaf))
    names = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}
    arrays = {name: _compact(getattr(space, name)) for name in names.get(kind.__name__, ())}
    return {"type": kind.__name__, "shape": list(space.shape), "dtype": str(space.dtype), **arrays}


def space_from_json(saved: dict[str, Any]) -> Space:
    if saved["type"] == "Dict":
        return spaces.Dict([(key, space_from_json(child)) for key, child in saved["items"]])
    if saved["type"] == "Tuple":
        return spaces.Tuple([space_from_json(child) for child in saved["items"]])
    shape, dtype = tuple(saved["shape"]), np.dtype(saved["dtype"]).type

    def array(name: str) -> np.ndarray:
        return np.resize(np.array(saved[name], dtype=dtype), shape)

    if saved["type"] == "Box":
        return spaces.Box(array("low"), array("high"), shape, dtype)
    if saved["type"] == "Discrete":
        typed = {} if dtype is np.int64 else {"dtype": dtype}
        return spaces.Discrete(saved["n"][0], start=saved["start"][0], **typed)
    if saved["type"] == "MultiDiscrete":
        return spaces.MultiDiscrete(array("nvec"), dtype, start=array("start"))
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


def _compact(array: Any) -> list[Any]:
    """One entry if all are equal. Infinities become text, which strict JSON allows."""
    flat = np.ravel(array)
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if np.isfinite(value) else str(value) for value in flat.tolist()]
