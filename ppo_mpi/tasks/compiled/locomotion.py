"""Twins of Gymnasium's MuJoCo tasks, version 5, on Gymnasium's own model files."""

import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_mpi.tasks.compiled.mujoco_env import CompiledMujocoEnv

_MODELS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


def _features(count: int) -> Box:
    return Box(-np.inf, np.inf, (count,), np.float64)


def _params(forward: float, ctrl: float, noise: float, **more: Any) -> dict[str, Any]:
    weights = {"forward_reward_weight": forward, "ctrl_cost_weight": ctrl}
    return weights | {"reset_noise_scale": noise} | more


def _shake(values: Any, scale: float, rng: Any) -> None:
    for i in range(len(values)):
        values[i] += -scale + 2 * scale * rng.random()


def _start_uniform(state: Any, params: Any, rng: Any) -> None:
    _shake(state.qpos, params.reset_noise_scale, rng)
    _shake(state.qvel, params.reset_noise_scale, rng)


def _start_normal(state: Any, params: Any, rng: Any) -> None:
    _shake(state.qpos, params.reset_noise_scale, rng)
    for i in range(len(state.qvel)):
        state.qvel[i] = params.reset_noise_scale * rng.standard_normal()


def _simulate(state: Any, action: Any, steps: int, params: Any) -> float:
    """Returns the cost of the action."""
    effort = 0.0
    for i in range(len(action)):
        state.ctrl[i] = action[i]
        effort += state.ctrl[i] * state.ctrl[i]
    state.step(steps)
    return params.ctrl_cost_weight * effort


def _run(state: Any, action: Any, steps: int, seconds: float, params: Any) -> float:
    """The reward for the speed along the first joint, less the cost of the action."""
    before = state.qpos[0]
    cost = _simulate(state, action, steps, params)
    return params.forward_reward_weight * (state.qpos[0] - before) / seconds - cost


def _outcome(reward: float, is_healthy: bool, params: Any) -> tuple[float, bool]:
    bonus = params.healthy_reward if is_healthy else 0.0
    return reward + bonus, params.terminate_when_unhealthy and not is_healthy


def _put(obs: Any, at: int, values: Any, first: int, bound: float) -> int:
    """Write the values from `first` on, clipped to ± `bound`. Returns where they end."""
    for i in range(first, values.size):
        x = values.flat[i]
        obs[at + i - first] = -bound if x < -bound else bound if x > bound else x
    return at + values.size - first


def _put_joints(obs: Any, state: Any, hidden: int, fastest: float) -> int:
    return _put(obs, _put(obs, 0, state.qpos, hidden, math.inf), state.qvel, 0, fastest)


def _contact_squares(state: Any, bound: float) -> float:
    total = 0.0
    for force in state.cfrc_ext.flat:
        total += min(force * force, bound * bound)
    return total


def _centre_of_mass(state: Any) -> float:
    moment = mass = 0.0
    for body in range(len(state.body_mass)):
        moment += state.body_mass[body] * state.xipos[body, 0]
        mass += state.body_mass[body]
    return moment / mass


class HalfCheetah(CompiledMujocoEnv):
    model_path, observation_space = _MODELS / "half_cheetah.xml", _features(17)
    params = _params(1.0, 0.1, 0.1)
    start = staticmethod(_start_normal)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        return _run(state, action, 5, 0.05, params), False

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 1, math.inf)


class Swimmer(CompiledMujocoEnv):
    model_path, observation_space = _MODELS / "swimmer.xml", _features(8)
    params = _params(1.0, 1e-4, 0.1)
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        return _run(state, action, 4, 0.04, params), False

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 2, math.inf)


class Walker2d(CompiledMujocoEnv):
    model_path, observation_space = _MODELS / "walker2d_v5.xml", _features(17)
    params = _params(1.0, 1e-3, 5e-3, healthy_reward=1.0, terminate_when_unhealthy=True)
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        reward = _run(state, action, 4, 0.008, params)
        return _outcome(reward, 0.8 < state.qpos[1] < 2 and abs(state.qpos[2]) < 1, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 1, 10.0)


class Hopper(Walker2d):
    model_path, observation_space = _MODELS / "hopper.xml", _features(11)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        reward = _run(state, action, 4, 0.008, params)
        is_healthy = 0.7 < state.qpos[1] < math.inf and abs(state.qpos[2]) < 0.2
        for i in range(len(state.qvel)):
            is_healthy &= abs(state.qvel[i]) < 100 and (i < 2 or abs(state.qpos[i]) < 100)
        return _outcome(reward, is_healthy, params)


class Ant(CompiledMujocoEnv):
    model_path, observation_space = _MODELS / "ant.xml", _features(105)
    params = _params(
        1.0, 0.5, 0.1, contact_cost_weight=5e-4, healthy_reward=1.0, terminate_when_unhealthy=True
    )
    start = staticmethod(_start_normal)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        before = state.xpos[1, 0]
        cost = _simulate(state, action, 5, params)
        cost += params.contact_cost_weight * _contact_squares(state, 1.0)
        reward = params.forward_reward_weight * (state.xpos[1, 0] - before) / 0.05 - cost
        return _outcome(reward, 0.2 <= state.qpos[2] <= 1, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put(obs, _put_joints(obs, state, 2, math.inf), state.cfrc_ext, 6, 1.0)


class Humanoid(CompiledMujocoEnv):
    model_path, observation_space = _MODELS / "humanoid.xml", _features(348)
    params = _params(
        1.25, 0.1, 0.01, contact_cost_weight=5e-7, healthy_reward=5.0, terminate_when_unhealthy=True
    )
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        before = _centre_of_mass(state)
        cost = _simulate(state, action, 5, params)
        cost += min(params.contact_cost_weight * _contact_squares(state, math.inf), 10.0)
        reward = params.forward_reward_weight * (_centre_of_mass(state) - before) / 0.015 - cost
        return _outcome(reward, 1 < state.qpos[2] < 2, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        # The world's row of each array is left out, and so are the forces on the free joint.
        at = _put(obs, _put_joints(obs, state, 2, math.inf), state.cinert, 10, math.inf)
        at = _put(obs, at, state.cvel, 6, math.inf)
        at = _put(obs, at, state.qfrc_actuator, 6, math.inf)
        _put(obs, at, state.cfrc_ext, 6, math.inf)
