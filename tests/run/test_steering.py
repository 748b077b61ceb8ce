import json
import threading
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.losses import watch_shares
from tests.support.runs import assert_same_run, rows, summary, tiny
from tests.support.steering import GROWING, Clock, Wide, asking, column, sources


def test_a_request_overrides_the_schedule_until_its_next_point():
    trainer = tiny("run", batch_schedule="0:16,200:32,500:128", total_steps=640)
    trainer.fit(asking({3: {"batch_size": 64}}))
    assert column("run", "batch_size") == [16, 16, 32, 64, 64, 64, 128, 128, 128, 128]
    assert sources("run") == [(3, "schedule"), (4, "python"), (7, "schedule")]


def test_a_request_beats_a_schedule_point_at_the_same_boundary():
    trainer = tiny("run", batch_schedule="128:16", batch_scaling="invariant", total_steps=384)
    trainer.fit(asking({1: {"batch_size": 64}}))
    assert column("run", "batch_size") == [32, 32, 64, 64]


@pytest.mark.parametrize("size", [16, 64])
def test_a_request_turns_the_controller_off_even_for_the_size_it_was_about_to_pick(size):
    tiny("alone", **GROWING).fit()
    first, second = rows("alone", "changes")
    assert (first["values"], second["values"]) == ({"batch_size": 64}, {"batch_size": 128})

    tiny("run", **GROWING).fit(asking({first["epoch"] - 1: {"batch_size": size}}))
    Trainer(resume="run", total_steps=2 * GROWING["total_steps"]).fit()
    assert sources("run")[0] == (first["epoch"], "python")
    assert "auto" not in dict(sources("run")).values()
    assert summary("run")["plan"]["batch_size"] == size


def test_asking_for_the_present_size_or_a_refused_one_leaves_the_controller_on():
    tiny("alone", **GROWING).fit()
    epoch = sources("alone")[0][0] - 1
    tiny("run", **GROWING).fit(asking({1: {"batch_size": 32}, epoch: {"rollout_steps": 1}}))
    assert_same_run("alone", "run")


def test_a_batch_larger_than_the_rollout_is_refused_at_the_start_and_live(capsys):
    sizes = {"num_envs": 2, "rollout_steps": 5, "total_steps": 30}
    with pytest.raises(UsageError, match=r"batch_size=2000 .* = 10\)"):
        tiny("never", batch_size=2000, **sizes)
    trainer = tiny("run", batch_size=5, **sizes)
    assert trainer.fit(asking({1: {"batch_size": 2000}}))["status"] == "finished"
    assert (column("run", "batch_size"), trainer.batch_size, sources("run")) == ([5] * 6, 5, [])
    assert capsys.readouterr().err.count("batch_size=2000 is larger than the rollout") == 1


def test_a_rollout_cannot_shrink_below_the_batch_or_the_shards(capsys):
    tiny("run", shards=4).fit(asking({1: {"rollout_steps": 2}, 3: {"num_envs": 3}}))
    assert column("run", "samples") == [128] * 8
    assert capsys.readouterr().err.count("Refused") == 2


def test_a_batch_may_wait_for_the_larger_rollout_that_was_asked_for_before_it():
    def grow(trainer, epoch, total_step):
        trainer.num_envs = 16
        trainer.batch_size = 256

    tiny("run", total_steps=384).fit(grow)
    assert column("run", "batch_size") == [32, 32, 256, 256]


@pytest.mark.parametrize("resumed", [False, True])
def test_minibatch_counts_and_the_step_size_follow_a_new_rollout(resumed):
    values = {"num_envs": 12, "rollout_steps": 20}
    trainer = tiny("run", lr=0.1, lr_schedule="linear", total_steps=800, shards=2)
    if resumed:
        trainer.fit(lambda trainer, *_: trainer.stop())
        Trainer(resume="run", **values).fit()
    else:
        trainer.fit(asking({1: values}))
    assert column("run", "samples")[1::2] == [128, 240, 240, 192]
    assert column("run", "minibatches")[1::2] == [4, 8, 8, 6]
    assert column("run", "lr")[1::2] == pytest.approx([0.1, 0.084, 0.054, 0.024])


def test_environments_that_stay_keep_their_episodes(monkeypatch):
    shares = watch_shares(monkeypatch)
    sizes = {"num_envs": 4, "rollout_steps": 5, "batch_size": 10, "epochs": 1, "total_steps": 70}
    tiny("run", env=Clock, shards=2, **sizes).fit(asking({1: {"num_envs": 7}, 2: {"num_envs": 3}}))
    seen = np.concatenate([share.rows["vector"][:, 0] for share in shares])
    # Three play for 15 steps, one for 10, and three for 5.
    assert np.bincount(seen.astype(int)).tolist() == [7] * 5 + [4] * 5 + [3] * 5


def test_sizes_rise_by_one_each_epoch_under_prefetch_and_the_bits_are_those_without_it():
    before, helpers = set(threading.enumerate()), {0: set(), 3: set()}
    for depth, found in helpers.items():

        def look(trainer, epoch, total_step, found=found):
            found.update(t for t in threading.enumerate() if "prefetch" in t.name)

        options = {"env": Wide, "batch_size": 64, "rollout_steps": 32, "total_steps": 768}
        trainer = tiny(f"{depth}", prefetch=depth, shards=2, **options)
        for epoch, _ in trainer.fitter(look):
            trainer.batch_size += 1
            if epoch == 5:  # the last epoch stops with minibatches still prepared
                trainer.target_kl = 1e-9
    assert column("3", "batch_size") == [64, 65, 66, 67, 68, 69]
    assert column("3", "minibatches") == [4, 4, 4, 4, 4, 1]
    assert_same_run("0", "3")
    assert (bool(helpers[0]), bool(helpers[3])) == (False, True)
    assert set(threading.enumerate()) <= before


def test_no_prefetch_thread_outlives_a_run_that_fails():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        tiny("run", env=Wide, prefetch=3).fit(lambda *_: 1 / 0)
    assert set(threading.enumerate()) <= before


STEERED = {2: {"batch_size": 50, "lr": 0.01}, 3: {"num_envs": 5}, 5: {"clip": 0.05}}


@pytest.mark.parametrize(
    "options", [{}, {"batch_schedule": "300:16"}, {"batch_scaling": "invariant"}, GROWING]
)
def test_replaying_the_record_repeats_a_steered_run(options):
    late = 24 if options is GROWING else 0
    steer = asking({epoch + late: v for epoch, v in STEERED.items()})
    tiny("first", shards=2, **options).fit(steer)
    Trainer(config="first/config.toml", replay_changes="first", out="second").fit()
    assert [source for _, source in sources("first")].count("python") == 3
    assert_same_run("first", "second")
    assert rows("first", "changes") == rows("second", "changes")


@pytest.mark.parametrize("replayed", [False, True])
def test_changes_made_after_the_last_checkpoint_are_made_again_and_recorded_once(replayed):
    def steer_then_fail(trainer, epoch, total_step):
        if not replayed:
            asking(STEERED)(trainer, epoch, total_step)
        if epoch == 6:
            raise ZeroDivisionError

    tiny("whole").fit(asking(STEERED))
    options = {"replay_changes": "whole"} if replayed else {}
    with pytest.raises(ZeroDivisionError):
        tiny("run", checkpoint_every=128, **options).fit(steer_then_fail)
    Trainer(resume="run").fit()
    assert_same_run("whole", "run")
    assert rows("whole", "changes") == rows("run", "changes")


@pytest.mark.parametrize(
    "line",
    [
        '{"epoch": 3, "val',
        "[]",
        '{"epoch": Infinity, "values": {}}',
        '{"epoch": 3, "values": {"seed": 1}}',
        '{"epoch": 3, "values": {"lr": -1}}',
        '{"epoch": 3, "values": 7}',
    ],
)
def test_a_damaged_record_is_refused_by_line_before_the_run_starts(line):
    Path("record").write_text(json.dumps({"epoch": 2, "values": {"lr": 0.1}}) + f"\n{line}\n")
    with pytest.raises(UsageError, match="record, line 2"):
        tiny("run", replay_changes="record")
    assert not Path("run").exists()
