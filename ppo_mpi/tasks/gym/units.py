"""See through wrappers that change the units of observations and rewards.

A running normaliser of observations is no part of the task, but of the policy, so the run's own
takes its place. Rewards stay scaled for learning, and the task's own are summed beside them.
"""

import math
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.generators import Generators
from ppo_mpi.base.objects import is_record
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.gym.wrappers import Inserted, InsertedInVector, all_layers, wrapper_chain

# In an info and as an attribute: the episode's return so far, in the task's own units.
OWN_RETURN = "own_return"
# A normaliser that the run has replaced has this attribute: what it clipped to, or infinity.
ADOPTED = "adopted_clip"
# Gymnasium's two, Stable-Baselines3's, and that of the old Gym.
_NORMALIZING = ("observation", "observations", "normalize_obs", "normalize")
_REWARDS = (0.0, -1e4, -1.0, -0.01, 0.01, 1.0, 1e4)
_LARGE = 1000.0


def is_running_normalizer(layer: Any) -> bool:
    own = vars(layer)
    switches = ("_update_running_mean", "update_running_mean", "training", "norm_obs")
    return own.get("obs_rms") is not None and all(own.get(name, True) for name in switches)


def adopt_normalizers(env: Any) -> None:
    """Switch off each running normaliser of observations, and any clipping of its results."""
    for layer in [layer for layer in all_layers(env) if is_running_normalizer(layer)]:
        method = next((name for name in _NORMALIZING if hasattr(type(layer), name)), None)
        stats = layer.obs_rms.values() if isinstance(layer.obs_rms, dict) else [layer.obs_rms]
        if method is None or any(_is_image(np.shape(own.mean)) for own in stats):
            raise _cannot_adopt(layer, "it normalises images" if method else "its form is unknown")
        clip = vars(layer).get(ADOPTED, vars(layer).get("clip_obs", math.inf))
        for outer in all_layers(env):
            if outer is not layer and any(inner is layer for inner in all_layers(outer)):
                clip = min(clip, _without_clipping(outer, layer))
        vars(layer).update({method: _unchanged, ADOPTED: clip})


def tally_own_returns(env: Any) -> None:
    """Beneath the outermost wrappers that only scale or clip rewards."""
    innermost = None
    for layer in wrapper_chain(env):
        is_scaling = _is_scaling(layer)
        if is_scaling is False:  # it makes another task of what it wraps
            break
        innermost = layer if is_scaling else innermost
    if innermost and not isinstance(innermost.env, (_Tally, _VectorTally)):
        innermost.env = (_Tally if isinstance(env, gym.Env) else _VectorTally)(innermost.env)


def tallied(totals: np.ndarray, reward: Any, done: Any, info: Any) -> dict[str, Any]:
    """Add a vector environment's step to its `totals`. Its members' own tally comes first."""
    totals += np.asarray(reward)
    info = {OWN_RETURN: totals.copy()} | dict(info)
    totals[np.asarray(done, bool)] = 0
    return info


class _Tally(Inserted):
    own_return = 0.0

    def reset(self, **settings: Any) -> Any:
        self.own_return = 0.0
        return self.env.reset(**settings)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.own_return += np.asarray(reward, np.float64).item()
        return obs, reward, terminated, truncated, {**info, OWN_RETURN: self.own_return}


class _VectorTally(InsertedInVector):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if "reset_mask" not in (options or {}):
            self.own_return = np.zeros(self.num_envs)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        info = tallied(self.own_return, reward, np.logical_or(terminated, truncated), info)
        return obs, reward, terminated, truncated, info


def _is_scaling(layer: Any) -> bool | None:
    """Whether it keeps each reward's sign and their order. None if it leaves them as they are."""
    if "return_rms" in vars(layer):
        return True
    if not isinstance(layer, (gym.RewardWrapper, gym.vector.VectorRewardWrapper)):
        return None
    name, shape = ("reward", ()) if isinstance(layer, gym.Env) else ("rewards", (layer.num_envs,))
    with suppress(Exception):  # it reads more than the reward
        given = {}
        for reward in _REWARDS:
            given[reward] = np.ravel(_tried(layer, name, np.full(shape, reward)[()]))[0]
            if given[0.0] != 0:
                return False
        if all(reward == result for reward, result in given.items()):
            return None
        ordered = [given[reward] for reward in sorted(given)]
        return bool(ordered == sorted(ordered) and ordered[0] < ordered[-1])
    return False


def _without_clipping(outer: Any, normalizer: Any) -> float:
    """What `outer` clips normalised observations to, which it now stops. A wrapper that only
    rearranges or scales them does as well on raw ones."""
    kinds = gym.ObservationWrapper, gym.vector.VectorObservationWrapper
    is_users = isinstance(outer, gym.Wrapper) and is_record(type(outer))
    if not (isinstance(outer, kinds) or is_users) or is_running_normalizer(outer):
        return math.inf
    name = "observation" if isinstance(outer, gym.Env) else "observations"
    name = name if isinstance(outer, kinds) else "reset"
    try:
        shape: Any = outer.env.observation_space.shape
        signs, sizes = np.resize([1.0, -1.0], shape), (0, 0.5, _LARGE, -_LARGE)
        zero, small, up, down = (np.ravel(_tried(outer, name, size * signs)) for size in sizes)
        if np.allclose((up - zero) / 2 / _LARGE, small - zero, atol=1e-3):
            return math.inf
    except Exception:  # such as a wrapper that picks parts of a Dict
        return math.inf
    only_clips = np.array_equal(up, -down) and np.ptp(abs(up)) == 0 and (abs(small) == 0.5).all()
    if name == "reset" or not only_clips:
        raise _cannot_adopt(normalizer, f"{type(outer).__name__} changes what it returns")
    vars(outer)[name] = _unchanged
    for space in "observation_space", "single_observation_space":
        if hasattr(type(outer), space):
            setattr(outer, space, getattr(outer.env, space))
    return float(abs(up[0]))


def _tried(layer: Any, method: str, value: Any) -> Any:
    """On a copy, since the wrapper may remember what it is given. `reset` gets it from within."""
    inner = SimpleNamespace(reset=lambda **_: (value, {})) if method == "reset" else layer.env
    with Generators(0):
        function = getattr(deepcopy(layer, {id(layer.env): inner}), method)
        return function()[0] if method == "reset" else function(value)


def _unchanged(obs: Any) -> Any:
    return obs


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and sorted(shape)[-2] >= 8


def _cannot_adopt(layer: Any, why: str) -> UsageError:
    return UsageError(
        f"{type(layer).__name__} keeps running statistics that the policy cannot take over, since "
        f"{why}. Evaluation and the saved policy would lack them. Make it the last wrapper to "
        "change vector observations, or remove it and use --normalize-obs."
    )
