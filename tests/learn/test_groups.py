import numpy as np
import pytest

from ppo_mpi.learn.advantages import all_equal, grpo_advantages, rloo_advantages


def test_grpo_standardises_each_group_by_itself():
    # Means 0.25 and 5; deviations over n − 1 are 0.5 and 2.
    found = grpo_advantages(np.array([[1.0, 0, 0, 0], [6, 6, 6, 2]]))
    np.testing.assert_allclose(found[0], np.array([0.75, -0.25, -0.25, -0.25]) / 0.5001)
    np.testing.assert_allclose(found[1], np.array([1, 1, 1, -3]) / 2.0001)


def test_rloo_takes_away_the_mean_of_the_others():
    assert rloo_advantages(np.array([[1.0, 3, 8]])).tolist() == [[-4.5, -1.5, 6]]


@pytest.mark.parametrize("estimator", [grpo_advantages, rloo_advantages])
def test_a_completion_with_no_score_is_as_if_absent(estimator):
    found = estimator(np.array([[1, np.nan, 4], [np.nan, 2, np.nan], [np.nan] * 3]))
    first, last = estimator(np.array([[1.0, 4]]))[0]
    assert found.tolist() == [[first, 0, last], [0, 0, 0], [0, 0, 0]]


def test_equal_rewards_give_exactly_nothing_though_their_mean_rounds():
    reward = np.array([[0.1, 0.1, 0.1], [0.1, 0.1, 0.2]])
    assert reward[0].mean() != 0.1
    assert grpo_advantages(reward)[0].tolist() == [0, 0, 0]
    assert all_equal(reward).tolist() == [True, False]
