import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppo_mpi.minibatch import minibatch_sizes, shard_shares


@pytest.mark.parametrize(
    ("total", "batch_size", "expected"),
    [
        (1024, 257, [257, 257, 257, 253]),
        (1024, 100, [100] * 9 + [124]),
        (967, 100, [100] * 9 + [67]),
        (150, 100, [100, 50]),
        (149, 100, [149]),
        (65, 64, [65]),
        (10, 64, [10]),
        (0, 64, []),
    ],
)
def test_a_remainder_under_half_a_batch_joins_the_minibatch_before(total, batch_size, expected):
    assert minibatch_sizes(total, batch_size) == expected


@settings(max_examples=150)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=9).filter(sum), st.integers(1, 80))
def test_shares_use_every_row_once_fill_each_minibatch_and_are_proportional(counts, batch_size):
    sizes = minibatch_sizes(sum(counts), batch_size)
    shares = shard_shares(tuple(counts), tuple(sizes))
    assert shares.min() >= 0
    assert shares.sum(1).tolist() == counts
    assert shares.sum(0).tolist() == sizes
    held = shares[:, ::-1].cumsum(1)[:, ::-1]
    assert np.abs(shares - held * sizes / held.sum(0)).max() < 1
