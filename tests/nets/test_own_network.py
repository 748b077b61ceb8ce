from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from ppo_mpi import Trainer, UsageError, load_policy
from tests.support.networks import Noisy, own_heads
from tests.support.puzzles import AnySpaces, Recall
from tests.support.runs import assert_same_run, rows, tiny


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_network_gets_observations_nested_like_their_space_and_without_the_mask():
    seen, parts = [], {"camera": spaces.Box(255, 255, (8, 9, 3), np.uint8)}
    parts["rest"] = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))])
    space = spaces.Dict(parts | {"action_mask": spaces.Box(1, 1, (2,), np.int8)})

    def factory(observation_space, action_space):
        assert (observation_space, action_space) == (spaces.Dict(parts), spaces.Discrete(2))
        return Function(lambda obs: seen.append(obs) or obs["rest"][0])

    env = partial(AnySpaces, space, spaces.Discrete(2))
    tiny("run", env=env, model=factory, total_steps=128, shards=1).fit()
    assert all(obs.keys() == parts.keys() for obs in seen)
    camera, (category, box) = seen[-1].values()
    assert torch.equal(camera, torch.ones(32, 3, 8, 9))
    assert category.sum(1).tolist() == [1] * 32
    assert (category.shape, box.shape) == ((32, 3), (32, 2, 2))


def test_a_network_with_its_own_heads_learns_cartpole_and_loads_by_name():
    options = {"rollout_steps": 64, "batch_size": 128, "epochs": 4, "lr": 0.01, "gamma": 0.9}
    tiny("run", model="tests.support.networks:own_heads", total_steps=6144, **options).fit()
    assert rows("run", "metrics")[-1]["episode_return"] > 40
    policy = load_policy("run")
    assert [policy.predict(np.float32([0, 0, lean, 5 * lean])) for lean in (-0.2, 0.2)] == [0, 1]


def test_a_network_that_returns_features_takes_memory_and_masks():
    env = partial(Recall, "method")
    tiny("run", env=env, model=Noisy, recurrent="lstm", total_steps=128, batch_size=128).fit()
    assert rows("run", "epochs")[0]["entropy"] == pytest.approx(np.log(2), abs=1e-3)


def test_dropout_is_off_and_batch_normalisation_keeps_its_first_statistics():
    def factory(observation_space, action_space):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    trainer = tiny("run", model=factory, batch_size=128, epochs=1, lr=0.01)
    trainer.fit()
    assert max(row["approx_kl"] for row in rows("run", "epochs")) < 1e-10
    norm = load_policy("run", model=factory).module.trunk.encoder.network[1]
    assert not norm.running_mean.any()
    assert norm.bias.any()


def test_a_network_that_draws_random_numbers_resumes_exactly_and_leaves_torchs_stream():
    before = torch.get_rng_state()
    tiny("whole", model=Noisy).fit()
    assert torch.equal(before, torch.get_rng_state())
    tiny("parts", model=Noisy).fit(lambda trainer, epoch, step: epoch == 3 and trainer.stop())
    Trainer(resume="parts").fit()
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": nn.Linear(4, 2)}, "must be a factory"),
        ({"model": lambda *both: "network"}, "returned a str"),
        ({"model": lambda *both: Function(lambda obs: obs[:, 0])}, r"returned \[\(2,\)\]"),
        ({"model": lambda *both: Function(lambda obs: (obs, obs[:, 0]))}, r"\[batch, 2\]"),
        ({"model": lambda *both: nn.Linear(4, 2).double()}, "float32"),
        ({"model": lambda: nn.Linear(4, 2)}, r"\(observation_space, action_space\)"),
        ({"model": own_heads, "recurrent": "gru"}, "recurrent=gru cannot be combined"),
        ({"model": Noisy, "backend": "fused"}, "fused cannot be combined with model.*calls randn"),
    ],
)
def test_a_network_that_breaks_the_protocol_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options).fit()
