"""Environments and callbacks for runs that are steered."""

import time

import gymnasium as gym
import numpy as np

from tests.support.runs import rows

PAUSE = 0.001
# A step is said to cost so much that the controller doubles the batch whenever it may.
GROWING = {"batch_auto": True, "batch_overhead": 1e9, "batch_max": 128, "batch_min": 16}
GROWING |= {"epochs": 8, "total_steps": 1536, "batch_scaling": "invariant"}


class Clock(gym.Env):
    """Shows how long its episode has lasted, and never ends it."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), float(action), False, False, {}

    def observe(self):
        return np.array([self.age], np.float32)


class Wide(Clock):
    """Its minibatches are large enough to be prefetched."""

    observation_space = gym.spaces.Box(0, 1, (1024,))

    def observe(self):
        return self.np_random.random(1024, np.float32)


def asking(requests):
    """A callback that makes `requests[epoch]` during that epoch."""
    return lambda trainer, epoch, total_step: trainer.set_params(**requests.get(epoch, {}))


def column(run, name):
    return [row[name] for row in rows(run, "epochs")]


def sources(run):
    return [(row["epoch"], row["source"]) for row in rows(run, "changes")]


def slow_cartpole():
    def pause(reward):
        if PAUSE:
            time.sleep(PAUSE)
        return reward

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), pause)
