"""Environments that fail, hang, or can be restored only in a certain way."""

import ctypes
import os
import sys
import time

import gymnasium as gym
import numpy as np

from ppo_mpi.tasks.gym.group import Seeds


class Drift(gym.Env):
    """A point that the actions push and noise shakes. It can be restored by its actions alone."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=23):
        self.length, self.wind = length, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(), 0
        return self.observe(), {}

    def step(self, action):
        self.x += 0.3 * (action - 1) + 0.1 * self.np_random.normal() + self.wind
        self.t += 1
        return self.observe(), -abs(self.x), abs(self.x) > 90, self.t >= self.length, {}

    def observe(self):
        return np.array([self.x, self.t / self.length], np.float32)

    def set_wind(self, wind):
        self.wind = wind


class Ageing(Drift):
    """Each episode starts further out, which re-enacting one episode cannot know."""

    def __init__(self):
        super().__init__(length=11)
        self.episodes = 0

    def reset(self, **settings):
        super().reset(**settings)
        self.episodes += 1
        self.x += self.episodes**2 / 10
        return self.observe(), {}


class SavedAgeing(Ageing):
    def state_dict(self):
        return {"x": self.x, "t": self.t, "episodes": self.episodes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Forgetful(SavedAgeing):
    def load_state_dict(self, state):
        self.t, self.episodes = state["t"], state["episodes"]


class Unsavable(SavedAgeing):
    def state_dict(self):
        return {"handle": object()}


class Unloadable(SavedAgeing):
    def load_state_dict(self, state):
        raise NotImplementedError


class Brittle(Drift):
    """Once a flag is set, the next step raises, as a recorded action that is illegal would."""

    breaks = False

    def __init__(self):
        super().__init__()
        self.handle = iter(())

    def step(self, action):
        if Brittle.breaks:
            Brittle.breaks = False
            raise ValueError("illegal move")
        return super().step(action)


class Bonus(gym.Wrapper):
    """Saves its own counter, and nothing of the environment that it wraps."""

    steps = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        return obs, reward + self.steps / 100, *rest

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Faulty(Drift):
    """Environment `index` meets `fault` at its 50th step."""

    def __init__(self, fault, index=1):
        super().__init__(length=200)
        self.fault, self.doomed_seed, self.doomed = fault, Seeds(0).of(index), False

    def reset(self, *, seed=None, options=None):
        self.doomed = seed == self.doomed_seed
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        if self.doomed and self.t == 50:
            return getattr(self, self.fault)(result)
        return result

    def raises(self, result):
        raise ZeroDivisionError(f"at x={self.x!r}")

    def exits(self, result):
        sys.exit(0)

    def vanishes(self, result):
        os._exit(0)

    def escapes(self, result):
        raise ValueError("\x1b[31m")

    def returns_nan(self, result):
        return result[0] * np.nan, *result[1:]

    def sleeps(self, result):
        print("asleep", flush=True)
        while True:
            time.sleep(0.05)

    def holds_the_interpreter_lock(self, result):
        while True:
            ctypes.PyDLL(None).sleep(600)

    def crashes(self, result):
        ctypes.string_at(0)
