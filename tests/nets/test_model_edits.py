"""What a callback does to `trainer.model` holds: in training, on resume and in the policy file."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation
from torch import nn

from ppo_mpi import UsageError, load_policy
from tests.support import edits
from tests.support.edits import CHANGES, OF_SWITCHED, WRITES, at_step, own, trained
from tests.support.runs import assert_same_run


def adamw(named):
    return torch.optim.AdamW(named, weight_decay=0.5)


@pytest.mark.parametrize("options", [{"weight_decay": 0.5}, {"optimizer": adamw}], ids=list)
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_frozen_head_stays_fixed_until_it_is_thawed(backend, options):
    def freeze(trainer, epoch, step):
        heads.append(trainer.model.policy_head.weight.tolist())
        trainer.model.policy_head.requires_grad_(not 3 <= step < 8)

    heads = []
    trained("run", freeze, backend=backend, **options)
    moved = [step for step in range(2, 13) if heads[step - 1] != heads[step - 2]]
    assert moved == [2, 3, 9, 10, 11, 12]


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_assigning_to_data_is_as_a_write_in_place(backend):
    def in_place(model, patch):
        for parameter in model.parameters():
            parameter.data.mul_(0.5)

    for name, write in ("vector", WRITES["vector"]), ("in place", in_place):
        trained(name, at_step(3, write), backend=backend)
    assert_same_run("vector", "in place")


def thaw(model, patch):
    model.requires_grad_(True)


def test_a_layer_that_was_built_frozen_trains_once_it_is_thawed():
    def note(trainer, epoch, step):
        seen.append(own(trainer.model)[0].weight.tolist())
        at_step(5, thaw)(trainer, epoch, step)

    seen = []
    trained("run", note, model=edits.half_frozen)
    assert [now != seen[0] for now in seen] == [False] * 5 + [True] * 7


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (CHANGES["freeze"], {}),
        (CHANGES["prune"], {"algo": "ppo-ewma"}),
        (thaw, {"model": edits.half_frozen, "optimizer": adamw}),
        (OF_SWITCHED["config"], {"model": edits.Switched}),
        (OF_SWITCHED["train"], {"model": edits.Switched}),
    ],
    ids=["freeze", "prune", "thaw", "config", "train"],
)
def test_a_change_made_once_comes_back_on_resume_and_in_the_policy(change, options):
    def stopping(trainer, epoch, step):
        at_step(3, change)(trainer, epoch, step)
        trainer.stop()

    whole = trained("whole", at_step(3, change), **options)
    trained("parts", stopping, **options)
    trained("parts", resume="parts", **options)
    assert_same_run("whole", "parts")
    obs = {"vector": torch.linspace(-1, 1, 12).view(3, 4)}
    loaded = load_policy("parts", model=options.get("model")).module
    assert torch.equal(loaded(obs).value, whole.model.eval()(obs).value)


def test_a_resume_without_a_layer_that_a_callback_added_is_refused_by_its_name():
    trained("run", at_step(3, CHANGES["added layer"]))
    with pytest.raises(UsageError, match=r"trains value_head\.0\.weight, which the network"):
        trained("run", resume="run", total_steps=128)


class Mixing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gate = layer, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        y = self.layer(x)
        return x + self.gate * (y[0] if isinstance(y, tuple) else y)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 4),
        lambda: nn.TransformerEncoderLayer(4, 1, 8),
        lambda: nn.BatchNorm1d(4, track_running_stats=False),
        lambda: nn.Softmax(0),
    ],
    ids=["lstm", "attention", "batch statistics", "softmax"],
)
def test_a_model_that_mixes_the_rows_of_a_batch_is_refused(layer):
    with pytest.raises(UsageError, match=r"mixes the rows of its batch.*nn\.LSTM"):
        trained("run", model=lambda *spaces: Mixing(layer()))


def test_a_model_may_use_observations_as_indices_though_their_space_is_wider():
    class Table(nn.Embedding):
        def forward(self, x):
            return super().forward(x[:, 0].long())

    def env():
        space = gym.spaces.Box(0, 255, (1,), np.uint8)
        return TransformObservation(gym.make("CartPole-v1"), lambda x: np.uint8(x[:1] > 0), space)

    trained("run", env=env, model=lambda *spaces: Table(2, 8), total_steps=32)


def test_a_model_that_draws_noise_from_any_generator_is_seeded_and_not_taken_to_mix_rows():
    def noise(x):
        return torch.randn_like(x) + np.random.normal() + random.random()

    for run in "first", "second":
        trained(run, model=lambda *spaces: Mixing(noise), total_steps=64, recompute_advantages=True)
    assert_same_run("first", "second")
