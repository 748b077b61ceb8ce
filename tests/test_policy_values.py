"""`predict(stochastic=True)` and `value`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi import UsageError, load_policy
from tests.support.games import SecretWithState
from tests.support.runs import tiny
from tests.support.shipping import opinionated, rewritten, sampled

DRAWS = 4000
RECURRENT = {"recurrent": "lstm", "memory_size": 4, "chunk_steps": 4}


class Stairs(gym.Env):
    """Three steps, each of which pays 100. It shows how many it has taken."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.taken = 0
        return 0, {}

    def step(self, action):
        self.taken += 1
        return self.taken, 100.0, self.taken == 3, False, {}


def with_outputs(run, outputs, **tensors):
    """A policy whose head gives these, whatever it sees."""
    own = {"policy_head.bias": outputs} | {f"distribution.{k}": v for k, v in tensors.items()}
    own = {name: np.float32(values) for name, values in own.items()}
    policy = load_policy(rewritten(opinionated(run, 0), lambda stored: stored | own))
    policy.seed(0)
    return policy


def test_choices_are_drawn_with_their_probabilities_among_the_legal_ones():
    policy = with_outputs(sampled("a", "choices"), np.log([1, 2, 3, 4, 10]))
    zeros, masks = np.zeros((DRAWS, 3)), np.tile([1, 0, 1, 1, 0], (DRAWS, 1))
    free = np.bincount(policy.predict(zeros, stochastic=True)) / DRAWS
    np.testing.assert_allclose(free, [0.05, 0.1, 0.15, 0.2, 0.5], atol=0.025)
    masked = np.bincount(policy.predict(zeros, action_mask=masks, stochastic=True)) / DRAWS
    np.testing.assert_allclose(masked, [1 / 8, 0, 3 / 8, 4 / 8], atol=0.025)
    assert masked[1] == 0
    assert len({policy.predict(zeros[0], stochastic=True) for _ in range(20)}) > 1


def test_continuous_actions_are_drawn_and_then_squashed_into_their_bounds():
    run = sampled("a", "torque", distribution="tanh")  # its actions lie in [10, 14]
    policy = with_outputs(run, [0.5, -1], log_std=np.log([0.5, 0.25]))
    drawn = np.arctanh((policy.predict(np.zeros((DRAWS, 3)), stochastic=True) - 12) / 2)
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [[0.5, -1], [0.5, 0.25]], atol=0.025)


@pytest.mark.parametrize("options", [{"distribution": "beta"}, RECURRENT])
def test_a_seed_repeats_the_draws_and_no_global_generator_moves(options):
    policy = load_policy(sampled("a", "torque", **options))

    def drawn(seed):
        policy.seed(seed)
        policy.reset()
        return np.array([policy.predict(np.ones(3), stochastic=True) for _ in range(8)])

    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first = drawn(1)
    assert (first == drawn(1)).all()
    assert (first != drawn(2)).any()
    assert len(np.unique(first, axis=0)) > 4
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    with pytest.raises(UsageError, match="whole number"):
        policy.seed(-1)


@pytest.mark.parametrize(
    "options",
    [{"lr": 0.3}, {"normalize_reward": True}, {"normalize_reward": True, "unit_free": True}],
)
def test_the_value_is_the_discounted_return_in_the_tasks_units(options):
    options = {"lr": 0.02, "lr_schedule": "linear", "total_steps": 4096} | options
    tiny("run", env=Stairs, gamma=0.5, **options).fit()
    policy = load_policy("run")
    np.testing.assert_allclose(policy.value([0, 1, 2]), [175, 150, 100], rtol=0.02)
    assert policy.value(2) == pytest.approx(100, rel=0.02)
    assert isinstance(policy.value(2), float)
    assert (policy.reward_unit == 1) == ("normalize_reward" not in options)
    with pytest.raises(UsageError, match="value cannot read its input"):
        policy.value(7)


def test_a_recurrent_value_reads_the_memory_and_does_not_move_it():
    policy = load_policy(sampled("a", "torque", **RECURRENT))
    steps = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    with torch.no_grad():  # the whole sequence in one pass
        start = torch.zeros(1, policy.module.memory_size), torch.zeros(1, 4, dtype=bool)
        expected = policy.module({"vector": torch.tensor(steps)}, *start).value.tolist()
    for step, value in zip(steps, expected, strict=True):
        assert [policy.value(step), policy.value(step)] == pytest.approx([value] * 2, abs=1e-6)
        policy.predict(step, stochastic=True)
    assert policy.value(steps[0], episode_start=True) == pytest.approx(expected[0], abs=1e-6)
    assert policy.value(steps[0]) != pytest.approx(expected[0], abs=1e-6)


def test_a_position_with_no_legal_action_has_a_value():
    policy = load_policy(sampled("a", "board"))
    over, open_ = ({"board": np.ones(3), "action_mask": np.full(5, n)} for n in (0, 1))
    assert policy.value(over) == policy.value(open_)


def test_a_central_critic_needs_the_state_and_says_so():
    options = {"lr": 0.02, "lr_schedule": "linear", "total_steps": 2048}
    tiny("run", env=SecretWithState, central_critic=True, **options).fit()
    policy = load_policy("run", agent="blind")
    with pytest.raises(UsageError, match=r"reads 'central_state'.*env\.state\(\).*own_observation"):
        policy.value([0.0])
    seen = {"own_observation": [[0], [0]], "central_state": [[-3], [2]]}
    np.testing.assert_allclose(
        policy.value(seen), [-2, 3], atol=0.3
    )  # the prize, and 1 for action 1


def test_a_recurrent_critic_must_have_seen_its_own_keys_all_along():
    policy = load_policy(sampled("a", "everything", critic_keys=["dials"], **RECURRENT))
    seen = policy.observation_space.sample()
    whole = seen | {"dials": [[1, 6], [2, 1]]}
    with pytest.raises(UsageError, match="also reads 'dials'"):
        policy.value(seen)
    first, pushes = policy.value(whole), [policy.predict(whole)["push"] for _ in range(2)]
    assert policy.value(whole) != first
    policy.reset()
    np.testing.assert_equal([policy.predict(seen)["push"] for _ in range(2)], pushes)
    with pytest.raises(UsageError, match="predict was not given that"):
        policy.value(whole)
    assert policy.value(whole, episode_start=True) == first
