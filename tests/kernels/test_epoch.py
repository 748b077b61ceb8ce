"""A callback makes Python take each step. Without one the kernels do, and no bit may differ."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.steps import Stepper
from tests.support.games import Meadow
from tests.support.jobs import started
from tests.support.processes import ranks_of, wait_until
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, summary, tiny


class FewHares(Meadow):
    """Some games never have a hare, and none has one after its second episode."""

    episodes = 0

    def reset(self, seed=None, options=None):
        super().reset(seed)
        if not self.episodes:
            self.has_hare = self.rng.random() < 0.6
        self.episodes += 1
        if self.episodes > 2 or not self.has_hare:
            self.agents = ["fox_0"]
        return self.seen(self.agents)


RECIPE = {"preset": "none", "env": "Pendulum-v1", "batch_size": 8}
RUNS = {
    "textbook": {},
    "the recipe, past a turn of its bases": RECIPE,
    "shards with nothing in a minibatch": {"batch_size": 3},
    "a moving average": {"algo": "ppo-ewma", "weight_decay": 0.1},
    "PPG": {"algo": "ppg", "phase_iterations": 2, "optimizer": "soap"},
    "prioritised replay": {"replay_iterations": 2, "prioritized": True},
    "memory, with padding": {"recurrent": "lstm", "chunk_steps": 5, "batch_size": 80},
    "a policy that has no steps": {"env": FewHares},
    "or none to replay in a shard": {"env": FewHares, "replay_iterations": 2, "prioritized": True},
    "a mask": {"env": "Taxi-v4"},
    "sizes that follow measurements": {"lr_schedule": "adaptive", "batch_auto": True},
    "target_kl": {"target_kl": 0.002, "lr": 0.01},
    "target_kl from an average": {"target_kl": 0.002, "lr": 0.01, "algo": "ppo-ewma"},
    "max_grad_steps": {"max_grad_steps": 14},
}


def nothing(*arguments):
    pass


@pytest.fixture
def python_steps(monkeypatch):
    """The count of gradient steps before each that Python takes."""
    seen, step = [], Stepper._step

    def noted(self, shares):
        seen.append(self.policy.steps)
        return step(self, shares)

    monkeypatch.setattr(Stepper, "_step", noted)
    return seen


@pytest.mark.parametrize("name", RUNS)
def test_one_call_gives_the_bits_of_steps_in_python(name, python_steps):
    tiny("compiled", **RUNS[name]).fit()
    epochs = rows("compiled", "epochs")
    stops = sum(row.get("kl_stop", False) for row in epochs)
    # Python judges the step that ends an epoch early, and no other.
    assert len(python_steps) == stops
    assert bool(stops) == name.startswith("target_kl")
    tiny("stepwise", **RUNS[name]).fit(nothing)
    assert len(python_steps) == stops + sum(row["minibatches"] for row in epochs)
    assert_same_run("compiled", "stepwise")


def test_both_compare_the_kl_with_its_target_to_the_last_digit(monkeypatch):
    seen, exceeds = [], Stepper._exceeds_target
    monkeypatch.setattr(Stepper, "_exceeds_target", lambda s, kl: seen.append(kl) or exceeds(s, kl))
    options = {"lr": 0.01, "batch_size": 24}
    tiny("probe", target_kl=9, **options).fit(nothing)
    # A new highest KL that float32 rounds down.
    highs = [kl for n, kl in enumerate(seen) if n > 1 and kl > max(seen[:n])]
    target = next(rounded for kl in highs if (rounded := float(np.float32(kl))) < kl)
    for out, callback in ("compiled", None), ("stepwise", nothing):
        tiny(out, target_kl=target, **options).fit(callback)
    assert_same_run("compiled", "stepwise")


def spoiling(count):
    def advantages(rollout):
        target = rollout["reward"].astype(np.float32)
        target[0, :count] = 1e18  # with `vf_coef`, the gradient's square overflows
        return rollout["reward"] - rollout["value"], target

    return advantages


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_a_step_that_is_not_finite_is_skipped_in_the_same_way(optimizer):
    options = {"advantages": spoiling(1), "shards": 1, "optimizer": optimizer, "algo": "ppo-ewma"}
    options["vf_coef"] = 1000
    for out, callback in ("compiled", None), ("stepwise", nothing):
        assert tiny(out, **options).fit(callback)["skipped_steps"] == 8
    assert_same_run("compiled", "stepwise")
    with pytest.raises(TrainingError, match="5 gradient steps in a row"):
        tiny("failing", advantages=spoiling(16), vf_coef=1000).fit()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("options", [RECIPE, RUNS["target_kl"]], ids=["recipe", "target_kl"])
def test_each_rank_may_take_either_path(comm, shared_path, options):
    def train(out, comm):
        tiny(out, comm=comm, num_envs=11, **options).fit(nothing if comm.rank == 1 else None)

    assert_same_on_one_rank(comm, shared_path, train)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("hosts", [1, 2])
def test_so_it_may_where_ranks_share_out_the_sum(comm, shared_path, hosts, monkeypatch):
    from tests.support.hosts import spread

    monkeypatch.setattr("ppo_mpi.parallel.sums.SHARED_LIMIT", 0)
    monkeypatch.setattr("ppo_mpi.parallel.sums.PIECE", 100)

    def train(out, comm):
        own = spread(comm, comm.rank * hosts // 3)
        tiny(out, comm=own).fit(nothing if comm.rank == 1 else None)

    assert_same_on_one_rank(comm, shared_path, train)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_divide_the_products_of_soap_for_any_shape(comm, shared_path, hosts, monkeypatch):
    from tests.support.hosts import spread

    # The heads have fewer rows than there are ranks, and a side of 390 is not rotated.
    monkeypatch.setattr("ppo_mpi.kernels.soap._LEAST_SHARED_WORK", 0)
    options = {"optimizer": "soap", "hidden": (390, 11), "algo": "ppg", "phase_iterations": 2}

    def train(out, comm):
        own = spread(comm, comm.rank * hosts // 3)
        tiny(out, comm=own, **options).fit(nothing if comm.rank == 1 else None)

    assert_same_on_one_rank(comm, shared_path, train)


# Its first epoch takes many times the timeout, and nothing in it asks whether to stop.
LONG_EPOCH = """
import pathlib
from ppo_mpi.kernels.epoch import CompiledEpochs
from ppo_mpi.run.steering import Steering
from tests.support.runs import tiny

def noted(self, steps, take=CompiledEpochs.take):
    pathlib.Path("begun").touch()
    return take(self, steps)

CompiledEpochs.take, Steering.looks_within = noted, lambda *_: False
sizes = {"num_envs": 64, "rollout_steps": 1024, "total_steps": 10**6, "batch_size": 8}
tiny("run", hidden=(384, 384), timeout=2, **sizes).fit()
"""


def test_a_long_epoch_is_not_stuck_and_a_second_interrupt_ends_it():
    with started("-c", LONG_EPOCH) as job:
        wait_until(Path("begun").exists)
        for pause in 2.5, 0.3:
            time.sleep(pause)
            job.send_signal(signal.SIGINT)
        job.communicate(timeout=20)
    assert (summary("run")["reason"], summary("run")["iteration"]) == ("a second SIGINT", 1)
    assert summary("run")["grad_steps"] > 0
    assert not Path("run/epochs.jsonl").exists()


def test_a_rank_that_freezes_in_an_epoch_is_named_and_the_waiting_one_is_not():
    # It is then nearly always within SOAP's products.
    with started(
        "-c", LONG_EPOCH.replace("timeout=", "optimizer='soap', timeout="), ranks=2
    ) as job:
        wait_until(Path("begun").exists)
        os.kill(max(ranks_of(job)), signal.SIGSTOP)
        errors = job.communicate(timeout=60)[1]
    assert "error: rank 1 is stuck or cut off" in errors, errors
