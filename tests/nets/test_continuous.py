import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi import UsageError, export, load_policy
from ppo_mpi.nets.codecs import ActionCodec
from ppo_mpi.nets.distributions import Distribution
from tests.support.runs import tiny
from tests.support.seams import Normal, Wager

BOX = spaces.Box(1, 4, (1,))


@pytest.mark.parametrize("name", ["tanh", "beta"])
def test_density_entropy_kl_and_samples_agree_with_numerical_integration(name):
    ours = Distribution(ActionCodec(BOX, name), -0.5, name).requires_grad_(False)
    first, second = (
        ours(torch.tensor([row[: ours.outputs]]), None) for row in ([0.7, 2.0], [-0.2, 0.5])
    )
    x = torch.linspace(-1, 1, 20_001)[1:-1]
    stored = (x.atanh() if name == "tanh" else x)[:, None]
    logp, logq = (ours.log_prob(params.expand(len(x), -1), stored) for params in (first, second))
    x, logp, logq = x.numpy(), logp.numpy(), logq.numpy()
    mass = np.exp(logp) * 1e-4
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert ours.entropy(first).item() == pytest.approx(-(mass * logp).sum(), abs=1e-3)
    assert ours.kl(first, second).item() == pytest.approx((mass * (logp - logq)).sum(), abs=2e-3)

    torch.manual_seed(0)
    drawn = ours.sample(first.expand(20_000, -1), torch.randn(20_000, 1))
    actions = ActionCodec(BOX, name).decode_batch(drawn.numpy())
    assert actions.mean() == pytest.approx(2.5 + 1.5 * (mass * x).sum(), abs=0.02)
    assert 1 < actions.min() < actions.max() < 4


def test_a_user_s_normal_has_the_default_s_density_gradient_and_mode():
    codec, found = ActionCodec(spaces.Box(-1, 1, (2,))), []
    for family in "gaussian", Normal:
        ours, outputs = (
            Distribution(codec, 0.0, family),
            torch.tensor([[0.3, -0.6]], requires_grad=True),
        )
        params = ours(outputs, None)
        total = ours.log_prob(params, torch.tensor([[0.1, 0.9]])) + 0.3 * ours.entropy(params)
        trained = [outputs, *(p for p in ours.parameters() if p.numel())]
        found.append([total, *torch.autograd.grad(total, trained), ours.sample(params, None)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("family", ["tanh", "beta", Normal])
def test_a_policy_learns_to_aim_low_and_exports(family):
    options = {
        "lr": 0.02,
        "gamma": 0,
        "total_steps": 1536,
        "env_kwargs": {"continuous": True, "length": 99},
    }
    tiny("run", env=Wager, distribution=family, **options).fit()
    obs = {"prize": np.float32([2]), "seen": np.float32([0, 0.1])}
    assert load_policy("run").predict(obs)[1].max() < 1.6
    assert export.main(["run", "--onnx", "policy.onnx"]) == 0  # it checks itself against predict


@pytest.mark.parametrize("family", ["gaussian", "tanh", "beta"])
def test_a_model_scores_the_environment_s_own_actions(family):
    trainer = tiny("run", env="Pendulum-v1", distribution=family, total_steps=128)
    trainer.fit()
    actions = np.linspace(-8, 8, 3201) if family == "gaussian" else np.linspace(-2, 2, 801)[1:-1]
    logp = trainer.model.log_prob(np.zeros((len(actions), 3)), actions[:, None])
    # The density is in units of half the action's range, which is 2.
    assert logp.exp().sum().item() * 0.005 / 2 == pytest.approx(1, abs=0.01)


class Summed(Normal):
    def distribution(self, params):
        return torch.distributions.Normal(params.sum(-1), 1.0)


class Infinite(Normal):
    def distribution(self, params):
        return torch.distributions.Normal(params[..., :1], torch.inf)


class Unbounded(Wager):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"distribution": "laplace"}, "gaussian, tanh, beta, or module:name"),
        ({"distribution": "beta", "env": "CartPole-v1"}, "continuous actions"),
        ({"distribution": "tanh", "env": Unbounded}, "needs bounded actions"),
        ({"distribution": torch.nn.Identity}, "with a count `outputs`"),
        ({"distribution": Summed}, r"Summed.* sample the shape \[3\].*\[batch, 1\]"),
        ({"distribution": Infinite}, r"Infinite.* not finite.*\[batch, 1\]"),
    ],
)
def test_a_distribution_that_cannot_work_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **{"env": "Pendulum-v1"} | options).fit()
