"""Images, memory, own networks and curricula keep rank invariance, resizing and resume."""

from functools import partial

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.puzzles import Count, Recall, Spot, vector_of
from tests.support.runs import assert_same_run, rows, tiny, wait_for_all

NETWORKS = {
    "cnn": {"env": "tests.support.puzzles:Spot", "frame_stack": 2},
    "lstm": {"env": Recall, "env_kwargs": {"masks": "info"}, "recurrent": "lstm", "chunk_steps": 4},
    "own": {"model": "tests.support.networks:Noisy"},
}


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("network", NETWORKS)
def test_1_and_3_ranks_give_the_same_bits_across_a_resize_and_a_resume(comm, shared_path, network):
    from mpi4py import MPI

    def steer(trainer, epoch, total_step, stop_at=None):
        if epoch == 1:
            trainer.set_params(batch_size=12, num_envs=5)
        if epoch == stop_at:
            trainer.stop()

    sizes = {"shards": 3, "num_envs": 4, "rollout_steps": 6, "batch_size": 8, "total_steps": 84}
    options = sizes | NETWORKS[network]
    three = comm.Split(0 if comm.rank < 3 else MPI.UNDEFINED)
    if comm.rank < 3:
        tiny(shared_path / "three", comm=three, **options).fit(partial(steer, stop_at=3))
        Trainer(resume=shared_path / "three", comm=three, quiet=True).fit()
        three.Free()
    if comm.rank == 0:
        tiny(shared_path / "one", comm=MPI.COMM_SELF, **options).fit(steer)
    assert wait_for_all(comm)
    assert_same_run(shared_path / "one", shared_path / "three")
    assert [row["batch_size"] for row in rows(shared_path / "three", "epochs")] == [8, 8] + [12] * 4


def raise_pay(trainer, epoch, total_step, stop_at=None):
    if epoch == 2 and "pay" not in trainer.user_state:
        trainer.user_state["pay"] = 10.0
        trainer.call_envs("set_pay", 10.0)
    trainer.log(known_pay=trainer.user_state.get("pay"))
    if epoch == stop_at:
        trainer.stop()


@pytest.mark.parametrize("stop_at", [2, 4])
def test_a_curriculum_that_alters_only_rewards_resumes_exactly(stop_at):
    options = {"env": Count, "shards": 2, "info_keys": ["pay"]}
    tiny("whole", **options).fit(raise_pay)
    tiny("parts", **options).fit(partial(raise_pay, stop_at=stop_at))
    Trainer(resume="parts", quiet=True).fit(raise_pay)
    assert_same_run("whole", "parts")
    assert rows("parts", "metrics")[-1]["episode_return"] == 60
    assert rows("parts", "metrics")[-1]["known_pay"] == 10


@pytest.mark.parametrize("env", [Count, vector_of(Count)], ids=["single", "vector"])
def test_call_envs_reaches_every_shard_at_the_next_iteration_and_later_environments(env):
    def steer(trainer, epoch, total_step):
        raise_pay(trainer, epoch, total_step)
        if epoch == 4:
            trainer.set_params(num_envs=8)

    sizes = {"shards": 2, "num_envs": 4, "rollout_steps": 3, "batch_size": 12, "total_steps": 48}
    tiny("run", env=env, info_keys=["pay"], **sizes).fit(steer)
    # 4 episodes at a pay of 1, then 4 and 8 more at a pay of 10.
    assert [row["pay"] for row in rows("run", "metrics")] == [1, 44 / 8, 124 / 16]


def test_call_envs_names_a_method_that_is_missing():
    with pytest.raises(UsageError, match="no method 'set_wage'"):
        tiny("run", env=Count).fit(lambda trainer, *_: trainer.call_envs("set_wage", 1))


def test_a_rollout_that_cannot_fit_in_memory_is_refused_before_most_environments_are_made():
    made = []
    with pytest.raises(UsageError, match=r"num_envs=1000 × rollout_steps=1000000.* GiB"):
        tiny(
            "run",
            env=lambda: made.append(1) or Spot(200),
            **{"num_envs": 1000, "rollout_steps": 10**6, "total_steps": 10**10},
        ).fit()
    assert len(made) < 10


def test_environments_that_cannot_fit_in_memory_are_refused_after_a_few():
    def heavy():
        env = Count()
        env.world = np.ones(2**25, np.uint8)
        return env

    with pytest.raises(UsageError, match=r"^num_envs=1000000 needs 3\d,\d{3}\.\d GiB"):
        tiny("run", env=heavy, num_envs=10**6, rollout_steps=1, total_steps=10**6).fit()


def test_a_live_rollout_that_cannot_fit_is_refused_and_the_run_goes_on(capsys):
    def grow(trainer, epoch, total_step):
        if total_step == 1:
            trainer.set_params(rollout_steps=2**24)

    sizes = {"num_envs": 100, "rollout_steps": 1, "batch_size": 100, "epochs": 1}
    tiny("run", env=partial(Spot, 40), encoder="nature", total_steps=200, **sizes).fit(grow)
    assert "GiB" in capsys.readouterr().err
    assert [row["env_steps"] for row in rows("run", "metrics")] == [100, 200]


def test_an_image_run_holds_less_than_one_and_a_half_uint8_rollouts():
    import tracemalloc

    import torch

    def pooling(observation_space, action_space):
        return torch.nn.Sequential(torch.nn.AvgPool2d(32), torch.nn.Flatten())

    sizes = {"num_envs": 4, "rollout_steps": 128, "batch_size": 64, "epochs": 1}
    trainer = tiny("run", env=partial(Spot, 96), model=pooling, total_steps=512 * 3, **sizes)
    # This traces NumPy's arrays, which hold the rollout, and not torch's activations.
    try:
        for epoch, _ in trainer.fitter():
            if epoch == 1:
                tracemalloc.start()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (512 * 96 * 96 * 3) < 1.5
