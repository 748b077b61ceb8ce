"""Environments, networks and stored policies for the tests of evaluation and export."""

import dataclasses
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_mpi.tasks.policy_file import StoredPolicy
from tests.support.runs import tiny

SEEDS_SEEN = []


def trained(out, **options):
    """A run of one small iteration, unless `options` say otherwise."""
    small = {"num_envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1, "total_steps": 16}
    tiny(out, **small | options).fit()
    return Path(out)


def rewritten(run, change):
    """Replace the run's policy tensors by `change(tensors)`."""
    stored = StoredPolicy.read(run)
    dataclasses.replace(stored, tensors=change(stored.tensors)).write(run / "policy.safetensors")
    return run


def opinionated(run, gain=300):
    """A barely trained policy does the same everywhere, which would make a comparison empty."""
    head = "policy_head.weight"
    return rewritten(run, lambda tensors: tensors | {head: tensors[head] * gain})


class Countdown(gym.Env):
    """Its seed picks a length of 2 or 30. Each step pays 1, and its picture gets brighter."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None, lengths=(2, 30), chatty=False):
        self.render_mode, self.lengths = render_mode, lengths
        if chatty:
            print("Welcome to Countdown")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        SEEDS_SEEN.append(seed)
        self.steps, self.length = 0, self.np_random.choice(self.lengths)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.pay(action), self.steps == self.length, False, {}

    def observe(self):
        return self.np_random.normal([100, -5], [20, 0.1]).astype(np.float32)

    def pay(self, action):
        return 1.0

    def render(self):
        return np.full((21, 33, 3), 8 * self.steps, np.uint8) if self.render_mode else None


class Threshold(Countdown):
    """Pays for action 1 when the first reading is above its mean, and for action 0 below it."""

    def observe(self):
        self.seen = super().observe()
        return self.seen

    def step(self, action):
        right = action == (self.seen[0] > 100)
        observation, _, *rest = super().step(action)
        return observation, float(right), *rest


class Impure(Countdown):
    def pay(self, action):
        return np.random.random() + random.random() + action


class Lives(Countdown):
    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"lives": 40 - self.steps}


class Raising(Countdown):
    def pay(self, action):
        raise RuntimeError("the simulator broke")


def blind():
    return Countdown()


class Sampled(gym.Env):
    """Random observations from one of SPACES, with a mask in `info` if asked."""

    def __init__(self, kind, masked=False):
        self.observation_space, self.action_space = SPACES[kind]()
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert action in self.action_space
        observation, info = self.observe()
        return observation, 0.0, self.np_random.random() < 0.2, False, info

    def observe(self):
        observation, mask = self.observation_space.sample(), self.np_random.integers(2, size=5)
        mask[self.np_random.integers(5)] = 1
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"] = mask.astype(np.int8)
        return observation, {"action_mask": mask} if self.masked else {}


def _everything():
    observation = spaces.Dict(
        {
            "arm": spaces.Tuple(
                [spaces.Box(40, 60, (2, 2), np.float64), spaces.MultiBinary([2, 3])]
            ),
            "arm.0": spaces.Discrete(4, start=-1),
            "camera": spaces.Box(0, 255, (3, 8, 10), np.uint8),
            "dials": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [1, 0]]),
            "température": spaces.Box(-3, 3, (), np.float32),
        }
    )
    action = spaces.Dict(
        {
            "gear": spaces.Discrete(3, start=10),
            "grip": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(1, 4, (2,), np.int32)]),
            "push": spaces.Box(
                np.array([0, -np.inf, -7.0]), np.array([50, np.inf, -6]), None, float
            ),
            "switches": spaces.MultiDiscrete([[2, 3]]),
        }
    )
    return observation, action


SPACES = {
    "everything": _everything,
    "choices": lambda: (spaces.Box(-1, 1, (3,)), spaces.Discrete(5)),
    "cells": lambda: (spaces.Discrete(6), spaces.Discrete(5)),
    "torque": lambda: (spaces.Box(-1, 1, (3,)), spaces.Box(10, 14, (2,))),
    "screen": lambda: (spaces.Box(0, 255, (36, 40), np.uint8), spaces.Discrete(5)),
    "board": lambda: (
        spaces.Dict({"board": spaces.Box(-1, 1, (3,)), "action_mask": spaces.MultiBinary(5)}),
        spaces.Discrete(5),
    ),
}


def sampled(out, kind, masked=False, **options):
    return trained(out, env=Sampled, env_kwargs={"kind": kind, "masked": masked}, **options)


def linear_model(observation_space, action_space):
    from torch import nn

    return nn.Linear(observation_space.shape[0], 6)


def branching_model(observation_space, action_space):
    from torch import nn

    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    return Branching(observation_space.shape[0], 6)


def counting_model(observation_space, action_space):
    from torch import nn

    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1))

    return Counting(observation_space.shape[0], 6)
