"""An option takes effect, or is refused."""

import numpy as np
import pytest
from gymnasium import spaces

from ppo_mpi import Trainer, UsageError, evaluate_policy, load_policy
from ppo_mpi.config.options import Config
from ppo_mpi.nets.codecs import Codecs
from tests.support.misread import Grid
from tests.support.puzzles import Count, Spot
from tests.support.runs import tiny

SHORT = {"num_envs": 2, "total_steps": 32, "epochs": 1}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"log_std": -1}, "log_std"),
        ({"episodic_life": True}, "episodic_life"),
        ({"episodic_life": True, "vector": "sync"}, "episodic_life"),
        ({"episodic_life": True, "env": Spot}, "episodic_life"),
        ({"encoder": "nature"}, "encoder"),
        ({"small_images": True}, "small_images"),
        ({"env": Spot, "normalize_obs": True}, "normalize_obs"),
        ({"env": Spot, "allow_unused": ()}, "hidden"),
    ],
)
def test_an_option_that_the_environment_gives_no_effect_is_refused(options, name):
    with pytest.raises(UsageError, match=f"^{name} has no effect without"):
        tiny("run", **SHORT | options).fit()


@pytest.mark.parametrize(
    "options",
    [
        {"env": Count, "episodic_life": True},
        {"env": lambda: Count(), "episodic_life": True, "num_envs": 1, "total_steps": 16}
        | {"batch_size": 16},  # with no trial of the seeding, whose steps would show the lives
        {"env": "Pendulum-v1", "log_std": -1},
        {"preset": "mujoco"},
        {"log_std": -1, "allow_unused": "log_std"},
    ],
)
def test_one_that_has_an_effect_or_is_a_presets_or_is_allowed_trains_in_silence(options, capsys):
    tiny("run", **SHORT | options).fit()
    Trainer(options.get("env"), config="run/config.toml", out="again").fit()
    assert not capsys.readouterr().err


def test_an_explicit_encoder_reads_a_small_grid(capsys):
    tiny("run", env=Grid, obs_keys="image direction", encoder="impala", **SHORT).fit()
    assert Trainer(resume="run", total_steps=64).fit()["env_steps"] == 64
    assert evaluate_policy("run", 1)["lengths"] == [5]
    weights = load_policy("run").module.state_dict()
    assert weights["trunk.encoder.image0.0.weight"].shape == (16, 3, 3, 3)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((7, 7, 3), (7, 7, 3)),
        ((3, 7, 7), (7, 7, 3)),
        ((7, 7, 20), (7, 7, 20)),
        ((20, 7, 7), (7, 7, 20)),
        ((2, 6, 7), (6, 7, 2)),
        ((4, 5), (4, 5, 1)),
    ],
)
def test_a_small_grids_sides_and_channels_are_found(shape, read):
    space, config = spaces.Box(0, 9, shape, np.uint8), Config(small_images=True)
    assert Codecs.of(space, spaces.Discrete(2), config).observation.images[0].shape == read
    assert not Codecs.of(space, spaces.Discrete(2), Config()).observation.images
