import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi.learn.advantages import generalized_advantages, running_returns

unit = st.floats(0, 1)


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_a_cut_step_bootstraps_unless_it_is_terminated(terminated, target):
    one = np.ones(1)
    found = generalized_advantages(one, 3 * one, 10 * one, one == terminated, one == 1, 0.9, 0.95)
    np.testing.assert_allclose(found, [[target - 3], [target]])


def test_gae_with_lambda_one_is_the_discounted_return_minus_the_value():
    reward, value, last = np.array([1.0, 2, 4]), np.array([5.0, 6, 7]), np.arange(3) == 2
    found = generalized_advantages(reward, value, np.roll(value, -1), last, last, 0.5, 1)
    np.testing.assert_allclose(found, [[-2, -2, -3], [3, 4, 4]])


@given(st.integers(1, 70), unit, unit, unit, st.booleans())
def test_gae_equals_the_recursion_taken_step_by_step(steps, gamma, lam, cut_rate, off_policy):
    rng = np.random.default_rng(steps)
    reward, value, next_value = rng.normal(size=(3, steps))
    cut = rng.random(steps) < cut_rate**3
    cut[-1] = True
    terminated = cut & (rng.random(steps) < 0.5)
    ratio = rng.lognormal(size=steps) if off_policy else None
    rho = np.minimum(ratio, 1) if off_policy else np.ones(steps)
    expected = np.zeros(steps)
    for t in reversed(range(steps)):
        expected[t] = reward[t] + (0 if terminated[t] else gamma * next_value[t]) - value[t]
        expected[t] += 0 if cut[t] else gamma * lam * rho[t + 1] * expected[t + 1]
    found = generalized_advantages(reward, value, next_value, terminated, cut, gamma, lam, ratio)
    np.testing.assert_allclose(found, [expected, value + rho * expected], atol=1e-10)


def test_running_returns_carry_over_and_begin_anew_with_each_episode():
    first = np.array([[False, False, True, False], [True, False, False, False]])
    found = running_returns(np.ones((2, 4)), first, np.array([8.0, 8.0]), 0.5)
    np.testing.assert_allclose(found, [[5, 3.5, 1, 1.5], [1, 1.5, 1.75, 1.875]])
