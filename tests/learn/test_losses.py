import math

import pytest
import torch

from ppo_mpi.learn import losses


def value_and_slope(function, x):
    x = torch.tensor(float(x), dtype=torch.float64, requires_grad=True)
    y = function(x)
    return y.item(), torch.autograd.grad(y, x)[0].item()


def scalar(x):
    return torch.tensor(float(x), dtype=torch.float64)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_the_surrogate_is_clipped_only_where_that_is_pessimistic(ratio, advantage, loss, slope):
    advantage, zero = scalar(advantage), scalar(0)
    for surrogate in (
        lambda logp: losses.clipped_surrogate(logp, advantage, 0.2),
        lambda logp: losses.decoupled_surrogate(logp, zero, zero, advantage, 0.2),
    ):
        assert value_and_slope(surrogate, math.log(ratio)) == pytest.approx((loss, slope))


@pytest.mark.parametrize(
    ("policy", "proximal", "behaviour", "loss", "slope"),
    [(0.44, 0.4, 0.2, -2.2, -2.2), (0.6, 0.4, 0.2, -2.4, 0), (0.4, 0.4, 1e-300, -100, -100)],
)
def test_the_decoupled_surrogate_weighs_by_behaviour_up_to_100(
    policy, proximal, behaviour, loss, slope
):
    others = scalar(proximal).log(), scalar(behaviour).log(), scalar(1), 0.2
    found = value_and_slope(lambda x: losses.decoupled_surrogate(x, *others), math.log(policy))
    assert found == pytest.approx((loss, slope))


@pytest.mark.parametrize(
    ("value", "clip", "loss", "slope"),
    [(2, None, 1, -2), (0.25, 0.5, 7.5625, -5.5), (2, 0.5, 6.25, 0), (-1, 0.5, 16, -8)],
)
def test_value_error_toward_3_from_an_old_value_of_0(value, clip, loss, slope):
    found = value_and_slope(lambda v: losses.value_error(v, scalar(3), scalar(0), clip), value)
    assert found == pytest.approx((loss, slope))


def test_the_mean_approximate_kl_is_the_true_kl():
    old, new = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    mean = (old * losses.approximate_kl((new / old).log())).sum()
    assert mean.item() == pytest.approx(math.log(5 / 3))
