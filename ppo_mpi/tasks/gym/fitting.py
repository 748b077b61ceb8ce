"""Fit an environment, or each member of a vector one, with what the trainer needs inside it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv

from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.gym.physics import EndsOnDivergence, check_motors, simulation_of
from ppo_mpi.tasks.gym.units import adopt_normalizers, tally_own_returns
from ppo_mpi.tasks.gym.wrappers import all_layers, attribute_of, members_have

# A worker's environment that has none of these attributes needs nothing.
_SIGNS = ("obs_rms", "return_rms", "reward", "mujoco_renderer")


def fitted(env: Any, adopts: bool) -> Any:
    """With `adopts`, running normalisers of observations are left to the run's own."""
    if isinstance(env, gym.Env):
        env = _guarded(env)
    else:
        _fit_members(env, adopts)
    if adopts:
        adopt_normalizers(env)
    tally_own_returns(env)
    return env


def _guarded(env: Any) -> Any:
    data = simulation_of(env)
    if data is None or any(isinstance(layer, EndsOnDivergence) for layer in all_layers(env)):
        return env
    check_motors(env, data)
    # Innermost, so that every wrapper sees the episode end.
    if env is env.unwrapped:
        return EndsOnDivergence(env)
    holder = next(layer for layer in all_layers(env) if vars(layer).get("env") is env.unwrapped)
    holder.env = EndsOnDivergence(holder.env)
    return env


def _fit_members(env: Any, adopts: bool) -> None:
    for layer in all_layers(env):
        if isinstance(members := vars(layer).get("envs"), list):
            members[:] = [fitted(m, False) if isinstance(m, gym.Env) else m for m in members]
            return
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        is_fitted = getattr(inner.env_fns[0], "func", None) is _made_and_fitted
        if not is_fitted and any(members_have(inner, name) for name in _SIGNS):
            _start_workers_again(inner, adopts)
    elif adopts and members_have(inner, "obs_rms") and attribute_of(env, "update_running_mean"):
        raise UsageError(
            "A wrapper inside SubprocVecEnv's workers normalises observations, where the policy "
            "cannot take it over. Remove it, and use VecNormalize or --normalize-obs."
        )


def _start_workers_again(env: AsyncVectorEnv, adopts: bool) -> None:
    """Nothing can be put into a worker that is running."""
    names = inspect.signature(AsyncVectorEnv).parameters
    settings = {name: getattr(env, name) for name in names if hasattr(env, name)}
    makers = [partial(_made_and_fitted, make, adopts) for make in settings.pop("env_fns")]
    env.close_extras()
    AsyncVectorEnv.__init__(env, makers, **settings)


def _made_and_fitted(make: Callable[[], gym.Env], adopts: bool) -> gym.Env:
    return fitted(make(), adopts)
