import numpy as np
import pytest

from ppo_mpi.buffers.sampling import SumTree


@pytest.mark.parametrize("slots", [1, 2, 5, 64, 1000])
def test_the_tree_finds_what_a_search_of_the_running_sum_finds(slots):
    generator = np.random.default_rng(slots)
    masses = generator.integers(0, 4, slots).astype(float)
    masses[0] = 1
    tree = SumTree(slots)
    tree.set(np.arange(slots), generator.random(slots) * 1e30)
    tree.set(np.arange(slots), masses)
    points = np.arange(0, masses.sum(), 0.5)
    assert tree.total == masses.sum()
    assert tree.find(points).tolist() == np.searchsorted(masses.cumsum(), points, "right").tolist()


def test_a_point_rounded_up_to_the_total_lands_on_the_last_mass():
    tree = SumTree(8)
    tree.set(np.array([1, 2]), np.array([0.1, 0.2]))
    assert tree.find(np.array([0.0, tree.total])).tolist() == [1, 2]
