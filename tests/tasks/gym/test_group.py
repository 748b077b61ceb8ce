import numpy as np
import pytest
from gymnasium import spaces

from ppo_mpi.nets.codecs import ActionCodec, Codecs, ObservationCodec


def codecs(features):
    space = spaces.Box(-np.inf, np.inf, (features,))
    return Codecs(ObservationCodec(space), ActionCodec(spaces.Discrete(2)))


@pytest.mark.parametrize("features", [3, 300])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, -1e-45])
def test_only_a_value_that_is_not_finite_is_a_fault_in_an_observation(features, value):
    vector = np.ones((4, features), np.float32)
    vector[2, 1] = value
    expected = None if np.isfinite(value) else (2, f"{value} in observation[1]")
    assert codecs(features).fault_in({"vector": vector}) == expected


@pytest.mark.parametrize("form", [list, np.array, lambda rewards: np.array(rewards)[:, None]])
def test_a_reward_that_is_not_finite_is_found_in_any_form(form):
    assert codecs(1).fault_in({}, form([1.0, 1e308, 1e308])) is None
    assert codecs(1).fault_in({}, form([1.0, -np.inf, 2.0])) == (1, "a reward of -inf")
