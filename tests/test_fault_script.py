import pytest

from tests.support.faults import STEPS, Trial


@pytest.mark.parametrize(("kind", "under_mpirun"), [("ewma", 0), ("steered", 0), ("replay", 2)])
def test_runs_killed_at_random_moments_end_with_the_same_bits(tmp_path, kind, under_mpirun):
    every = 3 * STEPS if kind == "steered" else STEPS
    tally = Trial(tmp_path, kind, seed=5, iterations=20, every=every).play(5, under_mpirun)
    assert (tally["kills"], tally["of a fork"]) == (5, 5 - under_mpirun)
    assert tally["runs that matched"] >= 1
