import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi.base.moments import decayed_moments, merge_moments, moments_of


def test_thirty_zeros_and_ten_tens_have_mean_2_5_and_variance_18_75():
    parts = [moments_of(np.zeros(30)), moments_of(np.full(10, 10.0))]
    assert merge_moments(parts) == pytest.approx((40, 2.5, 18.75))


@given(st.lists(st.integers(0, 30), min_size=1).filter(sum), st.sampled_from([0, 1e6]))
def test_merged_moments_are_those_of_all_the_data_even_far_from_zero(counts, offset):
    data = (offset + np.random.default_rng(0).normal(size=(sum(counts), 3))).astype(np.float32)
    merged = merge_moments(map(moments_of, np.split(data, np.cumsum(counts)[:-1])))
    assert merged.weight == len(data)
    np.testing.assert_allclose(merged.mean, data.mean(0, dtype=np.float64), rtol=1e-10)
    np.testing.assert_allclose(merged.variance, data.var(0, dtype=np.float64), rtol=1e-7)


@pytest.mark.parametrize(("decay", "expected"), [(0, (10, 10, 0)), (0.5, (40, 2.5, 18.75))])
def test_decay_scales_the_weight_of_the_old_data(decay, expected):
    old, new = moments_of(np.zeros(60)), moments_of(np.full(10, 10.0))
    assert decayed_moments(old, new, decay) == pytest.approx(expected)
