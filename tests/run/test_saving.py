"""When a run saves, by a clock that the tests move."""

import logging
from types import SimpleNamespace

import pytest

from ppo_mpi import Trainer
from ppo_mpi.run import saving
from tests.support.endings import fail, saved_iteration, saved_iterations, weights
from tests.support.runs import assert_same_on_one_rank, assert_same_run, summary, tiny


@pytest.fixture
def without_snapshots_by_the_clock():
    """In place of conftest.py's: they are the subject here."""


def train(monkeypatch, iteration_seconds, save_seconds, **options):
    """Twelve iterations. Returns those that were saved, whether or not they stayed."""
    clock, saved, write = SimpleNamespace(now=0.0), [], saving.write_checkpoint

    def slow_write(run, state, *shards):
        clock.now += save_seconds(len(saved))
        saved.append(state["run"]["iteration"])
        return write(run, state, *shards)

    def slow_step(trainer, epoch, step):
        clock.now += iteration_seconds / 8

    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(saving, "write_checkpoint", slow_write)
    tiny("run", total_steps=12 * 128, **options).fit(slow_step)
    return saved


@pytest.mark.parametrize(
    ("iteration_seconds", "save_seconds", "options", "expected"),
    [
        (8, 0.125, {}, list(range(13))),
        # 0.125 s is 2% of 6.25 s. The first save alone does not outweigh the estimate before it.
        (2, 0.125, {}, [0, 1, 5, 9, 12]),
        (0.25, 0, {}, [0, 4, 8, 12]),
        (8, 0.125, {"snapshots": False}, [12]),
        (64, 0.125, {"snapshots": False}, [5, 10, 12]),
    ],
    ids=["cheap", "costly", "once a second", "none", "every five minutes"],
)
def test_a_snapshot_comes_when_it_costs_under_2_percent_of_the_time_since_the_last(
    monkeypatch, iteration_seconds, save_seconds, options, expected
):
    assert train(monkeypatch, iteration_seconds, lambda _: save_seconds, **options) == expected


def test_one_slow_save_does_not_put_off_the_next(monkeypatch):
    assert train(monkeypatch, 2, lambda count: 30 * (count == 3)) == list(range(13))


def test_snapshots_do_not_push_out_the_checkpoints_that_were_asked_for(monkeypatch):
    train(monkeypatch, 2, lambda _: 0, checkpoint_every=3 * 128, keep_checkpoints=4)
    assert saved_iterations("run") == [3, 6, 9, 12]


def test_a_run_has_a_checkpoint_and_a_policy_from_its_start(monkeypatch):
    monkeypatch.setattr(saving, "LEAST_SECONDS", float("inf"))
    fail(tiny("run"), 5)
    assert saved_iteration("run") == 0
    assert not weights("run")["policy_head.bias"].any()
    assert summary("run")["saved"] == {"checkpoint_iteration": 0, "policy_grad_steps": 0}
    assert Trainer(resume="run").fit()["saved"]["checkpoint_iteration"] == 4


def test_a_live_run_can_be_copied_though_its_snapshots_are_replaced_meanwhile(monkeypatch):
    monkeypatch.setattr(saving, "LEAST_SECONDS", 0)
    monkeypatch.setattr(saving, "SHARE", float("inf"))
    copies = []

    def begin_a_copy(trainer, epoch, step):
        if step == 9:
            copies.append(Trainer(resume="run", out="copy"))

    tiny("run", total_steps=1024).fit(begin_a_copy)
    assert 1 not in saved_iterations("run")
    assert copies[0].fit()["resumes"][0]["iteration"] == 1
    assert_same_run("copy", "run")


def test_a_step_limit_is_foreseen_though_a_schedule_shrinks_the_batch_inside_the_iteration():
    # 8 steps in the first iteration, then 32 in each.
    tiny("run", batch_schedule="256:8", max_grad_steps=30).fit()
    assert saved_iteration("run") == 1


def test_a_scripts_logging_setup_does_not_silence_the_warnings(capsys):
    tiny("run", total_steps=128).fit()
    logging.getLogger("ppo_mpi").disabled = True  # as logging.config.dictConfig does
    Trainer(resume="run", shards=2)
    assert "warning: Re-sharding from 8 to 2" in capsys.readouterr().err


@pytest.mark.mpi(min_size=2, max_size=2)
def test_a_callback_on_rank_0_alone_changes_no_bit(comm, shared_path):
    def train(out, comm):  # 16 steps an epoch, which is when a run first looks for a stop
        tiny(out, comm=comm, shards=2, batch_size=8).fit(None if comm.rank else lambda *_: None)

    assert_same_on_one_rank(comm, shared_path, train)
