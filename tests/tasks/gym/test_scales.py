import numpy as np
import pytest

from tests.support.faulty import Drift
from tests.support.runs import tiny


class Scaled(Drift):
    """`spike` adds 1e9 to one observation, to one in 16, or to one reward."""

    def __init__(self, offset=0.0, scale=1.0, pay=1.0, spike=None):
        super().__init__()
        self.offset, self.scale, self.pay, self.spike, self.steps = offset, scale, pay, spike, 0

    def observe(self):
        spikes = {"once": self.steps == 70, "often": self.steps % 16 == 12}.get(self.spike, False)
        return super().observe() * np.float32(self.scale) + np.float32(self.offset + 1e9 * spikes)

    def step(self, action):
        self.steps += 1
        obs, reward, *rest = super().step(action)
        return obs, reward * self.pay + 1e9 * (self.spike == "reward" and self.steps == 20), *rest


BOTH = {"normalize_obs": True, "normalize_reward": True}


@pytest.mark.parametrize(
    ("env_kwargs", "options", "words"),
    [
        ({"offset": 1e9}, {}, "`normalize_obs`"),
        ({"scale": 1e6}, {}, "`normalize_obs`"),
        ({"offset": 1e9}, BOTH, "subtract its offset"),
        ({"scale": 1e-9}, BOTH, "observations are all smaller"),
        ({"spike": "once"}, BOTH, "An outlier in observation[0]"),
        ({"spike": "often"}, BOTH, "An outlier in observation[0]"),
        ({"pay": 1e-12}, BOTH, "rewards are all smaller"),
        ({"pay": 1e9}, {}, "`normalize_reward`"),
        ({"spike": "reward"}, BOTH, "clip_reward"),
        ({"scale": 1e6, "pay": 1e9}, BOTH, None),
        ({"spike": "once", "pay": 0}, {}, None),
    ],
)
def test_a_scale_that_prevents_learning_earns_one_warning(env_kwargs, options, words, capsys):
    tiny("run", env=Scaled, env_kwargs=env_kwargs, total_steps=896, epochs=1, **options).fit()
    warnings = capsys.readouterr().err.splitlines()
    assert [words in line for line in warnings] == ([True] if words else [])


def test_a_feature_that_comes_to_rest_beside_a_large_one_is_no_outlier(capsys):
    class Settling(Scaled):
        def observe(self):
            speed = (1 if self.steps < 16 else 1e-9) * self.x
            return np.array([speed, 1e6 * self.t], np.float32)

    tiny("run", env=Settling, epochs=1, **BOTH).fit()
    assert not capsys.readouterr().err
