import pytest

from ppo_mpi import Trainer
from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import resolve
from ppo_mpi.learn.adaptive import NoiseEstimate, next_batch_size
from tests.support.runs import assert_same_run, heard, rows, tiny
from tests.support.steering import GROWING, column


@pytest.mark.parametrize(
    ("size", "variance", "signal", "expected"),
    [
        (256, 128, 1, 256),  # the target, √(512 × 128), is the size itself
        (256, 392, 1, 256),  # 448 is within the hysteresis
        (256, 450, 1, 512),  # 480 is not
        (512, 450, 1, 512),  # and the move is not undone
        (256, 32, 1, 128),
        (4096, 32, 1, 128),
        (256, 1e9, 1, 512),
        (256, 5, -0.1, 512),
        (256, 0, 0, 256),
        (8192, 1e9, 1, 8192),
        (64, 0.01, 1, 64),
    ],
)
def test_the_size_doubles_or_drops_to_its_target_within_bounds(size, variance, signal, expected):
    noise = NoiseEstimate(variance, signal, 10)
    assert next_batch_size(Config(batch_size=size, num_envs=1024), noise) == expected


@pytest.mark.parametrize(
    ("given", "size", "lr_schedule", "scaling"),
    [
        ({"batch_size": 8}, 64, "adaptive", "none"),
        ({"batch_size": 2048}, 64, "adaptive", "none"),
        ({"batch_size": 2048, "batch_min": 8}, 32, "adaptive", "none"),  # 4 × 1,024 in 128 steps
        ({"batch_size": 2048, "epochs": 200}, 1024, "adaptive", "none"),
        ({"batch_size": 2048, "num_envs": 1024}, 2048, "adaptive", "none"),
        ({"rollout_steps": 4, "epochs": 1}, 16, "adaptive", "none"),
        ({"total_steps": None}, 64, "adaptive", "none"),
        ({"lr_schedule": "linear"}, 64, "linear", "none"),
        ({"schedule": {"lr": "0:0.1"}}, 64, "constant", "none"),
        ({"batch_size": 8, "reference_batch_size": 128}, 8, "adaptive", "invariant"),
    ],
)
def test_what_batch_auto_starts_from(given, size, lr_schedule, scaling):
    said = []
    with heard(said.append):
        config = resolve({"preset": "textbook", "batch_auto": True} | given, 1)
    assert config.batch_size == size
    assert any(f"starts at {size}" in line for line in said) == (size != given.get("batch_size"))
    assert (config.lr_schedule, config.batch_scaling) == (lr_schedule, scaling)


def test_the_size_grows_in_an_unchanged_rollout_and_alike_over_a_resume():
    options = GROWING | {"batch_scaling": "none"}
    tiny("whole", **options).fit()
    assert sorted(set(column("whole", "batch_size"))) == [16, 32, 64]  # at last 8 × 128 in 16 steps
    assert set(column("whole", "samples")) == {128}

    tiny("run", **options).fit(lambda trainer, epoch, total_step: epoch == 9 and trainer.stop())
    assert len(rows("run", "metrics")) == 2
    Trainer(resume="run").fit()
    assert_same_run("whole", "run")
