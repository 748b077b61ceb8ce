"""Networks as a user would write them."""

import torch
from torch import nn


class Noisy(nn.Linear):
    """Returns features, with noise from torch's global generator."""

    def __init__(self, observation_space, action_space):
        super().__init__(observation_space.shape[0], 8)

    def forward(self, obs):
        return super().forward(obs) + 0.01 * torch.randn(len(obs), 8)


class _Heads(nn.Linear):
    def forward(self, obs):
        outputs = super().forward(obs)
        return outputs[:, 1:], outputs[:, 0]


def own_heads(observation_space, action_space):
    return _Heads(observation_space.shape[0], 1 + action_space.n)


class WithLstm(nn.Module):
    """Reads an observation's entries as a sequence."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)

    def forward(self, obs):
        self.lstm.flatten_parameters()
        return self.lstm(obs[..., None])[0][:, -1]
