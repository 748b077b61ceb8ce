import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi import UsageError
from ppo_mpi.errors import TrainingError
from ppo_mpi.nets.codecs import ActionCodec
from ppo_mpi.nets.distributions import Distribution
from tests.support.puzzles import AnySpaces, Recall, vector_of
from tests.support.runs import rows, tiny

backends = pytest.mark.parametrize("backend", ["fused", "torch"])


class Thousand(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(1000)

    def __init__(self, legal, entries=1000):
        self.mask = np.arange(entries) >= entries - legal

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.mask[action]
        return np.ones(1, np.float32), action / 1000, True, False, {}


def first_epoch(env, **options):
    tiny("run", env=env, batch_size=128, total_steps=128, **options).fit()
    return rows("run", "epochs")[0]


@backends
def test_500_legal_actions_of_1000_start_with_an_entropy_of_log_500(backend):
    row = first_epoch(partial(Thousand, 500), backend=backend)
    assert row["entropy"] == pytest.approx(math.log(500), abs=1e-3)


@backends
def test_one_legal_action_has_no_entropy_and_finite_gradients(backend):
    row = first_epoch(partial(Thousand, 1), backend=backend, ent_coef=0.1)
    assert row["entropy"] == 0
    assert 0 < row["grad_norm"] < math.inf


def test_no_legal_action_is_an_error_that_names_the_environment():
    legal = iter([5, 5, 5, 0])
    with pytest.raises(TrainingError, match=r"Environment 3 .* no legal action"):
        first_epoch(lambda: Thousand(next(legal, 5)))


def test_a_mask_of_the_wrong_length_is_refused_with_both_lengths():
    with pytest.raises(UsageError, match=r"999 entries.*1000 discrete"):
        first_epoch(partial(Thousand, 5, 999))


@pytest.mark.parametrize("masks", ["method", "info", "key"])
@pytest.mark.parametrize(
    "vector",
    [None, ("NextStep", False), ("NextStep", True), ("SameStep", True)],
    ids=["single", "reset-by-hand", "next-step", "same-step"],
)
def test_each_source_of_masks_leaves_two_of_four_actions(masks, vector):
    env = partial(Recall, masks, delay=2)
    row = first_epoch(vector_of(env, *vector) if vector else env)
    assert row["entropy"] == pytest.approx(math.log(2), abs=1e-3)


class Twin(AnySpaces):
    def __init__(self):
        choices = {"move": spaces.Discrete(3), "fire": spaces.Discrete(2)}
        super().__init__(spaces.Discrete(2), spaces.Dict(choices))
        self.info = {"action_mask": {"move": np.int8([0, 1, 1]), "fire": np.int8([1, 0])}}

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        assert action["move"] > 0
        assert action["fire"] == 0
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("env", [Twin, vector_of(Twin)], ids=["single", "vector"])
def test_a_dict_of_masks_constrains_each_choice_of_a_dict_action(env):
    assert first_epoch(env)["entropy"] == pytest.approx(math.log(2), abs=1e-3)


def test_the_mixed_distribution_agrees_with_torch_distributions():
    space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2])])
    codec, pair = ActionCodec(space), []
    ours = Distribution(codec, log_std=-0.3)
    mask = torch.tensor([True, False, True, True, True])
    for outputs in torch.randn(2, 1, 7, generator=torch.Generator().manual_seed(0)):
        logits = outputs[0, :5].masked_fill(~mask, -math.inf)
        theirs = [torch.distributions.Categorical(logits=part) for part in logits.split([3, 2])]
        theirs += [torch.distributions.Normal(mean, math.exp(-0.3)) for mean in outputs[0, 5:]]
        pair.append((ours(outputs, mask).detach(), theirs))
    (params, theirs), (other_params, others) = pair

    noise = torch.from_numpy(codec.noise(np.random.default_rng(0), 1, 20_000)[0])
    actions = ours.sample(params.expand(20_000, -1), noise)
    assert torch.allclose(actions[:, 0].long().bincount() / 20_000, theirs[0].probs, atol=0.01)
    assert actions[:, 3].std() == pytest.approx(math.exp(-0.3), abs=0.01)
    logp = sum(part.log_prob(value) for part, value in zip(theirs, actions[0], strict=True))
    assert ours.log_prob(params, actions[:1]).item() == pytest.approx(logp.item(), abs=1e-5)
    assert ours.entropy(params).item() == pytest.approx(sum(p.entropy() for p in theirs).item())
    kl = sum(map(torch.distributions.kl_divergence, theirs, others))
    assert ours.kl(params, other_params).item() == pytest.approx(kl.item(), rel=1e-5)
