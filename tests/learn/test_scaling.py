from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import check_plan, plan_for
from tests.support.runs import rows, summary, tiny

PAPER = Config(
    algo="ppg-ewma",
    batch_scaling="invariant",
    reference_batch_size=8192,
    num_envs=256,
    rollout_steps=256,
    shards=4,
    lr=5e-4,
)


@pytest.mark.parametrize(
    ("c", "lr", "ewma_decay", "advantage_decay", "phase_iterations", "rollout"),
    [
        (1, 5e-4, 0.888889, 0, 32, (256, 256)),
        (4, 2.5e-4, 0.969697, 0.6, 128, (64, 256)),
        (16, 1.25e-4, 0.992248, 0.882353, 512, (16, 256)),
        (256, 3.125e-5, 0.999512, 0.992218, 8192, (4, 64)),
        (0.25, 1e-3, 0.666667, 0, 8, (1024, 256)),
    ],
)
def test_the_rules_give_the_published_table(
    c, lr, ewma_decay, advantage_decay, phase_iterations, rollout
):
    plan = plan_for(replace(PAPER, batch_size=int(8192 / c)))
    assert plan.lr == pytest.approx(lr)
    assert plan.ewma_decay == pytest.approx(ewma_decay, abs=1e-6)
    assert plan.advantage_decay == pytest.approx(advantage_decay, abs=1e-6)
    assert (plan.phase_iterations, plan.num_envs, plan.rollout_steps) == (
        phase_iterations,
        *rollout,
    )


@given(st.integers(1, 8), st.integers(8, 40), st.integers(8, 99), st.integers(1, 64), st.data())
def test_a_scaled_rollout_is_proportional_to_the_batch_and_holds_it(
    shards, envs, steps, reference, data
):
    size = data.draw(st.integers(1, 50 * reference))
    config = replace(PAPER, shards=shards, num_envs=envs, rollout_steps=steps)
    config = replace(config, reference_batch_size=reference, batch_size=size)
    plan = plan_for(config)
    check_plan(plan)
    exact = envs * steps * size / reference
    assert abs(plan.num_envs * plan.rollout_steps - exact) <= plan.num_envs


def test_scaling_up_and_down_in_a_run_restores_every_value(capsys):
    options = {"batch_scaling": "invariant", "advantage_decay": 0.3, "shards": 2, "quiet": False}
    tiny("alone", **options, total_steps=128).fit()
    capsys.readouterr()
    sizes = {2: 128, 4: 7, 6: 100, 8: 32}
    trainer = tiny("run", **options, total_steps=1500)
    for epoch, _ in trainer.fitter():
        trainer.batch_size = sizes.get(epoch, trainer.batch_size)
    assert summary("run")["plan"] == summary("alone")["plan"] | {"total_steps": 1500}
    used = [(r["batch_size"], r["samples"], r["lr"]) for r in rows("run", "epochs")[::2]]
    assert used[:3] == [(32, 128, 3e-4), (128, 512, 6e-4), (7, 28, pytest.approx(1.40312e-4, 1e-4))]
    assert used[4] == used[0]
    printed = capsys.readouterr()
    assert "batch_size 32 -> 128, num_envs 8 -> 32, lr 0.0003 -> 0.0006" in printed.out
    assert printed.err.count("assumes one epoch (epochs=2) and an EWMA") == 1


def test_there_is_no_warning_where_the_rules_hold(capsys):
    tiny("run", batch_scaling="invariant", algo="ppo-ewma", epochs=1, batch_schedule="200:64").fit()
    assert capsys.readouterr().err == ""


def test_without_scaling_only_the_batch_size_changes():
    tiny("alone").fit()
    tiny("run", batch_schedule="200:64").fit()
    assert summary("run")["plan"] == summary("alone")["plan"] | {"batch_size": 64}
