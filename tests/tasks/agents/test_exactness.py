from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer
from ppo_mpi.run.checkpoints import read_latest
from tests.support.games import Meadow, Nim, Windy
from tests.support.runs import assert_same_run, rows, summary, then_stop, tiny, wait_for_all

SMALL = {"num_envs": 5, "shards": 3, "rollout_steps": 5, "batch_size": 8, "epochs": 1}
SMALL |= {"total_steps": 150, "normalize_obs": True, "normalize_reward": True}
POOL = {"self_play": 0.6, "pool_size": 2, "pool_every": 1}
KINDS = {
    "parallel": {"env": Windy, "central_critic": True, "replay_iterations": 2},
    "turn-based": {"env": Nim, "policies": "separate", "staleness": 1, "algo": "ppo-ewma"},
    "self-play": {"env": Nim, "recurrent": "gru", "memory_size": 4, "chunk_steps": 2, **POOL},
    "torch": {"env": Meadow, "backend": "torch", "algo": "ppg", "phase_iterations": 3, **POOL},
}


def steer(trainer, epoch, total_step):
    if epoch == 1:
        trainer.set_params(batch_size=12, num_envs=4)
    if epoch == 2 and trainer.env is not Nim and not trainer.user_state:
        trainer.user_state["called"] = True
        trainer.call_envs("set_bonus", 0.5)
    if epoch == 4:
        trainer.set_params(num_envs=6)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_keeps_its_bits_over_rank_counts_resizes_and_a_resume_in_mid_game(
    kind, comm, shared_path
):
    from mpi4py import MPI

    options, parts = SMALL | KINDS[kind], shared_path / "parts"
    tiny(parts, comm=comm, **options).fit(then_stop(steer, 3))
    if comm.rank == 0:
        assert summary(parts)["status"] == "stopped"
        tiny(parts, comm=MPI.COMM_SELF, resume=parts, **options).fit(steer)
    if comm.rank == 1:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, **options).fit(steer)
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", parts)
    assert {row["num_envs"] for row in rows(parts, "metrics")} == {4, 5, 6}


@pytest.mark.parametrize(
    "env",
    [
        "mpe2.simple_speaker_listener_v4:parallel_env",
        "pettingzoo.classic.connect_four_v3:env",
        "pettingzoo.classic.hanabi_v5:env",
    ],
)
def test_a_library_s_game_takes_its_preset_and_resumes_exactly(env, capsys):
    options = {
        "env": env,
        "preset": "auto",
        "num_envs": 2,
        "rollout_steps": 9,
        "batch_size": 9,
        "total_steps": 72,
    }
    tiny("whole", **options).fit()
    tiny("parts", **options).fit(lambda trainer, *_: trainer.stop())
    trainer = Trainer(resume="parts")
    trainer.fit()
    assert_same_run("whole", "parts")
    assert (trainer.preset, summary("parts")["vector"]) == ("multiagent", "pettingzoo")
    assert "warning" not in capsys.readouterr().err


def test_the_pool_is_bounded_and_holds_the_first_and_the_latest_policy():
    trainer = tiny("run", env=Nim, **POOL)
    trainer.fit()
    pool = read_latest(Path("run"))[1]["task"]["pool"]
    assert not pool["slots"][0]["player"]["policy_head.bias"].any()
    assert (pool["added"], len(pool["slots"])) == (5, 2)
    np.testing.assert_equal(
        pool["slots"][1]["player"]["policy_head.bias"],
        trainer.model.policy_head.bias.detach().numpy(),
    )


def test_a_run_is_resharded_with_its_calls():
    tiny("run", env=Meadow, total_steps=128).fit(
        lambda trainer, *_: trainer.call_envs("set_bonus", 100)
    )
    assert Trainer(resume="run", shards=2, total_steps=1024).fit()["episode_return/fox_0"] > 600
