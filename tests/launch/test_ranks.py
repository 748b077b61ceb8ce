"""Trainer(ranks=N). Functions and classes inside a test travel by value, as a notebook's do."""

import os
import stat
import sys
import threading
import traceback
from pathlib import Path

import gymnasium as gym
import pytest

from ppo_mpi import UsageError
from ppo_mpi.errors import TrainingError
from ppo_mpi.launch.mpirun import Mpirun
from tests.support.jobs import OPEN_MPI, command, python, started
from tests.support.processes import all_gone, ranks_of, shared_memory_of, wait_until
from tests.support.runs import TINY, assert_same_run, rows, summary, tiny, tiny_flags

SCRIPT = f"""
import sys
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from ppo_mpi import Trainer

class Heavy(CartPoleEnv):
    def set_gravity(self, gravity):
        self.gravity = gravity

def halved(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward / 2)

def callback(_, epoch, step):
    trainer.user_state["steps"] = trainer.user_state["steps"] + 1
    trainer.log(steps=trainer.user_state["steps"])

gym.register("Heavy-v0", entry_point=Heavy, max_episode_steps=30)
options = {TINY!r} | {{"wrappers": ["__main__:halved"]}}
trainer = Trainer("Heavy-v0", out=sys.argv[1], ranks=3, **options)
trainer.user_state["steps"] = 100
trainer.lr = 0.01
for epoch, row in trainer.fitter(callback):
    if epoch == 3:
        trainer.set_params(batch_size=trainer.env_steps // 4)
        trainer.call_envs("set_gravity", 20.0)
        trainer.log(seen=trainer.metrics["iteration"])
        trainer.user_state["steps"] *= 2
    if epoch == 5:
        trainer.save_policy(sys.argv[1] + ".safetensors")
        break
"""


@pytest.fixture(autouse=True)
def as_any_user(monkeypatch):
    for name in (name for name in OPEN_MPI if "ROOT" in name):
        monkeypatch.setenv(name, "1")


def test_a_script_with_three_ranks_equals_the_same_script_under_mpirun():
    Path("script.py").write_text(SCRIPT)
    for result in python("script.py", "own"), python("script.py", "launched", ranks=3):
        assert (result.returncode, result.stderr) == (0, "")
    assert_same_run("own", "launched")
    for log in "changes", "provenance":
        assert rows("own", log) == rows("launched", log)
    assert Path("own.safetensors").read_bytes() == Path("launched.safetensors").read_bytes()
    assert (summary("own")["ranks"], summary("own")["reason"]) == (3, "leaving fitter()")
    assert [row["batch_size"] for row in rows("own", "epochs")] == [32, 32, 32, 64, 64, 64]
    assert [row["steps"] for row in rows("own", "metrics")] == [108, 226, 230]


def test_a_schedulers_list_of_hosts_does_not_reach_the_launcher(monkeypatch):
    lists = ["SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST", "SLURM_NODELIST", "LSB_HOSTS"]
    counts = ["SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_TASKS_PER_NODE", "SLURM_JOBID"]
    given = dict.fromkeys(lists, "localhost") | dict.fromkeys([*counts, "SLURM_ARRAY_TASK_ID"], "2")
    for name, value in given.items():
        monkeypatch.setenv(name, value)

    def callback(trainer, epoch, step):
        trainer.user_state["seen"] = [name for name in given if name in os.environ]

    trainer = tiny("run", ranks=2, total_steps=128)
    trainer.fit(callback)
    assert trainer.user_state["seen"] == ["SLURM_ARRAY_TASK_ID"]


def test_the_caller_sees_the_state_the_model_and_the_output_of_its_ranks(capsys):
    def callback(trainer, epoch, step):
        if step == 1:
            print(f"from rank {trainer.rank}")

    trainer = tiny(None, ranks=2, quiet=False)
    assert (trainer.shards, trainer.out) == (8, None)
    for epoch, row in trainer.fitter(callback):
        assert row == rows(trainer.out, "epochs")[-1]
        if epoch == 8:
            live = trainer.model.state_dict()
    assert trainer.metrics == rows(trainer.out, "metrics")[-1]
    assert (trainer.env_steps, trainer.backend) == (512, "fused")
    assert all(live[name].equal(tensor) for name, tensor in trainer.model.state_dict().items())
    out = capsys.readouterr().out
    assert [out.count(text) for text in ("from rank 1", "512/512", "Finished at")] == [1, 1, 1]
    tiny("one").fit()
    assert_same_run(trainer.out, "one")


def test_an_exception_on_a_rank_is_raised_in_the_caller_with_its_traceback(capsys):
    class Slip(Exception):
        pass

    class Slippery(gym.Wrapper):
        def step(self, action):
            if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
                raise Slip("on the ice")
            return super().step(action)

    with pytest.raises(Slip, match="on the ice") as caught:
        tiny("a", ranks=2, wrappers=[Slippery]).fit()
    told = "".join(traceback.format_exception(caught.value))
    assert "rank 1 failed" in told
    assert 'raise Slip("on the ice")' in told
    assert "Traceback" not in capsys.readouterr().err
    assert summary("a")["status"] == "failed"


def test_a_rank_that_dies_and_a_refusal_on_the_ranks_are_errors_in_the_caller():
    with pytest.raises(TrainingError):
        tiny("a", ranks=2).fit(lambda trainer, *_: trainer.rank and os._exit(0))
    with pytest.raises(UsageError, match="Unknown environment"):
        tiny("b", ranks=2, env="Absent-v0").fit()


def test_killing_the_caller_leaves_no_process_and_no_file(tmp_path):
    flags = ["--ranks", 2, "--out", "a", *tiny_flags(total_steps=10**9)]
    with started("-m", "ppo_mpi.train", *flags, env={"TMPDIR": str(tmp_path)}) as caller:
        wait_until(Path("a/metrics.jsonl").exists)
        family = ranks_of(caller, any_program=True)
        files = shared_memory_of(family)
        caller.kill()
    assert len(family) >= 3
    wait_until(lambda: all_gone(family))
    assert not list(tmp_path.glob("ppo_mpi-*"))
    for file in files:
        file.unlink(missing_ok=True)


def test_only_its_owner_can_reach_the_socket():
    with Mpirun(1, "this") as job:
        folder = Path(job.process.args[-2]).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert [path.is_socket() for path in folder.iterdir()] == [True]
    assert not folder.exists()


def test_what_cannot_work_is_refused_before_any_rank_starts(monkeypatch):
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"The callback cannot be sent to the ranks: .*lock"):
        tiny("a", ranks=2).fit(lambda *_: lock)
    for options, message in (
        ({"ranks": 0}, "ranks=0 is too small"),
        ({"ranks": 2, "comm": False}, "Give one of them"),
        ({"ranks": 3, "shards": 2}, "fewer than the 3 ranks"),
    ):
        with pytest.raises(UsageError, match=message):
            tiny("a", **options)
    monkeypatch.setattr(sys, "executable", "/absent/python")
    monkeypatch.setenv("PATH", "/absent")
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    with pytest.raises(UsageError, match="needs an mpirun"):
        tiny("a", ranks=2)
    assert not Path("a").exists()


def test_another_count_than_the_launchers_is_refused_once():
    result = command("train", "--ranks", 3, ranks=2, status=2)
    assert result.stderr.count("a launcher has started 2") == 1
