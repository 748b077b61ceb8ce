"""What reaches the loss, in environments whose right answers are known."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi.errors import TrainingError
from ppo_mpi.kernels.backend import FusedBackend
from tests.support.core_envs import Counting, Steering, watch_the_loss
from tests.support.runs import rows, summary, tiny

BACKENDS = ["fused", "torch"]
ONE_STEP = {"total_steps": 128, "batch_size": 128, "epochs": 1, "shards": 1}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_first_minibatch_has_a_ratio_of_one_under_observation_normalisation(env, backend):
    tiny("run", env=env, backend=backend, normalize_obs=True, batch_size=128, lr=0.01).fit()
    kl = [row["approx_kl"] for row in rows("run", "epochs")]
    assert max(kl[0::2]) < 1e-10
    assert min(kl[1::2]) > 1e-6


def vector_of(mode, **settings):
    def make(num_envs):
        envs = [lambda: Counting(**settings)] * num_envs
        return gym.vector.SyncVectorEnv(envs, autoreset_mode=mode)

    return make


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
@pytest.mark.parametrize(
    ("terminates", "truncates", "last_target"),
    [(False, True, 10), (True, False, 1), (True, True, 1)],
)
def test_every_autoreset_mode_gives_the_same_transitions_and_only_truncation_bootstraps(
    monkeypatch, mode, terminates, truncates, last_target
):
    def value_is_five_times_the_count(backend, vectors):
        tensors = backend.tensors()
        load_vectors(backend, vectors)
        tensors["value_head.weight"][:] = 5
        load_vectors(backend, {})

    load_vectors, shares = FusedBackend.load_vectors, watch_the_loss(monkeypatch)
    monkeypatch.setattr(FusedBackend, "load_vectors", value_is_five_times_the_count)
    settings = {"terminates": terminates, "truncates": truncates}
    env = vector_of(mode, **settings) if mode else lambda: Counting(**settings)
    result = tiny("run", env=env, hidden=(), gamma=0.9, gae_lambda=0, **ONE_STEP).fit()
    (share,) = shares
    found = sorted(zip(share["obs"]["vector"][:, 0], share["target"], strict=True))
    np.testing.assert_allclose(found, [(0, 1 + 0.9 * 5)] * 64 + [(1, last_target)] * 64)
    assert (result["env_steps"], result["episodes"], result["episode_return"]) == (128, 64, 2)


@pytest.mark.parametrize(
    ("field", "message"),
    [(1, "5 returned a reward of inf at its step 40"), (0, "5 returned nan in obs.* step 40")],
)
def test_a_value_that_is_not_finite_names_its_environment_step_and_field(field, message):
    class Faulty(Counting):
        def __init__(self):
            super().__init__(length=1000)
            self.index = next(indices)

        def step(self, action):
            result = list(super().step(action))
            if (self.index, self.count) == (5, 40):
                result[field] = math.inf if field else result[0] * math.nan
            return tuple(result)

    indices = itertools.count()
    with pytest.raises(TrainingError, match=f"Environment {message}"):
        tiny("run", env=Faulty, checkpoint_every=128).fit()
    assert summary("run")["status"] == "failed"
    assert all(np.isfinite(array).all() for array in load_file("run/policy.safetensors").values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_entropy_bonus_cannot_push_the_deviation_past_its_bound(backend):
    tiny("run", env=Steering, backend=backend, ent_coef=100, lr=0.2).fit()
    assert load_file("run/policy.safetensors")["distribution.log_std"].tolist() == [1]


def test_log_probabilities_are_those_of_the_unclipped_action(monkeypatch):
    shares = watch_the_loss(monkeypatch)
    tiny("run", env=lambda: Steering(length=1), **ONE_STEP).fit()
    action = shares[0]["action"][:, 0]  # around a mean of 0, since the observation is 0
    assert np.abs(action).max() > 1.5
    expected = -(action**2) / 2 - math.log(2 * math.pi) / 2
    np.testing.assert_allclose(shares[0]["logp"], expected, rtol=1e-5)


def test_advantages_are_standardised_over_all_shards_together(monkeypatch):
    shares = watch_the_loss(monkeypatch)
    tiny("run", **ONE_STEP | {"shards": 3}).fit()
    advantage = np.concatenate([share["advantage"] for share in shares])
    assert (advantage.mean(), advantage.std()) == pytest.approx((0, 1), abs=1e-5)
    assert max(abs(share["advantage"].mean()) for share in shares) > 0.01


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return(monkeypatch):
    shares = watch_the_loss(monkeypatch)
    result = tiny("run", env=Counting, gamma=0.5, normalize_reward=True, **ONE_STEP).fit()
    # The returns alternate between 1 and 1.5, so their deviation is 0.25.
    last_steps = shares[0]["obs"]["vector"][:, 0] == 1
    np.testing.assert_allclose(shares[0]["target"][last_steps], 4, rtol=1e-5)
    assert result["episode_return"] == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_of_two_on_eight_shards_stays_finite(backend):
    tiny("run", backend=backend, shards=8, batch_size=2, rollout_steps=2, total_steps=16).fit()
    for row in rows("run", "epochs"):
        assert (row["batch_size"], row["minibatches"], row["samples"]) == (2, 8, 16)
        assert None not in row.values()


def test_65_samples_by_64_are_one_minibatch():
    tiny("run", num_envs=5, rollout_steps=13, batch_size=64, total_steps=65).fit()
    row = rows("run", "epochs")[0]
    assert (row["batch_size"], row["minibatches"], row["samples"]) == (65, 1, 65)
    assert None not in row.values()


def test_both_backends_take_the_same_first_iteration():
    for backend in BACKENDS:
        tiny(backend, backend=backend, total_steps=128, ent_coef=0.01).fit()
    for fused, true in zip(*(rows(backend, "epochs") for backend in BACKENDS), strict=True):
        assert fused == pytest.approx(true, rel=1e-4, abs=1e-6)
