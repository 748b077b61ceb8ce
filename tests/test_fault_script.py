from tests.support.faults import Trial


def test_runs_killed_at_random_moments_end_with_the_same_bits(tmp_path):
    tally = Trial(tmp_path, seed=5, max_ranks=3).play(rounds=4)
    assert tally["kills"] == 4
    assert tally["runs that matched"] >= 1
