"""Bring one environment back to the middle of an episode: from its state, or by replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.encoding import Unstorable, storable_copy
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.observations import Observations
from ppo_mpi.tasks.gym.layers import has_state_dict, layers_of, load_into, state_of

REPLAY_LIMIT = 30_000


def call_env(env: Any, call: Call) -> None:
    name, arguments = call
    if not env.has_wrapper_attr(name):
        raise UsageError(f"call_envs: the environment has no method {name!r}. Check the name.")
    env.get_wrapper_attr(name)(*storable_copy(arguments))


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


def saved_layers(env: Any) -> dict[str, Any]:
    """The state of each wrapper and of the environment, outermost first."""
    try:
        states = [state_of(layer) for layer in layers_of(env)]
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
    layers, saved = list(layers_of(env)), episode["layers"]
    states = saved["states"] if len(saved["states"] or ()) == len(layers) else [None] * len(layers)
    pairs = list(zip(layers, states, strict=True))
    reason, waiting = None, list(calls)
    if _needs_replay(pairs):
        with _normalizers_held(pairs):
            reason = _replay_to_the_end(env, episode, waiting, codecs, expected)
        # A state_dict answers for all that it wraps, even where a replay goes astray.
        if any(state is not None and has_state_dict(layer) for layer, state in pairs):
            reason = None
    for _, call in waiting:
        call_env(env, call)
    try:
        unloaded = [key for layer, state in reversed(pairs) for key in load_into(layer, state)]
    except Exception as error:
        return f"its load_state_dict raised {error!r}"
    _set_generator(env, saved.get("generator"))
    if unloaded:
        return f"its load_state_dict does not restore {unloaded[0]!r}, which its state_dict saves"
    return reason and saved.get("problem", reason)


def _needs_replay(pairs: list[tuple[Any, Any]]) -> bool:
    for layer, state in pairs:
        if state is None:
            return True
        if getattr(layer, "saves_inner_layers", False):
            break
    return False


def _replay_to_the_end(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    codecs: Codecs,
    expected: Observations,
) -> str | None:
    remedy = "give it state_dict and load_state_dict"
    if episode["actions"] is None:
        return f"its episode is longer than the {REPLAY_LIMIT:,} steps that are replayed; {remedy}"
    astray = f"{remedy}, or draw its randomness from self.np_random"
    try:
        for obs, _, ended in replay(env, episode, calls, codecs.action.decode_each):  # noqa: B007
            if ended:
                break
        seen = codecs.observation.encode_each([obs])
    except Exception as error:  # such as a recorded action that is not legal on another course
        return f"replaying its episode raised {type(error).__name__}; {astray}"
    if ended or any(not np.array_equal(array, expected[key]) for key, array in seen.items()):
        return f"replaying its episode gave another observation; {astray}"
    return None


@contextmanager
def _normalizers_held(pairs: list[tuple[Any, Any]]) -> Iterator[None]:
    """The saved statistics are those that the expected observation was scaled by."""
    held = []
    for layer, state in pairs:
        if type(layer) is gym.wrappers.NormalizeObservation and layer.update_running_mean:
            load_into(layer, state)
            layer.update_running_mean = False
            held.append(layer)
    yield
    for layer in held:
        layer.update_running_mean = True


def replay(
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


def _set_generator(env: Any, state: Any) -> None:
    generator = env.unwrapped.np_random if state else None
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is not None:
        generator.bit_generator.state = state
