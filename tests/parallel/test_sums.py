import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ppo_mpi.parallel import sums
from ppo_mpi.parallel.sums import native_sum, shard_sum, shared_sum, tree_sum
from ppo_mpi.parallel.world import World
from tests.support.hosts import on_threads, spread


def vectors(shards, length, turn):
    """Of very different sizes, so that another order of addition gives other bits."""
    rng = np.random.default_rng(turn)
    return rng.lognormal(0, 4, (shards, length)).astype(np.float32)


def in_pairs(terms):
    """The tree from the bottom up: neighbours are added, and an odd one out waits."""
    while len(terms) > 1:
        odd = list(terms[len(terms) // 2 * 2 :])
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + odd
    return terms[0]


def three_turns(summed, world, shards, length):
    totals, own = [], world.shards_of(shards)
    for turn in range(3):
        rows = summed.rows()
        rows[:] = vectors(shards, length, turn)[own]
        totals.append(summed.total().copy())
        np.testing.assert_array_equal(rows, vectors(shards, length, turn)[own])
    return totals


def expected(shards, length):
    return [in_pairs(vectors(shards, length, turn)) for turn in range(3)]


def test_one_rank_adds_six_shards_as_the_docs_say():
    summed = shard_sum(World(), 6, 101)
    a, b, c, d, e, f = summed.rows()[:] = vectors(6, 101, 0)
    np.testing.assert_array_equal(summed.total(), ((a + b) + (c + d)) + (e + f))
    assert (summed.total() != a + b + c + d + e + f).any()


@given(
    hosts=st.lists(st.integers(1, 4), min_size=1, max_size=11),
    spare_shards=st.integers(0, 90),
    length=st.integers(1, 300),
    shared_limit=st.sampled_from([0, sums.SHARED_LIMIT]),
)
@example(hosts=[1], spare_shards=63, length=300, shared_limit=0)
@example(hosts=[5], spare_shards=59, length=300, shared_limit=0)
@example(hosts=[1] * 16, spare_shards=48, length=300, shared_limit=0)
@example(hosts=[31, 1, 32], spare_shards=0, length=300, shared_limit=0)
def test_any_ranks_on_any_hosts_give_the_bits_of_the_tree(
    hosts, spare_shards, length, shared_limit
):
    shards = sum(hosts) + spare_shards
    with (
        mock.patch.multiple(sums, PIECE=128, SHARED_LIMIT=shared_limit),
        mock.patch.object(sums, "SPLIT_ABOVE", 40),
    ):
        totals = on_threads(
            hosts, lambda w: three_turns(shard_sum(w, shards, length), w, shards, length)
        )
    np.testing.assert_array_equal(totals, [expected(shards, length)] * sum(hosts))


def traffic(hosts, shards, length):
    def send(world):
        shard_sum(world, shards, length).total()
        return world.leaders.sent

    return on_threads(hosts, send)


@pytest.mark.parametrize("hosts", [2, 4, 16, 32])
def test_a_host_sends_a_short_vector_once_a_doubling_and_a_long_one_twice_in_all(hosts):
    rounds = int(math.log2(hosts))
    assert traffic([2] * hosts, 4 * hosts, 1024) == [[4096] * rounds, []] * hosts
    halves = [(4 << 17) >> k for k in range(1, rounds + 1)]
    assert traffic([1] * hosts, hosts, 1 << 17) == [halves + halves[::-1]] * hosts


@pytest.mark.parametrize(("hosts", "shards"), [(3, 3), (7, 64), (23, 100)])
def test_uneven_hosts_send_at_most_one_message_more(hosts, shards):
    assert max(map(len, traffic([1] * hosts, shards, 100))) == int(math.log2(hosts)) + 1


LAYOUTS = {
    "one host": lambda rank: 0,
    "a host each": lambda rank: rank,
    "uneven hosts": lambda rank: (rank + 2) // 3,
    "two hosts in turn": lambda rank: rank // 2 % 2,
}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_real_ranks_give_the_bits_of_the_tree_turn_after_turn(comm, layout, monkeypatch):
    monkeypatch.setattr(sums, "PIECE", 10_000)
    world = World(spread(comm, LAYOUTS[layout](comm.rank)))
    kinds = [tree_sum, native_sum] + [shared_sum] * (layout == "one host")
    with world.sharing_memory():
        for kind in kinds:
            for shards, length in (8, 101), (11, 1), (11, 19_001):
                totals = three_turns(kind(world, shards, length), world, shards, length)
                tolerance = 1e-6 if kind is native_sum else 0
                np.testing.assert_allclose(totals, expected(shards, length), rtol=tolerance)


@pytest.mark.mpi(min_size=2)
def test_a_sum_leaves_the_users_own_messages_alone(comm):
    from mpi4py import MPI

    note = np.zeros(1, np.float32)
    waiting = comm.Irecv(note, MPI.ANY_SOURCE, MPI.ANY_TAG)
    summed = shard_sum(World(comm), comm.size, 1)
    summed.rows()[:] = 1
    assert summed.total() == comm.size
    comm.Send(np.float32([7]), (comm.rank + 1) % comm.size)
    waiting.Wait()
    assert note == 7


@pytest.mark.mpi(min_size=2)
def test_a_long_sum_holds_little_more_than_its_row_and_its_total(comm, monkeypatch):
    monkeypatch.setattr(sums, "PIECE", 10_000)
    world, length = World(comm), 300_000
    tracemalloc.start()
    summed = shard_sum(world, world.size, length)
    summed.rows()[0][:] = world.rank + 1
    total = summed.total()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * 4 * length < peak < 2.6 * 4 * length
    assert set(total.tolist()) == {world.size * (world.size + 1) / 2}
