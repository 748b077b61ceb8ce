"""What each way of ending leaves on disk, where a snapshot is cheap enough for every iteration."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, train
from ppo_mpi.config.flags import run_command
from ppo_mpi.errors import TrainingError
from ppo_mpi.run import inbox, saving, steering
from ppo_mpi.tasks.gym.task import EnvTask
from tests.support.endings import fail, kill, leave_request, saved_iteration, weights
from tests.support.faulty import Drift, SavedAgeing
from tests.support.runs import assert_same_run, rows, summary, tiny, tiny_flags
from tests.support.steering import column


@pytest.fixture(autouse=True)
def hear_requests_and_save_at_once(monkeypatch):
    monkeypatch.setattr(saving, "LEAST_SECONDS", 0)
    monkeypatch.setattr(saving, "SHARE", np.inf)
    monkeypatch.setattr(inbox, "_POLL_SECONDS", 0)


def set_at(step, source="python", **values):
    def callback(trainer, epoch, now):
        if now == step and source == "python":
            trainer.set_params(**values)
        elif now == step:
            leave_request(trainer.out, command="set", values=values)

    return callback


@pytest.mark.parametrize(
    "options",
    [
        {"vector": "native", "algo": "ppo-ewma", "normalize_obs": True, "normalize_reward": True},
        {"env": SavedAgeing, "shards": 3, "staleness": 2},
        {"env": "Pendulum-v1", "replay_iterations": 3, "prioritized": True},
        {"algo": "ppg", "phase_iterations": 3, "aux_epochs": 1},
        {"recurrent": "gru", "memory_size": 4, "chunk_steps": 4},
    ],
    ids=str,
)
def test_a_failure_leaves_the_iteration_before_it_and_the_resume_is_exact(options):
    tiny("short", total_steps=256, **options).fit()
    tiny("straight", **options).fit()
    fail(tiny("run", **options), 7 if "aux_epochs" in options else 6)
    assert saved_iteration("run") == 2
    np.testing.assert_equal(weights("run"), weights("short"))
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")


def test_calls_and_user_state_are_saved_as_they_were_at_the_boundary():
    def blow(trainer, epoch, step):
        trainer.user_state.setdefault("steps", []).append(step)
        trainer.call_envs("set_wind", step / 100)

    tiny("straight", env=Drift).fit(blow)
    fail(tiny("run", env=Drift), 6, blow)
    trainer = Trainer(resume="run")
    assert trainer.user_state == {"steps": list(range(1, 17))}
    trainer.fit(blow)
    assert_same_run("run", "straight")


def test_the_model_keeps_the_weights_that_it_failed_with():
    trainer, seen = tiny("run"), []
    fail(trainer, 4, lambda trainer, *_: seen.append(trainer.model.policy_head.bias.tolist()))
    saved = weights("run")["policy_head.bias"].tolist()
    assert saved == seen[7] != trainer.model.policy_head.bias.tolist()


@pytest.mark.mpi(min_size=3, max_size=3)
def test_an_error_that_all_ranks_raise_leaves_the_last_checkpoint(comm, shared_path):
    with pytest.raises(UsageError, match="no method 'opne'"):
        tiny(shared_path, comm=comm).fit(lambda t, _, step: step == 20 and t.call_envs("opne"))
    comm.Barrier()
    assert (saved_iteration(shared_path), summary(shared_path)["status"]) == (2, "failed")


@pytest.mark.parametrize("source", ["python", "control"])
def test_a_step_limit_that_is_already_passed_leaves_the_last_boundary(source):
    tiny("straight").fit()
    result = tiny("run").fit(set_at(18, source, max_grad_steps=5))
    assert (result["reason"], result["grad_steps"]) == ("max_grad_steps", 20)
    assert saved_iteration("run") == 2
    Trainer(resume="run", max_grad_steps=1000).fit()
    assert_same_run("run", "straight")


def test_without_snapshots_the_last_checkpoint_stands_and_a_step_limit_is_foreseen(capsys):
    fail(tiny("run", snapshots=False), 6)
    assert saved_iteration("run") is None
    assert "has no checkpoint, so `resume` starts the run over" in capsys.readouterr().err
    Trainer(resume="run", max_grad_steps=20).fit()
    assert saved_iteration("run") == 2


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("requests", [[{"now": True}], [{}, {}]], ids=["now", "twice"])
def test_a_stop_can_end_an_epoch_and_keeps_the_last_boundary(
    comm, shared_path, monkeypatch, requests
):
    monkeypatch.setattr(steering, "_SECONDS_BETWEEN_LOOKS", 0)

    def steer(trainer, epoch, step):
        if step == 16:
            trainer.set_params(epochs=10_000, batch_size=1)
        for request in requests if (step, comm.rank) == (20, 0) else ():
            leave_request(shared_path, command="stop", **request)

    trainer = tiny(shared_path, comm=comm)
    result = trainer.fit(steer)
    comm.Barrier()
    assert (result["status"], result["iteration"], trainer.grad_steps) == ("stopped", 2, 20)
    assert saved_iteration(shared_path) == 2


def test_a_stop_ends_a_long_epoch_of_a_run_with_no_callback(monkeypatch):
    monkeypatch.setattr(steering, "_SECONDS_BETWEEN_LOOKS", 0)
    trainer, take = tiny("run", batch_schedule="0:32,300:1"), inbox.Inbox.take

    def stop_on_the_way(self):
        if trainer.grad_steps == 30:
            leave_request("run", command="stop", now=True)
        return take(self)

    with monkeypatch.context() as patch:
        patch.setattr(inbox.Inbox, "take", stop_on_the_way)
        assert (trainer.fit()["status"], trainer.grad_steps) == ("stopped", 30)
    tiny("short", total_steps=256).fit()
    np.testing.assert_equal(weights("run"), weights("short"))
    Trainer(resume="run").fit()
    tiny("straight", batch_schedule="0:32,300:1").fit()
    assert_same_run("run", "straight")


# With one gradient step an iteration, the weights are huge but finite at several boundaries.
@pytest.mark.parametrize("sizes", [{}, {"batch_size": 128, "epochs": 1}], ids=str)
@pytest.mark.parametrize(("source", "step", "every"), [("control", 8, 128), ("python", 10, None)])
def test_a_change_that_a_run_diverged_after_is_not_made_again(sizes, every, source, step, capsys):
    options = sizes | {"lr": 1e-3, "total_steps": 2048 if sizes else 512, "checkpoint_every": every}
    with pytest.raises(TrainingError, match="Lower lr"):
        tiny("run", **options).fit(set_at(step, source, lr=1e30))
    for policy in weights("run"), load_file("run/best_policy.safetensors"):
        assert np.abs(policy["value_head.weight"]).max() < 10
    Trainer(resume="run", lr=1e-3).fit()
    assert "failed after lr=1e+30 was set" in capsys.readouterr().err
    tiny("straight", **options).fit()
    assert_same_run("run", "straight")
    assert rows("run", "changes") == []


class Scarce(Drift):
    """A simulator with ten licences."""

    in_use = 0

    def __init__(self):
        if Scarce.in_use == 10:
            raise OSError("no licence left")
        super().__init__()
        Scarce.in_use += 1

    def close(self):
        Scarce.in_use -= 1


@pytest.mark.parametrize("source", ["python", "control"])
def test_more_environments_than_can_be_made_are_not_asked_for_again(source, capsys):
    with pytest.raises(OSError, match="no licence"):
        tiny("run", env=Scarce).fit(set_at(10, source, num_envs=16, batch_size=256))
    Trainer(resume="run").fit()
    assert "resume with num_envs=16, batch_size=256" in capsys.readouterr().err
    tiny("straight", env=Scarce).fit()
    assert_same_run("run", "straight")


@pytest.mark.parametrize("ending", ["limit", "kill"])
def test_a_flag_that_loses_to_a_live_change_is_named_and_can_be_forced(ending, capsys):
    if ending == "limit":
        tiny("run").fit(set_at(10, total_steps=1))
    else:
        kill(tiny("run"), 4, set_at(6, total_steps=256))
    assert Trainer(resume="run", total_steps=512).fit()["env_steps"] == 256
    assert "To go back to 512, add force='total_steps'" in capsys.readouterr().err
    assert Trainer(resume="run", total_steps=512, force="total-steps").fit()["env_steps"] == 512
    assert capsys.readouterr().err == ""
    with pytest.raises(UsageError, match="Pass lr too"):
        Trainer(resume="run", force="lr")


def test_a_policy_that_is_later_than_the_checkpoint_stays_until_the_run_has_caught_up():
    kill(tiny("run", keep_checkpoints=9), 7)
    for checkpoint in sorted(Path("run/checkpoints").iterdir())[1:]:
        shutil.rmtree(checkpoint)
    later = weights("run")
    tiny("short", total_steps=384).fit()
    np.testing.assert_equal(later, weights("short"))
    kill(Trainer(resume="run"), 2)
    Trainer(resume="run").fit(lambda trainer, *_: trainer.stop())
    assert saved_iteration("run") == 1
    np.testing.assert_equal(weights("run"), later)
    Trainer(resume="run").fit()
    tiny("straight").fit()
    assert_same_run("run", "straight")


def test_an_export_that_raises_costs_no_checkpoint_and_a_resume_makes_up_for_it(
    monkeypatch, capsys
):
    def refuse(self, policy, file):
        raise ValueError("bad generation config")

    with monkeypatch.context() as patch:
        patch.setattr(EnvTask, "write_policy", refuse)
        with pytest.raises(TrainingError, match=r"policy could not be written.*bad generation"):
            tiny("run", checkpoint_every=256).fit()
    assert "warning: The policy could not be written" in capsys.readouterr().err
    assert (saved_iteration("run"), column("run", "iteration")[-1]) == (4, 4)
    Trainer(resume="run").fit()
    tiny("straight").fit()
    assert_same_run("run", "straight")
    best = [Path(run, "best_policy.safetensors").read_bytes() for run in ("run", "straight")]
    assert best[0] == best[1]


@pytest.mark.parametrize("name", ["given.json", "summary.json", "epochs.jsonl"])
def test_a_full_disk_before_any_checkpoint_gets_a_true_message(name, monkeypatch, capsys):
    is_full, path_open = [], Path.open

    def open_until_full(path, mode="r", *arguments, **settings):
        if mode != "rb" and mode != "r" and (is_full or name in path.name):
            is_full.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")
        return path_open(path, mode, *arguments, **settings)

    monkeypatch.setattr(Path, "open", open_until_full)
    monkeypatch.setattr(train, "start_without_thread_pools", lambda: None)
    assert run_command(train.main, ["--out", "run", "--no-snapshots", *tiny_flags()]) == 1
    errors = capsys.readouterr().err
    assert f"{name}: No space left on device. Free some space.\n" in errors
    assert ("has no checkpoint" in errors) == (name != "given.json")
    assert "Traceback" not in errors
    assert "holds the run" not in errors
