import tracemalloc
from functools import reduce

import numpy as np
import pytest

from ppo_mpi.parallel.sums import GatheredSum, NativeSum, SharedSum, SlicedSum, shard_sum
from ppo_mpi.parallel.world import World


def vectors(shards, length, turn):
    """Of very different sizes, so that another order of addition gives other bits."""
    rng = np.random.default_rng(turn)
    return rng.lognormal(0, 4, (shards, length)).astype(np.float32)


def total_of(summed, world, everything):
    for row, shard in zip(summed.rows(), world.shards_of(len(everything)), strict=True):
        row[:] = everything[shard]
    return summed.total()


def test_one_rank_adds_its_shards_in_order():
    world, everything = World(), vectors(7, 101, 0)
    total = total_of(shard_sum(world, 7, 101), world, everything)
    np.testing.assert_array_equal(total, reduce(np.add, everything))
    assert (total != reduce(np.add, everything[::-1])).any()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("shards", "length"), [(8, 101), (11, 101), (11, 1)])
@pytest.mark.parametrize("kind", [SharedSum, GatheredSum, SlicedSum, NativeSum])
def test_every_kind_gives_the_sum_in_shard_order_turn_after_turn(comm, kind, shards, length):
    world = World(comm)
    with world.sharing_memory():
        summed = kind(world, shards, length)
        totals = [total_of(summed, world, vectors(shards, length, t)).copy() for t in range(3)]
    expected = [reduce(np.add, vectors(shards, length, t)) for t in range(3)]
    np.testing.assert_allclose(totals, expected, rtol=1e-6 if kind is NativeSum else 0)


@pytest.mark.mpi(min_size=2)
def test_a_large_sum_holds_under_four_vectors_a_rank_on_any_rank_count(comm):
    world, length = World(comm), 300_000
    tracemalloc.start()
    summed = shard_sum(world, world.size, length)
    summed.rows()[0][:] = world.rank + 1
    total = summed.total()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4 * length < peak < 3.6 * 4 * length
    assert set(total.tolist()) == {world.size * (world.size + 1) / 2}
