"""Environments whose right answers are known, and a way to see what reaches the loss."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_mpi.base.trees import tree_map
from ppo_mpi.kernels.backend import FusedBackend
from tests.support.gradients import share_by_share


class Counting(gym.Env):
    """Shows 0, 1, … and ends on showing `length`. Each step pays 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, terminates=True, truncates=False):
        self.length, self.terminates, self.truncates = length, terminates, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        ends = self.count == self.length
        obs = np.array([self.count], np.float32)
        return obs, 1.0, ends and self.terminates, ends and self.truncates, {}


class Steering(Counting):
    """Takes a bounded continuous action, and refuses one that was not clipped."""

    action_space = spaces.Box(-2, 2, (1,))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


def watch_the_loss(monkeypatch):
    """A list that collects each share that the fused backend is asked for the gradient of.

    The extra pass that measures the gradient noise reuses a step's key, and is left out.
    """
    share_by_share(monkeypatch)
    shares, keys, gradient = [], set(), FusedBackend.gradient

    def watched(backend, rows, objective, out, key):
        if key not in keys:
            keys.add(key)
            shares.append(tree_map(np.copy, rows))
        return gradient(backend, rows, objective, out, key)

    monkeypatch.setattr(FusedBackend, "gradient", watched)
    return shares
