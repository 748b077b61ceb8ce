"""Hooks, optimisers and a distribution, as a researcher would write them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn


def looped_gae(rollout):
    reward, value, next_value = rollout["reward"], rollout["value"], rollout["next_value"]
    going_on = ~(rollout["terminated"] | rollout["truncated"])
    advantage, later = np.zeros(reward.shape), 0.0
    for t in reversed(range(reward.shape[1])):
        delta = reward[:, t] + rollout.gamma * next_value[:, t] - value[:, t]
        advantage[:, t] = later = (
            delta + rollout.gamma * rollout.gae_lambda * going_on[:, t] * later
        )
    return advantage, advantage + value


def clipped(batch, outputs):
    ratio, advantage, clip = (
        (outputs["logp"] - batch["logp"]).exp(),
        batch["advantage"],
        batch["clip"],
    )
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def adam(named_parameters):
    return torch.optim.Adam(named_parameters, eps=1e-5)


def two_optimizers(named_parameters):
    matrices = [p for _, p in named_parameters if p.ndim == 2]
    others = [p for _, p in named_parameters if p.ndim != 2]
    return [torch.optim.SGD(matrices, momentum=0.9), torch.optim.RMSprop(others, lr=1e-4)]


class Normal(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.outputs, self.log_std = size, nn.Parameter(torch.zeros(size))

    def forward(self, outputs):
        return torch.cat([outputs, self.log_std.expand_as(outputs)], -1)

    def distribution(self, params):
        mean, log_std = params.chunk(2, -1)
        return torch.distributions.Normal(mean, log_std.exp())


class Novelty(nn.Module):
    """Random network distillation, on the `seen` key."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.target, self.predictor = nn.Linear(2, 3).requires_grad_(False), nn.Linear(2, 3)

    def error(self, obs):
        x = torch.as_tensor(obs["seen"])
        return (self.predictor(x) - self.target(x)).square().mean(-1)

    def forward(self, rollout):
        return {"novelty": self.error(rollout["next_inputs"])}

    def loss(self, batch, outputs):
        return {"loss_novelty": self.error(batch["next_obs"])}


class Wager(gym.Env):
    """A cue shows once, and pays 1 if it is named 3 steps later.

    Each episode also pays a `prize` of ±2 whatever is done. Only that key tells it.
    """

    def __init__(self, continuous=False, image=False, masks=False, length=4):
        self.length, self.continuous = length, continuous
        parts = {"prize": spaces.Box(-2, 2, (1,)), "seen": spaces.Box(-1, 1, (2,))}
        parts |= {"camera": spaces.Box(0, 255, (8, 8, 1), np.uint8)} if image else {}
        parts |= {"action_mask": spaces.MultiBinary(3)} if masks else {}
        self.observation_space = spaces.Dict(parts)
        choice = spaces.Discrete(3 if masks else 2)
        self.action_space = spaces.Tuple([choice, spaces.Box(1, 4, (2,))]) if continuous else choice

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        self.prize = self.np_random.choice([-2.0, 2.0])
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        choice, aim = (action[0], -0.1 * action[1].sum()) if self.continuous else (action, 0)
        assert choice != 2, "an illegal action"
        self.time += 1
        ends = self.time == self.length
        return self.observe(), aim + ends * (self.prize + (choice == self.cue)), ends, False, {}

    def observe(self):
        seen = [(self.time == 0) * (2 * self.cue - 1), self.time / self.length]
        every = {
            "prize": np.float32([self.prize]),
            "seen": np.float32(seen),
            "camera": np.full((8, 8, 1), 40 * self.time % 256, np.uint8),
            "action_mask": np.int8([1, 1, 0]),
        }
        return {key: every[key] for key in self.observation_space}
