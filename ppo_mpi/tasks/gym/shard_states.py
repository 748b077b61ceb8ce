"""A checkpoint holds each shard's state apart, even where shards are played together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# These have an item for each environment. Any other entry is the same in all shards.
_BY_ENV = {"indices", "carried", "obs", "episodes", "lives"}


def split(state: dict[str, Any], shards: int) -> list[dict[str, Any]]:
    """A collector's state, as each of its shards would have it alone."""
    if shards == 1:
        return [state]
    parts = [_part(state, slice(j, None, shards)) for j in range(shards)]
    for part in parts if state["envs"].get("failures") else ():
        own = [failure for failure in state["envs"]["failures"] if failure[0] in part["indices"]]
        part["envs"]["failures"] = own
    return parts


def joined(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `split`."""
    whole = dict(states[0])
    for name in whole if len(states) > 1 else ():
        parts = [state[name] for state in states]
        if name == "envs":
            whole[name] = joined(parts)
        elif name == "failures":
            whole[name] = [failure for part in parts for failure in part]
        elif name in _BY_ENV:
            whole[name] = _interleaved(parts)
    return whole


def _part(state: dict[str, Any], envs: slice) -> dict[str, Any]:
    part = dict(state)
    for name, value in state.items():
        if name == "envs":
            part[name] = _part(value, envs)
        elif name in _BY_ENV:
            is_dict = isinstance(value, dict)
            part[name] = {k: array[envs] for k, array in value.items()} if is_dict else value[envs]
    return part


def _interleaved(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _interleaved([part[key] for part in parts]) for key in parts[0]}
    is_array = isinstance(parts[0], np.ndarray)
    whole: Any = np.concatenate(parts) if is_array else [item for part in parts for item in part]
    for j, part in enumerate(parts):
        whole[j :: len(parts)] = part
    return whole
