"""Decide whether a run's environments are compiled."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.tasks.compiled.env import CompiledEnv
from ppo_mpi.tasks.compiled.mujoco_env import CompiledMujocoEnv
from ppo_mpi.tasks.compiled.twins import difference, twin_class, twin_maker
from ppo_mpi.tasks.gym.group import EnvGroup, Seeds
from ppo_mpi.tasks.gym.layers import layers_of
from ppo_mpi.tasks.gym.library_warnings import logging_warnings
from ppo_mpi.tasks.gym.source import EnvSource

# What `gymnasium.make` adds. Compiled code keeps the time limit, and the others change nothing.
_ADDED = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
_NOT_COMPILED = "reset", "step", "action_masks"


class Compiled(NamedTuple):
    make: Callable[[], CompiledEnv]
    codecs: Codecs
    is_twin: bool
    # Whether Gymnasium's own environment reports anything that the twin does not.
    lacks_info: bool = False

    def group(self, indices: Sequence[int], seeds: Seeds) -> EnvGroup:
        from ppo_mpi.tasks.compiled.group import CompiledEnvs  # which imports Numba

        return CompiledEnvs(self.make, self.codecs, indices, seeds)


def choose_compiled(source: EnvSource, is_resumed: bool) -> Compiled | None:
    """`source` makes the uncompiled environments. Every rank comes to the same answer."""
    asked = source.config.vector
    if asked not in ("auto", "compiled"):
        return None
    first = source.spares[0] if source.vector == "sync" else None
    found: Compiled | str = "it is neither a CompiledEnv nor a Gymnasium task that has a twin"
    if is_own := bool(first and isinstance(first.unwrapped, CompiledEnv)):
        found = _own(source, first)
    elif first and source.factory and twin_class(source.factory.spec):
        found = _twin(source, is_resumed)
    if isinstance(found, Compiled) and source.config.env_restarts:
        if is_resumed:
            log.warning("env_restarts has no effect in this run, whose environments are compiled.")
        else:
            found = "env_restarts rebuilds only environments that run in Python"
    if isinstance(found, Compiled):
        found = _numba_fault() or found
    if isinstance(found, Compiled):
        return found
    if asked == "compiled":
        raise UsageError(f"The environment cannot be compiled: {found}. Use --vector sync.")
    if is_own:
        log.warning(f"The environment runs uncompiled, and so slowly: {found}.")
    return None


def params_of(source: EnvSource) -> tuple[str, ...]:
    """Those of a user's CompiledEnv, whether or not it runs compiled."""
    env = source.spares[0].unwrapped if source.vector == "sync" else None
    return tuple(env.params) if isinstance(env, CompiledEnv) else ()


def _numba_fault() -> str | None:
    try:
        import numba
    except Exception as error:  # as beside a NumPy that is too new for it
        return f"Numba cannot be imported ({error})"
    return "NUMBA_DISABLE_JIT is set" if getattr(numba.config, "DISABLE_JIT", False) else None


def _own(source: EnvSource, env: Any) -> Compiled | str:
    *wrappers, inner = layers_of(env)
    if others := [layer for layer in wrappers if type(layer) not in _ADDED]:
        return f"it is wrapped in {type(others[0]).__name__}"
    for name in _NOT_COMPILED:
        if getattr(type(inner), name) is not getattr(CompiledEnv, name):
            return f"it overrides {name}, which compiled code would not call"

    def make() -> CompiledEnv:
        *wrappers, inner = layers_of(source.single())
        limits = [getattr(layer, "_max_episode_steps", None) for layer in wrappers]
        inner.max_episode_steps = min(
            filter(None, [*limits, inner.max_episode_steps]), default=None
        )
        return inner

    return Compiled(make, source.codecs, is_twin=False)


def _twin(source: EnvSource, is_resumed: bool) -> Compiled | str:
    factory = source.factory
    assert factory
    assert factory.spec
    if factory.is_wrapped:
        return "wrappers and frame_stack need Gymnasium's own environment"
    maker = twin_maker(factory.spec, factory.kwargs)
    if isinstance(maker, str):
        return maker

    def make() -> CompiledEnv:
        with logging_warnings():
            return maker()

    try:
        twin = make()
    except UsageError as error:  # such as a value of a type that only Gymnasium takes
        return str(error).rstrip(".")
    with closing(twin), closing(source.single()) as env:
        lacks_info, differing = isinstance(twin, CompiledMujocoEnv), difference(twin, env)
    if lacks_info and source.config.info_keys and not is_resumed:
        return "info_keys needs Gymnasium's own environment"
    if differing:
        reason = f"its twin's {differing} differ from those of Gymnasium {gym.__version__}"
        if not is_resumed:
            return reason
        log.warning(f"This run goes on with its compiled environment, although {reason}.")
    return Compiled(make, source.codecs, True, lacks_info)
