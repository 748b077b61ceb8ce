import numpy as np
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

from ppo_mpi.nets.codecs import ActionCodec
from ppo_mpi.nets.distributions import Distribution

CODEC = ActionCodec(spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.Box(-1, 1, (2,))]))
MASK = torch.tensor([1, 0, 1, 1, 1, 1, 0]).bool()


def both(seed, log_std, rows):
    """Our distribution with its parameters, and torch's three for the same outputs."""
    outputs = torch.randn(9, generator=torch.Generator().manual_seed(seed)).expand(rows, 9)
    ours = Distribution(CODEC, log_std).requires_grad_(False)
    logits = outputs[:, :7].masked_fill(~MASK, -torch.inf).split([3, 4], 1)
    parts = [Categorical(logits=choice) for choice in logits]
    return ours, ours(outputs, MASK), [*parts, Normal(outputs[:, 7:], np.exp(log_std).item())]


def sampled(ours, params):
    noise = CODEC.noise(np.random.default_rng(0), 1, len(params))[0]
    return ours.sample(params, torch.from_numpy(noise))


def test_log_prob_entropy_and_kl_equal_torch_distributions():
    ours, params, (a, b, normal) = both(0, -0.5, 20)
    action = sampled(ours, params)
    logp = a.log_prob(action[:, 0]) + b.log_prob(action[:, 1])
    assert_close(ours.log_prob(params, action), logp + normal.log_prob(action[:, 2:]).sum(1))
    assert_close(ours.entropy(params), a.entropy() + b.entropy() + normal.entropy().sum(1))
    _, new_params, new = both(1, 0.3, 20)
    first, second, third = map(kl_divergence, (a, b, normal), new)
    assert_close(ours.kl(params, new_params), first + second + third.sum(1))


def test_samples_follow_the_distribution_and_are_never_illegal():
    ours, params, (a, b, normal) = both(0, -0.5, 20_000)
    action = sampled(ours, params)
    for column, choice in enumerate([a, b]):
        share = action[:, column].long().bincount(minlength=choice.probs.shape[1]) / 20_000
        assert_close(share, choice.probs[0], atol=0.015, rtol=0)
        assert (share[choice.probs[0] == 0] == 0).all()
    assert_close(action[:, 2:].mean(0), normal.mean[0], atol=0.02, rtol=0)
    assert_close(action[:, 2:].std(0), normal.stddev[0], atol=0.02, rtol=0)
