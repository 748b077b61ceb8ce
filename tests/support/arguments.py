"""Hooks and networks that take arguments."""

import torch
from torch import nn

from tests.support import seams


def penalised(batch, outputs, eps, power=2):
    ratio, advantage = (outputs["logp"] - batch["logp"]).exp(), batch["advantage"]
    return -ratio * advantage + advantage.abs() * (ratio - 1).abs() ** power / (2 * eps)


class Forecast(nn.Module):
    """Its bonus is its own error, which its loss lowers. Nothing here seeds its weights."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.layer = scale, nn.Linear(4, 1)
        self.target = nn.Linear(4, 1).requires_grad_(False)

    def error(self, obs):
        obs = torch.as_tensor(obs)
        return (self.layer(obs) - self.target(obs)).square()[..., 0]

    def forward(self, rollout):
        return {"surprise": self.scale * self.error(rollout["next_inputs"])}

    def loss(self, batch, outputs):
        return {"loss_surprise": self.error(batch["next_obs"])}


class Counter:
    def __init__(self, start=0):
        self.count = start

    def __call__(self, rollout):
        self.count += 1
        return {"count": 0 * rollout["reward"] + self.count}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def network(observation_space, action_space, width):
    return nn.Sequential(nn.Linear(observation_space.shape[0], width), nn.Tanh())


class Normal(seams.Normal):
    def __init__(self, size, start):
        super().__init__(size)
        self.log_std.data.fill_(start)


def length(completions, right_answer, scale=1.0):
    return [
        scale * len(text) + right for text, right in zip(completions, right_answer, strict=True)
    ]


class Judge:
    def __init__(self, worth):
        self.worth, self.noise = worth, torch.rand(()).item()

    def __call__(self, completions):
        return [self.worth + self.noise] * len(completions)

    def chance(self, completions):
        return [self.noise] * len(completions)
