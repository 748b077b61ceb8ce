import pytest

from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.values import read_options


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"batch_size": 512}, 32),
        ({"batch_size": 2048}, 128),
        ({"batch_size": 256, "num_envs": 1}, 1024),
        ({"batch_schedule": "0:64,9000:2048"}, 128),
        ({"schedule": {"batch_size": "0:64,9000:2048"}}, 128),
        ({"env": "pettingzoo.classic.hanabi_v5:env", "batch_size": 4096}, 64),
    ],
)
def test_a_default_rollout_gives_way_to_a_large_batch(given, steps):
    assert resolve(read_options({"env": "Hopper-v5"} | given), 1).rollout_steps == steps
