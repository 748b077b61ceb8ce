import numpy as np
import pytest
import torch

from ppo_mpi.kernels.beta import digamma, log_gamma, trigamma
from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import exp, log, sigmoid, tanh
from ppo_mpi.kernels.matrix import Rows
from tests.support.kernels import call, operand

LAST_BIT = np.finfo(np.float32).eps
TRUE = {
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "log_gamma": torch.lgamma,
    "digamma": torch.digamma,
    "trigamma": lambda x: torch.polygamma(1, x),
}


@Kernel
def each_function(rows: int, x: Rows, y: Rows) -> None:
    for i in range(0, x.width, LANES):
        v = x[0, i]
        y[0, i], y[1, i], y[2, i], y[3, i] = exp(v), log(v), tanh(v), sigmoid(v)
        y[4, i], y[5, i], y[6, i] = log_gamma(v), digamma(v), trigamma(v)


def computed(name, x):
    y = np.empty((len(TRUE), len(x)), np.float32)
    call(each_function, operand(x[None]), operand(y))
    return y[list(TRUE).index(name)]


@pytest.mark.parametrize(
    ("name", "points", "bits", "near_zero"),
    [
        ("exp", np.linspace(-87, 88, 100_001), 2, 0),
        ("log", np.geomspace(1e-30, 1e30, 100_001), 2, 0),
        ("tanh", np.linspace(-12, 12, 100_001), 4, 0),
        ("sigmoid", np.linspace(-80, 80, 100_001), 3, 0),
        ("log_gamma", np.geomspace(1, 1e6, 100_001), 4, 16),
        ("digamma", np.geomspace(1, 1e6, 100_001), 2, 4),
        ("trigamma", np.geomspace(1, 1e6, 100_001), 4, 0),
    ],
    ids=list(TRUE),
)
def test_it_equals_torch_in_float64_up_to_the_last_bits(name, points, bits, near_zero):
    x = points.astype(np.float32)
    expected = TRUE[name](torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(computed(name, x), expected, bits * LAST_BIT, near_zero * LAST_BIT)


@pytest.mark.parametrize("name", TRUE)
def test_a_value_has_the_same_bits_alone_as_in_a_vector(name):
    x = np.linspace(1, 9, 100, dtype=np.float32)
    alone = [computed(name, x[i : i + 1])[0] for i in range(len(x))]
    np.testing.assert_array_equal(computed(name, x), alone)


@pytest.mark.parametrize("name", TRUE)
def test_nan_stays_nan(name):
    assert np.isnan(computed(name, np.full(67, np.nan, np.float32))).all()


def test_an_illegal_action_has_no_probability_and_a_huge_ratio_is_infinite():
    x = np.array([-np.inf, -1e30, -88, 0, 89, np.inf], np.float32)
    np.testing.assert_array_equal(computed("exp", x), [0, 0, 0, 1, np.inf, np.inf])
