from dataclasses import replace

import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import plan_for
from ppo_mpi.learn.adaptive import AdaptiveLr, steered
from tests.support.games import Nim
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, tiny
from tests.support.steering import asking, column

ADAPTIVE = {"lr_schedule": "adaptive", "lr": 0.01, "adaptive_kl": 0.002}


@pytest.mark.parametrize(
    ("gain", "kl", "env_steps", "lag", "changes", "expected"),
    [
        (3, 0.02, 0, 0, {}, 3),
        (3, 0.01, 0, 0, {}, 3 * 2**0.35),
        (3, 0.02, 750, 0, {}, 3 / 4**0.35),  # the aim has fallen to a quarter
        (3, 0.02, 750, 0, {"total_steps": None}, 3),
        (3, 0.005, 0, 0, {"target_kl": 0.01}, 3),
        (3, 0, 0, 0, {}, 6),
        (3, 9, 0, 0, {}, 1.5),
        (3, 0, 0, 3, {}, 3 * 2**0.25),
        (20, 0, 0, 0, {}, 30),
        (20, 0, 500, 0, {}, 15),
        (0.015, 9, 0, 0, {}, 0.01),
    ],
)
def test_the_gain_moves_toward_the_aim_within_bounds(gain, kl, env_steps, lag, changes, expected):
    plan = replace(plan_for(Config(total_steps=1000, adaptive_kl=0.02)), **changes)
    moved = steered(AdaptiveLr(0.1, 64, gain), kl, plan, env_steps, lag)
    assert moved == pytest.approx((0.1, 64, expected))


def test_each_step_size_follows_from_the_logged_kl_and_is_the_one_used():
    tiny("run", **ADAPTIVE).fit()
    lrs, kls = column("run", "lr"), column("run", "approx_kl")
    assert lrs[:2] == [0.01, 0.01]
    for done in range(3):
        change = (0.002 * (1 - done / 4) / kls[2 * done + 1]) ** 0.35
        assert lrs[2 * done + 2] == pytest.approx(lrs[2 * done] * min(max(change, 0.5), 2))
    assert [row["lr"] for row in rows("run", "metrics")] == lrs[1::2]

    by_hand = {epoch: {"lr": lr} for epoch, lr in enumerate(lrs)}
    tiny("by-hand", lr=0.01).fit(asking(by_hand))
    assert_same_run("run", "by-hand")


@pytest.mark.parametrize("scaling", ["none", "invariant"])
def test_a_resize_scales_the_step_size_once_and_a_new_lr_starts_the_steering_again(scaling):
    options = ADAPTIVE | {"batch_scaling": scaling}
    tiny("alone", **options).fit()
    tiny("resized", **options).fit(asking({2: {"batch_size": 8}}))
    tiny("set", **options).fit(asking({3: {"lr": 0.003}}))
    assert column("alone", "lr")[2] != 0.01
    assert column("resized", "lr")[2] == pytest.approx(column("alone", "lr")[2] / 2)
    assert column("set", "lr")[3] == 0.003 != column("set", "lr")[4]


def test_an_iteration_that_target_kl_ends_lowers_the_step_size():
    tiny("run", **ADAPTIVE | {"target_kl": 1e-7}).fit()
    assert all(column("run", "kl_stop"))
    lrs = column("run", "lr")
    assert lrs == sorted(set(lrs), reverse=True)


@pytest.mark.parametrize("options", [{}, {"algo": "ppg-ewma", "phase_iterations": 2}])
def test_a_resumed_run_keeps_its_step_size(options):
    def stop(trainer, epoch, total_step):
        if epoch == 3:
            trainer.stop()

    tiny("whole", **ADAPTIVE | options).fit()
    tiny("run", **ADAPTIVE | options).fit(stop)
    assert len(rows("run", "metrics")) == 2
    Trainer(resume="run").fit()
    assert_same_run("whole", "run")
    assert len(set(column("run", "lr"))) == 4


def test_each_policy_follows_its_own_kl():
    tiny("run", env=Nim, policies="separate", total_steps=256, **ADAPTIVE | {"lr": 0.03}).fit()
    _, measured, used, _ = rows("run", "epochs")
    names = [key.removeprefix("lr/") for key in used if key.startswith("lr/")]
    lrs = [used[f"lr/{name}"] for name in names]
    changes = [(0.002 / measured[f"approx_kl/{name}"]) ** 0.35 for name in names]
    assert lrs == pytest.approx([0.03 * min(max(change, 0.5), 2) for change in changes])
    assert min(lrs) < max(lrs) == used["lr"]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_the_step_size_is_the_same_on_any_rank_count(comm, shared_path):
    def train(out, comm):
        tiny(out, comm=comm, shards=3, **ADAPTIVE).fit(asking({3: {"batch_size": 50}}))

    assert_same_on_one_rank(comm, shared_path, train)
    assert len(set(column(shared_path / "all", "lr"))) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": {"lr": "0:0.1"}}, "schedule for lr cannot be combined with lr_schedule"),
        ({"epochs": 1, "batch_size": 100}, "lr_schedule=adaptive .* only one"),
    ],
)
def test_what_leaves_nothing_to_steer_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        tiny("run", **ADAPTIVE | options)


def test_a_lone_step_on_replayed_stale_data_steers_nothing_and_says_so(capsys):
    options = {"replay_iterations": 2, "staleness": 1, "epochs": 1, "batch_size": 256}
    tiny("run", total_steps=1280, **ADAPTIVE | options).fit()
    assert {row["lr"] for row in rows("run", "metrics")} == {0.01}
    assert capsys.readouterr().err.count("stands still") == 1


def test_it_takes_the_place_of_a_curve_only_with_a_new_lr_and_the_run_resumes(capsys):
    trainer = tiny("run", schedule={"lr": "0:3e-4,1000:1e-4"})
    for epoch, _ in trainer.fitter():
        if epoch == 1:
            trainer.lr_schedule = "adaptive"
        if epoch == 3:
            trainer.set_params(lr_schedule="adaptive", lr=0.01)
            trainer.stop()
    assert "lr follows a schedule" in capsys.readouterr().err
    assert [row["epoch"] for row in rows("run", "changes")] == [4]
    assert Trainer(resume="run").fit()["status"] == "finished"
    assert rows("run", "metrics")[-1]["lr"] not in (0.01, 3e-4)
