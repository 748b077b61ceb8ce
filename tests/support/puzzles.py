"""Tiny environments whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Recall(gym.Env):
    """A cue shows once; 8 steps later, an action of the same parity earns 1.

    With `masks`, only actions 0 and 1 or only 2 and 3 are legal, by chance at each step.
    """

    def __init__(self, masks=None, delay=8):
        self.masks, self.delay = masks, delay
        self.action_space = spaces.Discrete(4 if masks else 2)
        self.observation_space = spaces.Box(-1, 1, (2,))
        if masks == "key":
            parts = {"seen": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if masks == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.observe()

    def step(self, action):
        assert not self.masks or self.legal[action], "an illegal action"
        asked = self.time == self.delay
        self.time += 1
        obs, info = self.observe()
        return obs, float(asked and action % 2 == self.cue), asked, False, info

    def observe(self):
        obs = np.array([(self.time == 0) * (2 * self.cue - 1), self.time == self.delay], np.float32)
        if self.masks:
            self.legal = (np.arange(4) // 2 == self.np_random.integers(2)).astype(np.int8)
        if self.masks == "key":
            return {"seen": obs, "action_mask": self.legal}, {}
        return obs, {"action_mask": self.legal} if self.masks == "info" else {}


class OneQuestion(gym.Env):
    """Episodes of one step. Subclasses give `ask` and `mark`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.ask(self.np_random), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(self.mark(action))
        return self.ask(self.np_random), reward, True, False, {}


class Spot(OneQuestion):
    """Name the quarter of a noisy picture that holds a red spot."""

    action_space = spaces.Discrete(4)

    def __init__(self, side=8, channels_first=False):
        self.side, self.axes = side, (2, 0, 1) if channels_first else (0, 1, 2)
        shape = [(side, side, 3)[axis] for axis in self.axes]
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def ask(self, rng):
        picture = rng.integers(40, size=(self.side, self.side, 3), dtype=np.uint8)
        self.quarter, half = int(rng.integers(4)), self.side // 2
        top, left = np.array(divmod(self.quarter, 2)) * half + rng.integers(half - 2, size=2)
        picture[top : top + 3, left : left + 3, 0] = 255
        return picture.transpose(self.axes)

    def mark(self, action):
        return action == self.quarter


class TwoKeys(OneQuestion):
    """The answer is the exclusive or of two keys, so either alone tells nothing."""

    observation_space = spaces.Dict(
        {"bit": spaces.Discrete(2, start=5), "inner": spaces.Dict({"sign": spaces.Box(-1, 1, ())})}
    )
    action_space = spaces.Discrete(2)

    def ask(self, rng):
        self.bits = rng.integers(2, size=2)
        sign = np.array(2 * self.bits[1] - 1, np.float32)
        return {"bit": 5 + self.bits[0], "inner": {"sign": sign}}

    def mark(self, action):
        return action == self.bits[0] ^ self.bits[1]


class Decision(OneQuestion):
    """For customer i, serve item i − 1 in the amount 12 + 3i."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Dict(
        {"item": spaces.Discrete(3, start=-1), "amount": spaces.Box(10, 20, (1,))}
    )

    def ask(self, rng):
        self.customer = int(rng.integers(3))
        return self.customer

    def mark(self, action):
        miss = abs(action["amount"][0] - 12 - 3 * self.customer)
        return (action["item"] == self.customer - 1) - miss / 5


class AnySpaces(gym.Env):
    """Random observations and rewards. It insists that each action is in its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward, terminated, truncated = self.np_random.random(3)
        return self.observation_space.sample(), reward, terminated < 0.2, truncated < 0.2, {}


class Count(gym.Env):
    """Shows 0, 1, 2 and ends at 3, in one array that it overwrites. Step k earns `pay` × k."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, truncates=False):
        self.truncates, self.count, self.pay = truncates, np.zeros(1, np.float32), 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        ends, info = self.count[0] == 3, {"pay": self.pay, "lives": 2 if self.count[0] < 2 else 1}
        reward = np.float32(self.pay * self.count[0])
        return self.count, reward, ends and not self.truncates, ends and self.truncates, info

    def set_pay(self, pay):
        self.pay = pay


def vector_of(make, mode="NextStep", hidden=False):
    """A factory of vector environments. A hidden one cannot be reset by hand, like EnvPool."""

    def factory(num_envs):
        envs = gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode, copy=False)
        return gym.vector.VectorWrapper(envs) if hidden else envs

    return factory


def score(policy, env, episodes=200):
    """The mean return of the most likely actions."""
    total = 0.0
    for episode in range(episodes):
        (obs, info), ended = env.reset(seed=episode), False
        policy.reset()
        while not ended:
            mask = env.action_masks() if hasattr(env, "action_masks") else info.get("action_mask")
            obs, reward, ended, _, info = env.step(policy.predict(obs, action_mask=mask))
            total += reward
    return total / episodes
