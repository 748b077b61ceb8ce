import numpy as np
import pytest
from numba import njit

from ppo_mpi.backends.fused import activations
from ppo_mpi.backends.fused.cache import load_kernels

LAST_BIT = np.finfo(np.float32).eps


@pytest.fixture(scope="module")
def compiled():
    """Each function in a loop, as the kernels use it."""
    load_kernels()
    from ppo_mpi.backends.fused.elementary import exp, log
    from ppo_mpi.backends.fused.matmul import matmul

    def tanh(x):
        y = np.empty_like(x)
        start, result = x.ctypes.data, y.ctypes.data
        matmul.ctypes(0, 0, 0, 0, start, 0, result, 1, 0, len(x), activations.TANH, 0)
        return y

    def looped(function):
        @njit
        def loop(x):
            y = np.empty_like(x)
            for i in range(len(x)):
                y[i] = function(x[i])
            return y

        return loop

    return {"exp": looped(exp), "log": looped(log), "tanh": tanh}


@pytest.mark.parametrize(
    ("name", "points", "bits"),
    [
        ("exp", np.linspace(-87, 88, 100_001), 2),
        ("log", np.geomspace(1, 2**20, 100_001), 2),
        ("tanh", np.linspace(-12, 12, 100_001), 4),
    ],
    ids=["exp", "log", "tanh"],
)
def test_it_equals_numpy_in_float64_up_to_the_last_bits(compiled, name, points, bits):
    x = points.astype(np.float32)
    expected = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(compiled[name](x), expected, rtol=bits * LAST_BIT)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_a_value_has_the_same_bits_alone_as_in_a_vector(compiled, name):
    x = np.linspace(1, 9, 500, dtype=np.float32)
    alone = [compiled[name](x[i : i + 1])[0] for i in range(len(x))]
    np.testing.assert_array_equal(compiled[name](x), alone)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_nan_stays_nan(compiled, name):
    assert np.isnan(compiled[name](np.full(67, np.nan, np.float32))).all()


def test_an_illegal_action_has_no_probability_and_a_huge_ratio_is_infinite(compiled):
    x = np.array([-np.inf, -1e30, -88, 0, 89, np.inf], np.float32)
    np.testing.assert_array_equal(compiled["exp"](x), [0, 0, 0, 1, np.inf, np.inf])
