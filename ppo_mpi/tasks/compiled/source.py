"""Decide whether a run's environments are compiled, trying a twin against Gymnasium first."""

from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.compiled.env import NOT_COMPILED, CompiledEnv, CompiledMujocoEnv
from ppo_mpi.tasks.compiled.twins import TWINS
from ppo_mpi.tasks.compiled.watch import patch_in
from ppo_mpi.tasks.gym.factory import logging_warnings
from ppo_mpi.tasks.gym.group import EnvGroup, GroupSpec, Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from ppo_mpi.tasks.gym.wrappers import wrapper_chain

# What `gymnasium.make` adds. Compiled code keeps the time limit, and the others change nothing.
_ADDED = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
UNCOMPILED = "The environment runs uncompiled, and so more slowly: {}."
_DIFFERS = "its twin's {} differ from Gymnasium's"
# From random states, or else along an episode.
_TRIAL_STATES, _TRIAL_STEPS = 128, 8
# Gymnasium computes parts of some tasks in float32.
_TOLERANCE = 1e-5


class CompiledSource(NamedTuple):
    spec: GroupSpec
    # For a twin: makes Gymnasium's own environment.
    original: Callable[[], Any] | None = None
    # Why a resumed run must leave the compiled environments, once it has loaded them.
    obstacle: str | None = None

    def group(self, indices: Sequence[int], seeds: Seeds) -> EnvGroup:
        from ppo_mpi.tasks.compiled.group import CompiledEnvs  # which imports Numba

        # Compiled code can reach no attribute, and no generator but its own.
        return CompiledEnvs(self.spec._replace(is_known=True), indices, seeds)


class _Obstacle(Exception):
    """Why the environment cannot be compiled."""


def choose_compiled(source: EnvSource, is_resumed: bool) -> CompiledSource | None:
    """`source` makes the uncompiled environments. Every rank comes to the same answer."""
    config, is_own = source.config, own_env(source) is not None
    if config.vector not in ("auto", "compiled"):
        return None
    try:
        compiled = _own(source) if is_own else _twin(source)
        _check_numba()
        if config.env_restarts:
            compiled = compiled._replace(obstacle="env_restarts needs environments in Python")
        if compiled.obstacle and not is_resumed:
            raise _Obstacle(compiled.obstacle)
    except _Obstacle as why:
        if config.vector == "compiled":
            message = f"The environment cannot be compiled: {why}. Use --vector sync."
            raise UsageError(message) from None
        if is_own:
            log.warning(UNCOMPILED.format(why))
        return None
    return compiled


def own_env(source: EnvSource) -> CompiledEnv | None:
    """A user's CompiledEnv, whether or not it runs compiled."""
    env = source.spares[0].unwrapped if source.vector == "sync" else None
    return env if isinstance(env, CompiledEnv) else None


def _check_numba() -> None:
    try:
        import numba
    except Exception as error:  # as beside a NumPy that is too new for it
        raise _Obstacle(f"Numba cannot be imported ({error})") from None
    if getattr(numba.config, "DISABLE_JIT", False):
        raise _Obstacle("NUMBA_DISABLE_JIT is set")


def _own(source: EnvSource) -> CompiledSource:
    *wrappers, inner = wrapper_chain(source.spares[0])
    if others := [layer for layer in wrappers if type(layer) not in _ADDED]:
        raise _Obstacle(f"it is wrapped in {type(others[0]).__name__}")
    kind = type(inner)
    own = [name for name in NOT_COMPILED if getattr(kind, name) is not getattr(CompiledEnv, name)]
    obstacle = f"it overrides {own[0]}, which compiled code would not call" if own else None

    def make() -> CompiledEnv:
        *wrappers, inner = wrapper_chain(source.single())
        limits = [getattr(layer, "_max_episode_steps", None) for layer in wrappers]
        inner.max_episode_steps = min(
            filter(None, [*limits, inner.max_episode_steps]), default=None
        )
        return inner

    return CompiledSource(source.group_spec()._replace(make=make), None, obstacle)


def _twin(source: EnvSource) -> CompiledSource:
    make = _twin_maker(source)
    try:
        twin = make()
    except UsageError as error:  # such as a value of a type that only Gymnasium takes
        raise _Obstacle(str(error).rstrip(".")) from None
    with closing(twin), closing(source.single()) as env:
        patch = patch_in(env)
        obstacle = f"{patch} is patched" if patch else _difference(twin, env)
    if obstacle and source.config.vector == "auto":  # the options give no hint of these two
        log.warning(UNCOMPILED.format(obstacle))
    for key in source.config.info_keys if isinstance(twin, CompiledMujocoEnv) else ():
        if key not in twin.info_names:
            obstacle = f"its twin has no info[{key!r}], only {', '.join(twin.info_names)}"
    return CompiledSource(source.group_spec()._replace(make=make), source.single, obstacle)


def _twin_maker(source: EnvSource) -> Callable[[], CompiledEnv]:
    factory = source.factory if source.vector == "sync" else None
    spec = factory.spec if factory else None
    twin = TWINS.get(str(spec.entry_point)) if spec else None
    if not (factory and spec and twin):
        raise _Obstacle("it is neither a CompiledEnv nor a Gymnasium task that has a twin")
    if factory.is_wrapped:
        raise _Obstacle("wrappers and frame_stack need Gymnasium's own environment")
    kwargs = spec.kwargs | factory.kwargs
    limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
    if uncovered := [name for name in kwargs if name not in twin.params]:
        covered = ", ".join(twin.params) or "none"
        raise _Obstacle(f"its twin does not take {uncovered[0]}, only {covered}")
    if spec.additional_wrappers:
        raise _Obstacle("it is registered with wrappers")

    def make() -> CompiledEnv:
        with logging_warnings():
            return twin(max_episode_steps=None if limit == -1 else limit, **kwargs)

    return make


def _difference(twin: CompiledEnv, env: Any) -> str | None:
    """What first differs when both get the same seed and actions.

    A classic task is put into random states, since a run may take long to reach some of them.
    """
    if (twin.observation_space, twin.action_space) != (env.observation_space, env.action_space):
        return _DIFFERS.format("spaces")
    space: Any = twin.action_space
    rng = np.random.default_rng(0)
    states, ended = getattr(twin, "trial_states", None), True
    for step in range(_TRIAL_STATES if states else _TRIAL_STEPS):
        if ended and not _alike(twin.reset(seed=step)[0], env.reset(seed=step)[0]):
            return _DIFFERS.format("start states")
        if states:
            twin.state[:] = rng.uniform(*states).astype(np.float32)
            env.unwrapped.state = twin.state.copy()
        share = rng.uniform(-1, 1, space.shape).astype(np.float32)
        action = share * space.high if space.shape else step % int(space.n)
        ours, theirs = twin.step(copy(action)), env.step(action)
        parts = "observations", "rewards", "endings", "time limits"
        for part, first, second in zip(parts, ours, theirs, strict=False):
            if not _alike(first, second):
                return _DIFFERS.format(part)
        ended = ours[2] or ours[3]
    return None


def _alike(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray):
        return abs(float(first) - float(second)) <= _TOLERANCE
    return bool(abs(np.subtract(first, second, dtype=float)).max() <= _TOLERANCE)
