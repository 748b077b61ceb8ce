"""Environments that break the API or their spaces, and stand-ins for other libraries' habits."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support.faulty import Drift


def altered(base=Drift, reset=lambda r: r, step=lambda r: r, **attributes):
    """A subclass whose reset and step pass their results through these functions."""

    class Altered(base):
        def reset(self, *, seed=None, options=None):
            return reset(super().reset(seed=seed))

        def step(self, action):
            return step(super().step(action))

    for name, value in attributes.items():
        setattr(Altered, name, value)
    return Altered


def showing(obs, space):
    return altered(reset=lambda r: (obs, {}), step=lambda r: (obs, *r[1:]), observation_space=space)


class Ticks(gym.vector.VectorEnv):
    """Episodes of three steps, of which the first pays 1. It resets within the step."""

    single_observation_space = spaces.Box(0, 3, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, mode=None, finals=False):
        self.num_envs, self.finals = num_envs, finals
        self.metadata = {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros((self.num_envs, 1), np.float32)
        return self.count.copy(), {}

    def step(self, actions):
        last = self.count + 1
        self.count, ended = last % 3, last[:, 0] == 3
        info = {"final_obs": last} if self.finals and ended.any() else {}
        return self.count.copy(), 1.0 * (last[:, 0] == 1), ended, ended & False, info


class LegacyRandom(Drift):
    """Like dm_control through Shimmy: np_random is a RandomState, and not Gymnasium's own."""

    np_random = property(lambda self: self.legacy)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.legacy = np.random.RandomState(seed)
        return super().reset(seed=seed)


class Grid(gym.Env):
    """Like MiniGrid: a small grid of codes, a direction, and a mission in words."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        direction=spaces.Discrete(4),
        mission=spaces.Text(20),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action == 2), False, self.time == 5, {}

    def observe(self):
        image = self.np_random.integers(11, size=(7, 7, 3), dtype=np.uint8)
        return {"image": image, "direction": self.time % 4, "mission": "go"}


class Traffic(Drift):
    """Like highway-env: a table of vehicles, NumPy flags, and a reset within the constructor."""

    observation_space = spaces.Box(-np.inf, np.inf, (5, 2))

    def __init__(self):
        super().__init__()
        self.reset()

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, np.bool_(terminated), np.bool_(truncated), {"rewards": {"lane": 0}}

    def observe(self):
        return np.tile(super().observe(), (5, 1))
