"""Bring one environment back to the middle of an episode: from its state, or by replay."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.envs.group import Call, Codecs
from ppo_mpi.errors import UsageError
from ppo_mpi.spaces.observations import Observations
from ppo_mpi.storage.encoding import Unstorable, storable_copy

REPLAY_LIMIT = 30_000
_NO_STATE_OF_THEIR_OWN = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def call_env(env: Any, call: Call) -> None:
    name, arguments = call
    if not env.has_wrapper_attr(name):
        raise UsageError(f"call_envs: the environment has no method {name!r}. Check the name.")
    env.get_wrapper_attr(name)(*storable_copy(arguments))


def generator_state(env: Any) -> Any:
    # The public `np_random` would make an unseeded generator where the environment has none.
    generator = getattr(env.unwrapped, "_np_random", None)
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else {}


def saved_layers(env: Any) -> dict[str, Any]:
    """The `state_dict` of each wrapper and of the environment, outermost first, or None."""
    states: list[Any] = []
    try:
        for layer in _layers(env):
            if isinstance(layer, gym.wrappers.TimeLimit):
                states.append({"elapsed": layer._elapsed_steps})
            else:
                states.append(storable_copy(layer.state_dict()) if _has_state(layer) else None)
    except Unstorable as error:
        return {"states": None, "problem": f"its state_dict holds {error}"}
    return {"states": states, "generator": generator_state(env)}


def restore(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    codecs: Codecs,
    expected: Observations,
) -> str | None:
    """Restore a freshly reset `env`. Returns the reason if that fails. All calls get made."""
    layers, saved = list(_layers(env)), episode["layers"]
    states = saved["states"] if len(saved["states"] or ()) == len(layers) else None
    own_state = states is not None and any(map(_has_state, layers[-1:] + layers[:1]))
    covered = own_state and (
        _has_state(layers[0])
        or all(
            state is not None or isinstance(layer, _NO_STATE_OF_THEIR_OWN)
            for layer, state in zip(layers, states or (), strict=True)
        )
    )
    reason, waiting = None, list(calls)
    if episode["actions"] is None and not covered:
        reason = f"its episode is longer than the {REPLAY_LIMIT:,} steps that are replayed"
    elif not covered:
        obs, ended = None, False
        for obs, _, ended in replay(env, episode, waiting, codecs.action.decode_each):  # noqa: B007
            if ended:
                break
        seen = codecs.observation.encode_each([obs])
        if ended or any(not np.array_equal(array, expected[key]) for key, array in seen.items()):
            reason = saved.get("problem") or (
                "replaying its episode gave another observation; give it state_dict and "
                "load_state_dict, or draw its randomness from self.np_random"
            )
    for _, call in waiting:
        call_env(env, call)
    if states is not None and (own_state or not reason):
        for layer, state in reversed(list(zip(layers, states, strict=True))):
            if isinstance(layer, gym.wrappers.TimeLimit):
                layer._elapsed_steps = state["elapsed"]
            elif state is not None and _has_state(layer):
                layer.load_state_dict(state)
        _set_generator(env, saved["generator"])
    # The environment's own state holds even where a replay through its wrappers went astray.
    return None if own_state else reason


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
    if state:
        env.unwrapped.np_random.bit_generator.state = state


def _has_state(layer: Any) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")


def _layers(env: Any) -> Iterator[Any]:
    yield env
    while isinstance(env, gym.Wrapper):
        env = env.env
        yield env
