"""Environments written for `CompiledEnv`."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_mpi import CompiledEnv, CompiledMujocoEnv


def signed(action):
    return action - 1


class Walk(CompiledEnv):
    """Reach 3. Standing still is legal only on the left. With `fault` it goes wrong past 1."""

    observation_space, action_space = Box(-50, 50, (2,)), Discrete(3)
    state_size, max_episode_steps = 2, 12
    params = {"stride": 0.5, "fault": 0, "prizes": np.array([0.0, 1.0])}  # noqa: RUF012

    @staticmethod
    def start(state, params, rng):
        state[0] = rng.random() - 0.5

    @staticmethod
    def advance(state, action, params, rng):
        assert action != 1 or state[0] < 0
        state[0] += params.stride * (signed(action) + rng.integers(2))
        state[1] += 1
        fault = params.fault if state[0] > 1 else 0
        if fault == 1:
            state[int(state[0]) + 1] = 0
        while fault == 3 and state[1] > 0:
            state[1] += 1
        arrived = state[0] > 3 or fault == 4
        if fault == 4:
            state[1] = np.inf
        return np.nan if fault == 2 else params.prizes[int(arrived)] - 0.1, arrived

    @staticmethod
    def observe(state, params, obs):
        obs[0], obs[1] = state[0], state[1]

    @staticmethod
    def legal(state, params, mask):
        mask[0], mask[1], mask[2] = True, state[0] < 0, True

    def render(self):
        return np.full((16, 16, 3), 20 * int(self.state[1]), np.uint8)


class Balance(CompiledMujocoEnv):
    """A pole on a cart, which is shoved harder as the episode goes on."""

    model_path = os.path.dirname(gymnasium.__file__) + "/envs/mujoco/assets/inverted_pendulum.xml"
    observation_space, state_size, max_episode_steps = Box(-np.inf, np.inf, (3,)), 1, 30

    @staticmethod
    def start(state, params, rng):
        state.qpos[1] = 0.1 * rng.random()

    @staticmethod
    def advance(state, action, params, rng):
        before = state.xipos[2, 2]
        state.extra[0] += 1
        state.ctrl[0], state.qfrc_applied[0] = action[0], state.extra[0] * rng.random()
        state.step(2)
        return state.xipos[2, 2] - before, abs(state.qpos[1]) > 1

    @staticmethod
    def observe(state, params, obs):
        obs[0], obs[1], obs[2] = state.qpos[1], state.qvel[1], state.extra[0]
