"""A warm start from a checkpoint in each of rsl_rl's layouts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from ppo_mpi import Trainer, UsageError, load_policy
from tests.support.simulators import Points

UNTRAINED = {"num_envs": 8, "total_steps": 64, "lr": 0, "quiet": True}


class Network(nn.Module):
    def __init__(self, inputs, hidden, outputs, is_normalized):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(inputs, hidden), nn.ELU(), nn.Linear(hidden, outputs))
        deviation = torch.rand(1, inputs) * torch.logspace(-2, 1, inputs)
        statistics = {"_mean": torch.randn(1, inputs), "_var": deviation**2, "_std": deviation}
        self.statistics = statistics | {"count": torch.tensor(10**13)} if is_normalized else {}

    def forward(self, obs):
        if self.statistics:
            obs = (obs - self.statistics["_mean"]) / (self.statistics["_std"] + 0.01)
        return self.mlp(obs).detach().numpy()

    def named(self, layers, normalizer):
        own = {f"{layers}{key}": value for key, value in self.mlp.state_dict().items()}
        return own | {f"{normalizer}{key}": value for key, value in self.statistics.items()}


def checkpoint(version, actor, critic, std):
    if version == 3:
        model = actor.named("actor.", "actor_obs_normalizer.") | {"log_std": std.log()}
        return {"model_state_dict": model | critic.named("critic.", "critic_obs_normalizer.")}
    name = "std" if version == 4 else "distribution.std_param"
    return {
        "actor_state_dict": actor.named("mlp.", "obs_normalizer.") | {name: std},
        "critic_state_dict": critic.named("mlp.", "obs_normalizer."),
    }


def save(saved):
    torch.save({"iter": 7, "infos": None, "optimizer_state_dict": {}} | saved, "model_7.pt")


@pytest.mark.parametrize(
    ("version", "critic_reads", "normalized"),
    [
        (5, "critic", (True, True)),
        (5, "critic", (False, False)),
        (5, "actor", (True, True)),
        (4, "critic", (False, True)),
        (3, "critic", (True, False)),
    ],
)
def test_the_run_starts_with_its_actions_values_and_noise(version, critic_reads, normalized):
    torch.manual_seed(0)
    groups, std = TensorDict(Points(9).get_observations(), [9]), torch.tensor([0.3, 0.6])
    actor = Network(2, 5, 2, normalized[0])
    critic = Network(groups[critic_reads].shape[1], 7, 1, normalized[1])
    save(checkpoint(version, actor, critic, std))
    Trainer(Points, warm_start="model_7.pt", out="run", **UNTRAINED).fit()
    policy = load_policy("run")
    assert policy.predict(groups) == pytest.approx(actor(groups["actor"]), rel=1e-3, abs=1e-4)
    assert policy.value(groups) == pytest.approx(
        critic(groups[critic_reads])[:, 0], rel=1e-3, abs=1e-4
    )
    assert np.allclose(policy.module.distribution.log_std.detach().exp(), std)


class Intruder:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("inputs", "more", "message"),
    [
        (3, {}, r"reads 3 values\. .* obs_keys=\['actor'\] have 2"),
        (2, {"model_state_dict": {"memory_a.rnn.weight": torch.ones(1)}}, "only an MLP"),
        (2, {"infos": Intruder()}, "holds more than tensors and plain values"),
    ],
)
def test_one_that_does_not_fit_is_refused_and_nothing_in_it_runs(inputs, more, message):
    networks = Network(inputs, 5, 2, True), Network(4, 5, 1, True)
    save(checkpoint(5, *networks, torch.ones(2)) | more)
    with pytest.raises(UsageError, match=message):
        Trainer(Points, warm_start="model_7.pt", **UNTRAINED).fit()
    assert not Path("ran").exists()
