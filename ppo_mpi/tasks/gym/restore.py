"""Bring one environment back to the middle of an episode.

It and each of its wrappers load their state. Where one has none, the episode is first re-enacted:
reset as it was, and given the same actions.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.encoding import Unstorable, storable_copy
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.tasks.gym.wrappers import call_env, wrapper_chain

# An episode of more steps than this is not re-enacted.
KEPT_ACTIONS = 30_000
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


def saved_states(env: Any) -> dict[str, Any]:
    """The state of each wrapper and of the environment, outermost first."""
    try:
        states = [_state_of(layer) for layer in wrapper_chain(env)]
    except Unstorable as error:
        return {"states": None, "problem": f"its state_dict holds {error}"}
    except Exception as error:  # the weights must be saved all the same
        return {"states": None, "problem": f"its state_dict raised {error!r}"}
    return {"states": states, "generator": generator_state(env)}


def restore(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    codecs: Codecs,
    expected: Observations,
) -> str | None:
    """Restore a freshly reset `env`. Returns the reason if that fails. All calls get made."""
    layers, saved = list(wrapper_chain(env)), episode["layers"]
    states = saved["states"] if len(saved["states"] or ()) == len(layers) else [None] * len(layers)
    pairs = list(zip(layers, states, strict=True))
    reason, waiting = None, list(calls)

    def arrives() -> bool:
        for obs, _, ended in reenact(env, episode, waiting, codecs.action.decode_each):  # noqa: B007
            if ended:
                return False
        seen = codecs.observation.encode_each([obs])
        return all(np.array_equal(array, expected[key]) for key, array in seen.items())

    if _lacks_state(pairs):
        with _normalizers_held(pairs):
            reason = why_not_reenacted(episode["actions"] is not None, arrives)
        # A state_dict answers for all that it wraps, even where re-enacting goes astray.
        if any(state is not None and _has_state_dict(layer) for layer, state in pairs):
            reason = None
    for _, call in waiting:
        call_env(env, call)
    try:
        unloaded = [key for layer, state in reversed(pairs) for key in _load_into(layer, state)]
    except Exception as error:
        return f"its load_state_dict raised {error!r}"
    _set_generator(env, saved.get("generator"))
    if unloaded:
        return f"its load_state_dict does not restore {unloaded[0]!r}, which its state_dict saves"
    remedy = "give it state_dict and load_state_dict"
    if episode["actions"] is not None:
        remedy += ", or draw its randomness from self.np_random"
    return reason and saved.get("problem", f"{reason}; {remedy}")


def why_not_reenacted(has_actions: bool, arrives: Callable[[], bool]) -> str | None:
    """`arrives` re-enacts an episode, and says whether that led to the saved observation."""
    if not has_actions:
        return f"its episode is longer than the {KEPT_ACTIONS:,} steps whose actions are kept"
    try:
        return None if arrives() else "taking its episode's actions again gave another observation"
    except Exception as error:  # such as a recorded action that is not legal on another course
        return f"taking its episode's actions again raised {type(error).__name__}"


def reenact(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    decode: Callable[[np.ndarray], Any],
) -> Iterator[tuple[Any, Any, bool]]:
    """Yield (observation, reward, ended) for the episode's reset and each of its steps.

    Each of `calls` is made at the moment at which it first was, and removed from the list.
    """
    seed, generator, clock, calls_before = episode["origin"]
    for _ in range(calls_before):
        call_env(env, calls.pop(0)[1])
    obs, _ = env.reset(seed=seed)
    if generator is not None:
        _set_generator(env, generator)
        obs, _ = env.reset()
    yield obs, 0.0, False
    for now, action in enumerate(decode(episode["actions"]), clock):
        while calls and calls[0][0] <= now:
            call_env(env, calls.pop(0)[1])
        obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, reward, bool(terminated or truncated)


def _lacks_state(pairs: list[tuple[Any, Any]]) -> bool:
    for layer, state in pairs:
        if state is None:
            return True
        if getattr(layer, "saves_inner_layers", False):
            break
    return False


@contextmanager
def _normalizers_held(pairs: list[tuple[Any, Any]]) -> Iterator[None]:
    """The saved statistics are those that the expected observation was scaled by."""
    held = []
    for layer, state in pairs:
        if type(layer) is gym.wrappers.NormalizeObservation and layer.update_running_mean:
            _load_into(layer, state)
            layer.update_running_mean = False
            held.append(layer)
    yield
    for layer in held:
        layer.update_running_mean = True


def generator_state(env: Any) -> Any:
    generator = _generator(env)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else {}


def _generator(env: Any) -> Any:
    inner = env.unwrapped
    if type(inner).np_random is gym.Env.np_random:
        # This property would make an unseeded generator where the environment has none.
        return getattr(inner, "_np_random", None)
    try:
        return inner.np_random
    except Exception:  # some libraries have one only between a reset and the episode's end
        return None


def _set_generator(env: Any, state: Any) -> None:
    generator = env.unwrapped.np_random if state else None
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is not None:
        generator.bit_generator.state = state


def _has_state_dict(layer: Any) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")


def _state_of(layer: Any) -> Any:
    """None if the layer's state is not known."""
    if _has_state_dict(layer):
        return storable_copy(layer.state_dict())
    if (paths := _CARRIED.get(type(layer))) is None:
        return None
    return storable_copy({path: reduce(getattr, path.split("."), layer) for path in paths})


def _load_into(layer: Any, state: Any) -> list[Any]:
    """Returns the entries of `state` on which the layer's `load_state_dict` had no effect."""
    if state is None:
        return []
    if not _has_state_dict(layer):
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
    state = _state_of(layer)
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
