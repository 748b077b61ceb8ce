"""Wrappers: looking through them, loading the user's, and those of Atari's preprocessing."""

import inspect
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.base.secrets import notice
from ppo_mpi.config.literals import split_call
from ppo_mpi.config.naming import load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.learn.state import Call

_EXAMPLE = "'gymnasium.wrappers:TimeLimit(max_episode_steps=200)'"
FRAME_SKIP = 4


class Inserted(gym.Wrapper):
    """The trainer's own, which is no part of the task."""


class InsertedInVector(gym.vector.VectorWrapper):
    """The same, around a vector environment."""


def wrapper_chain(env: Any) -> Iterator[Any]:
    """Each of the task's wrappers from the outermost in, and then the environment."""
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        if not isinstance(env, (Inserted, InsertedInVector)):
            yield env
        env = env.env
    yield env


def all_layers(env: Any) -> Iterator[Any]:
    """Every wrapper, a VecEnv's too, and the environment or a vector environment's members."""
    yield env
    held = vars(env)
    inner = [held[name] for name in ("env", "aec_env", "venv") if name in held]
    for layer in inner or (held["envs"] if isinstance(held.get("envs"), list) else ()):
        yield from all_layers(layer) if hasattr(layer, "unwrapped") else ()


def attribute_of(env: Any, name: str) -> Any:
    """From the outermost layer that has it, or else from a vector environment's first member."""
    inner = env.unwrapped
    for layer in *wrapper_chain(env), inner, getattr(inner, "venv", None):
        if hasattr(layer, name):
            return getattr(layer, name)
    return inner.call("get_wrapper_attr", name)[0] if members_have(inner, name) else None


def action_masks_of(vector_env: Any) -> Callable[[], Any] | None:
    own = getattr(vector_env, "action_masks", None)
    if not own and members_have(vector_env, "action_masks"):
        return partial(vector_env.unwrapped.call, "action_masks")
    return own


def members_have(vector_env: Any, name: str) -> bool:
    """Whether it is made of single environments, which have this attribute."""
    inner = vector_env.unwrapped
    return holds_singles(inner) and bool(inner.call("has_wrapper_attr", name)[0])


def holds_singles(inner: Any) -> bool:
    holders = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv
    return isinstance(inner, holders) or getattr(inner, "holds_singles", False)


def call_env(env: Any, call: Call) -> None:
    name, arguments = call
    if not callable(method := attribute_of(env, name)):
        raise UsageError(f"call_envs: the environment has no method {name!r}. Check the name.")
    method(*storable_copy(arguments))


class Wrapper(NamedTuple):
    function: Callable[..., Any]
    # What follows the environment in the call.
    arguments: list[Any]
    keywords: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        # Copied, so that no two environments share a list that one of them changes.
        return self.function(env, *deepcopy(self.arguments), **deepcopy(self.keywords))

    def __str__(self) -> str:
        return name_of(self.function)


def load_wrappers(config: Config) -> list[Wrapper]:
    """Their arguments are checked here, before any environment is made."""
    wrappers = [_load(wrapper) for wrapper in config.wrappers]
    for wrapper in wrappers:
        try:
            bind = inspect.signature(wrapper.function).bind
            # Only here does a secret that is given by position get its name.
            notice(bind(None, *wrapper.arguments, **wrapper.keywords).arguments)
        except TypeError as error:
            given = "these arguments" if wrapper.arguments or wrapper.keywords else "it alone"
            raise UsageError(
                f"The wrapper {wrapper} cannot be called on an environment with {given}: {error}. "
                f"Write its arguments after its name, as in {_EXAMPLE}."
            ) from None
    return wrappers


def _load(wrapper: Named) -> Wrapper:
    name, arguments, keywords = split_call(wrapper, "wrappers")
    return Wrapper(load_named(name, "wrappers"), arguments, keywords)


def stacked(env: gym.Env, config: Config) -> gym.Env:
    if not config.frame_padding:
        return gym.wrappers.FrameStackObservation(env, config.frame_stack)
    space = env.observation_space
    stack = gym.wrappers.FrameStackObservation(env, config.frame_stack, padding_type="zero")
    try:
        # The wrapper's own zeros, and a padding that it is given, keep within the space's bounds.
        flat = np.broadcast_to(config.frame_padding, gym.spaces.flatdim(space))
        stack.padding_value = gym.spaces.unflatten(space, flat.copy())
    except ValueError:
        raise UsageError(
            f"frame_padding does not fit the observation space {space}. It takes Boxes, and one "
            "number, or one for each of their values."
        ) from None
    return stack


def ale_settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For `gym.make`. The wrappers skip frames and repeat actions, so the emulator must not."""
    # The preprocessing reads the screen itself, and a grey one is the cheapest to throw away.
    return kwargs | {"frameskip": 1, "repeat_action_probability": 0.0, "obs_type": "grayscale"}


def atari_preprocessed(env: Any, kwargs: dict[str, Any]) -> gym.Env:
    """`kwargs` are those that `ale_settings` replaced, or none for a user's own factory."""
    if not hasattr(env.unwrapped, "ale"):
        raise UsageError("atari_preprocessing needs an ALE game. Pass --no-atari-preprocessing.")
    import_extra("cv2", "atari", "Atari preprocessing")
    env = StickyActions(env, kwargs.get("repeat_action_probability", 0.0))
    try:
        env = gym.wrappers.AtariPreprocessing(env, frame_skip=kwargs.get("frameskip", FRAME_SKIP))
    except (ValueError, TypeError, AssertionError) as error:
        raise UsageError(
            f"atari_preprocessing does not fit this game: {error} Pass --no-atari-preprocessing, "
            "or have your factory make it with frameskip=1."
        ) from error
    # A factory may have added wrappers of its own, or left ALE's sticky actions on.
    return SavedGame(env) if kwargs else env


class StickyActions(gym.Wrapper):
    """Each frame keeps the last action by chance. ALE's own version hides that action's state."""

    def __init__(self, env: gym.Env, chance: float) -> None:
        super().__init__(env)
        self._chance = chance
        self.held_action: Any = None

    def reset(self, **options: Any) -> Any:
        self.held_action = np.zeros(self.action_space.shape or (), self.action_space.dtype)[()]
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        if not self._chance or self.np_random.random() >= self._chance:
            self.held_action = action
        return self.env.step(self.held_action)


class SavedGame(gym.Wrapper):
    """Saves the emulator, the held action and the screens of the preprocessing."""

    saves_inner_layers = True

    def state_dict(self) -> dict[str, Any]:
        emulator = self.get_wrapper_attr("ale").cloneState(include_rng=True).serialize()
        return {
            "emulator": np.frombuffer(emulator, np.uint8),
            "action": np.array(self.get_wrapper_attr("held_action")),
            "screens": np.array(self.get_wrapper_attr("obs_buffer")),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from ale_py import ALEState

        self.get_wrapper_attr("ale").restoreState(ALEState(state["emulator"].tobytes()))
        self.set_wrapper_attr("held_action", state["action"][()])
        self.set_wrapper_attr("obs_buffer", list(state["screens"].copy()))
