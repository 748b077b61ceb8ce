import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi.kernels.backend import FusedBackend
from ppo_mpi.learn.adaptive import NoiseEstimate, NoiseMeter, updated_noise, variance_from_halves
from tests.support.gradients import share_by_share
from tests.support.runs import rows, tiny


class Cloud(gym.Env):
    """Observations of mean 0.25 and variance 4 in each of 1024 directions."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1024,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return 0.25 + 2 * self.np_random.standard_normal(1024, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("shards", "num_envs", "batch_size"), [(1, 4, 32), (1, 4, 400), (3, 4, 50), (5, 7, 12)]
)
def test_the_logged_scale_is_within_a_tenth_of_a_known_one(
    monkeypatch, shards, num_envs, batch_size
):
    def gradient_is_the_observation(self, rows, objective, out, key):
        out[:] = 0
        out[:1024] = rows["obs"]["vector"].sum(0)
        return len(rows["target"]), {}

    share_by_share(monkeypatch)
    monkeypatch.setattr(FusedBackend, "gradient", gradient_is_the_observation)
    sizes = {"shards": shards, "num_envs": num_envs, "batch_size": batch_size, "epochs": 12}
    tiny("run", env=Cloud, hidden=(1,), rollout_steps=100, total_steps=3500, **sizes).fit()
    assert rows("run", "metrics")[-1]["noise_scale"] == pytest.approx(4 / 0.25**2, rel=0.1)


@pytest.mark.parametrize("first", [1, 3, 5])
def test_the_variance_needs_no_pass_over_the_second_half(first):
    gradients = np.random.default_rng(0).normal(size=(10, 4))
    difference = gradients[:first].mean(0) - gradients[first:].mean(0)
    expected = first * (10 - first) / 10 * difference @ difference
    found = variance_from_halves(gradients[:first].sum(0), first, gradients.sum(0), 10)
    assert found == pytest.approx(expected)


def test_the_two_parts_are_averaged_and_a_negative_signal_has_no_scale():
    noise = updated_noise(NoiseEstimate(), 20, 1, 10, decay=0.5)
    assert noise.scale is None
    # S = ¼·20 + ½·10, and G² = ¼·(1 − 2) + ½·(4 − 1).
    assert updated_noise(noise, 10, 4, 10, decay=0.5).scale == pytest.approx(10 / 1.25)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_measuring_changes_no_bit(monkeypatch, backend, tmp_path):
    for name, interval in ("never", 0), ("always", 1):
        monkeypatch.setattr(NoiseMeter, "interval", lambda *_, every=interval: every)
        tiny(name, backend=backend, algo="ppo-ewma", shards=3).fit()
    assert rows("never", "metrics")[-1]["noise_scale"] is None
    assert rows("always", "metrics")[-1]["noise_scale"] > 0
    assert rows("never", "epochs") == rows("always", "epochs")
    assert len({path.read_bytes() for path in tmp_path.glob("*/policy.safetensors")}) == 1
