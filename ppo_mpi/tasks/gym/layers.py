"""Save and load the state of an environment and of each wrapper around it."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.encoding import storable_copy

# Gymnasium's wrappers have no state_dict. These attributes are all that they carry between steps.
_CARRIED: dict[type, tuple[str, ...]] = {
    gym.wrappers.OrderEnforcing: (),
    gym.wrappers.PassiveEnvChecker: (),
    gym.wrappers.TimeLimit: ("_elapsed_steps",),
    gym.wrappers.FrameStackObservation: ("obs_queue",),
    gym.wrappers.NormalizeObservation: ("obs_rms.mean", "obs_rms.var", "obs_rms.count"),
    gym.wrappers.NormalizeReward: (
        *("return_rms.mean", "return_rms.var", "return_rms.count"),
        "discounted_reward",
    ),
}


def layers_of(env: Any) -> Iterator[Any]:
    """Outermost first."""
    yield env
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        env = env.env
        yield env


def attribute_of(env: Any, name: str) -> Any:
    """From the outermost layer that has it, or else from a vector environment's first member."""
    inner = env.unwrapped
    for layer in *layers_of(env), getattr(inner, "venv", None):
        if hasattr(layer, name):
            return getattr(layer, name)
    return inner.call("get_wrapper_attr", name)[0] if members_have(inner, name) else None


def members_have(vector_env: Any, name: str) -> bool:
    """Whether it is made of single environments, which have this attribute."""
    inner = vector_env.unwrapped
    return holds_singles(inner) and bool(inner.call("has_wrapper_attr", name)[0])


def holds_singles(inner: Any) -> bool:
    holders = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv
    return isinstance(inner, holders) or getattr(inner, "holds_singles", False)


def has_state_dict(layer: Any) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")


def state_of(layer: Any) -> Any:
    """None if the layer's state is not known."""
    if has_state_dict(layer):
        return storable_copy(layer.state_dict())
    if (paths := _CARRIED.get(type(layer))) is None:
        return None
    return storable_copy({path: reduce(getattr, path.split("."), layer) for path in paths})


def load_into(layer: Any, state: Any) -> list[Any]:
    """Returns the entries of `state` on which the layer's `load_state_dict` had no effect."""
    if state is None:
        return []
    if not has_state_dict(layer):
        for path in _CARRIED.get(type(layer), ()):
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, layer), name, storable_copy(state[path]))
        return []
    before = _entries(layer)
    layer.load_state_dict(storable_copy(state))
    after = _entries(layer)
    # An entry that moved is trusted: an emulator's bytes need not come back as they went in.
    return [
        key
        for key in before
        if key in after and isinstance(state, Mapping) and key in state
        if _equal(before[key], after[key]) and not _equal(after[key], state[key])
    ]


def _entries(layer: Any) -> Mapping[Any, Any]:
    state = state_of(layer)
    return state if isinstance(state, Mapping) else {}


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.random.Generator) and isinstance(second, np.random.Generator):
        return _equal(first.bit_generator.state, second.bit_generator.state)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_equal, first, second))
    try:
        return np.array_equal(first, second, equal_nan=True)
    except (TypeError, ValueError):  # not numbers
        return repr(first) == repr(second)
