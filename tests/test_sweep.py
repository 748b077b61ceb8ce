import os
import runpy
import signal
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, sweep
from ppo_mpi.parallel.process import child_environment
from ppo_mpi.tools.grid import grid_points
from tests.support.jobs import ROOT, command, python, started
from tests.support.processes import all_gone, ranks_of, wait_until
from tests.support.runs import TINY, assert_same_run, rows, summary, tiny, tiny_flags

AT = "tests.support.arguments:"
HOOK = "tests.support.bonuses:constant"
# It holds seed 2's runs in their third iteration for as long as the file "hold" exists.
GATE = """
import os, subprocess, time

class Gate:
    def __init__(self, folder, options):
        self.folder, self.holds = folder, options["seed"] == 2

    def write(self, kind, row):
        while self.holds and row["iteration"] == 3 and os.path.exists("hold"):
            if not (self.folder / "held").exists():
                self.start_workers()
            (self.folder / "held").touch()
            time.sleep(0.02)

    def start_workers(self):
        # A child, one with a session of its own, and an orphan.
        pids = [subprocess.Popen(["sleep", "90"], start_new_session=own).pid for own in (0, 1)]
        pids.append(int(subprocess.check_output("sleep 90 >&- & echo $!", shell=True)))
        with open("workers", "a") as file:
            print(*pids, file=file)

    def close(self):
        pass
"""


def workers():
    return list(map(int, Path("workers").read_text().split()))


def names(*grid, seeds=(), **shared):
    return [point.folder.name for point in grid_points(grid, seeds, shared, Path("s"))]


def test_a_sweep_that_is_killed_halfway_and_run_again_equals_its_runs_made_one_by_one():
    Path("gate.py").write_text(GATE)
    Path("hold").touch()
    words = ["--seeds", 1, 2, 3, "--grid", "lr=1e-3,3e-4", "--out", "s", "--jobs", 2]
    words += tiny_flags(sinks="gate:Gate", checkpoint_every=128, quiet=False)
    with started("-m", "ppo_mpi.sweep", *words) as process:
        wait_until(lambda: len(list(Path("s").glob("*/held"))) == 2)
        children = ranks_of(process)
        process.kill()
    assert (len(children), len(workers())) == (2, 6)
    wait_until(lambda: all_gone(children + workers()), 20)
    Path("hold").unlink()

    assert "4 of 6 runs in s are left" in command("sweep", *words).stdout
    assert len(list(Path("s").iterdir())) == 6
    for lr in 0.001, 0.0003:
        for seed in 1, 2, 3:
            tiny(f"{lr}-{seed}", lr=lr, seed=seed).fit()
            assert_same_run(f"s/lr={lr},seed={seed}", f"{lr}-{seed}")
            resumed_at = [r["iteration"] for r in summary(f"s/lr={lr},seed={seed}")["resumes"]]
            assert resumed_at == ([2] if seed == 2 else [])


# As a run with ranks of its own does, it leaves as soon as its first child is dead.
HASTY = """
import psutil, subprocess, threading, time
from ppo_mpi.parallel.process import end_now

children = [subprocess.Popen(["sleep", "30"]) for _ in range(3)]
print(*(child.pid for child in children), file=open("workers", "w"), flush=True)
kill = psutil.Process.kill
psutil.Process.kill = lambda self: (kill(self), time.sleep(0.2))
threading.Thread(target=end_now, daemon=True).start()
while all(child.poll() is None for child in children):
    time.sleep(0.01)
"""


def test_a_run_that_is_being_ended_does_not_leave_before_its_workers_are_gone():
    with started("-c", HASTY) as process:
        process.wait(20)
        wait_until(lambda: all_gone(workers()), 5)


def test_ranks_share_the_points_and_one_that_fails_does_not_end_the_sweep():
    grid = "env=No/Such-v0,CartPole-v1,Acrobot-v1"
    result = command("sweep", "--grid", grid, "--out", "s", *tiny_flags(), ranks=2, status=1)
    assert result.stderr.count("env=No%2FSuch-v0 failed: Unknown environment 'No/Such-v0'") == 1
    assert result.stderr.count("2 of 3 runs are finished, and 1 failed") == 1
    tiny("alone", env="Acrobot-v1").fit()
    assert_same_run("s/env=Acrobot-v1", "alone")
    assert summary("s/env=CartPole-v1")["ranks"] == 1


def test_a_signal_stops_the_live_run_with_a_checkpoint_and_starts_no_other():
    words = ["--seeds", 1, 2, "--jobs", 1, "--out", "s", *tiny_flags(total_steps=10**9)]
    with started("-m", "ppo_mpi.sweep", *words) as process:
        wait_until(Path("s/seed=1/metrics.jsonl").exists)
        process.send_signal(signal.SIGINT)
        assert "0 of 2 runs are finished" in process.communicate(timeout=120)[1]
    assert summary("s/seed=1")["status"] == "stopped"
    assert os.listdir("s") == ["seed=1"]


def test_a_second_interrupt_ends_a_run_that_does_not_stop():
    Path("gate.py").write_text(GATE)
    Path("hold").touch()
    words = ["--seeds", 2, 3, "--jobs", 1, "--out", "s", *tiny_flags(sinks="gate:Gate")]
    with started("-m", "ppo_mpi.sweep", *words) as process:
        wait_until(Path("s/seed=2/held").exists)
        children = ranks_of(process)
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll(), 30, pause=0.5)
    assert (process.returncode, all_gone(children + workers())) == (130, True)
    assert os.listdir("s") == ["seed=2"]


def test_a_higher_limit_goes_on_from_a_finished_run_but_other_options_are_refused(capsys):
    tiny("s/seed=1", seed=1).fit()
    words = ["--seeds", "1", "--out", "s"]
    with pytest.raises(UsageError, match=r"started with no lr, and this sweep gives lr=0\.1"):
        sweep.main([*words, *tiny_flags(lr=0.1)])
    for left in 1, 0:
        assert sweep.main([*words, *tiny_flags(total_steps=640, quiet=False)]) == 0
        assert f"{left} of 1 runs" in capsys.readouterr().out.splitlines()[0]
    assert len(rows("s/seed=1", "metrics")) == 5


def test_a_limit_that_is_no_longer_given_no_longer_ends_the_run():
    assert tiny("s/seed=1", seed=1, target_return=1.0).fit()["env_steps"] < 512
    assert sweep.main(["--seeds", "1", "--out", "s", *tiny_flags()]) == 0
    tiny("whole", seed=1).fit()
    assert_same_run("s/seed=1", "whole")


def test_a_dropped_limit_gives_way_to_the_default():
    tiny("s/seed=1", seed=1, total_steps=128, max_grad_steps=500).fit()
    shared = {name: value for name, value in TINY.items() if name != "total_steps"}
    (point,) = grid_points([], ["1"], shared, Path("s"))
    assert point.changed_limits() == {"total_steps": 1_000_000, "max_grad_steps": None}


def test_a_points_folder_depends_on_neither_spelling_nor_order():
    expected = ["clip=0.1,lr=0.001,seed=1", "clip=0.1,lr=0.001,seed=2"]
    assert names("lr=1e-3", "clip=.1", seeds=["1", "2"]) == expected
    assert names("seed=1, 2,", "CLIP=0.10", "lr=0.001") == expected


def test_values_may_hold_commas_and_slashes():
    assert names("hidden=[64,64],32 32,8") == ["hidden=64+64", "hidden=32+32", "hidden=8"]
    assert names("batch_schedule='0:8,99:16',none") == [
        "batch_schedule=0:8,99:16",
        "batch_schedule=none",
    ]
    assert names('env_kwargs={"g": 9, "m": 1},g=2') == ["env_kwargs=g=9+m=1", "env_kwargs=g=2"]
    assert names("env=../../x") == ["env=..%2F..%2Fx"]
    first, second = names(f"env={'a' * 300}1,{'a' * 300}2")
    assert first != second
    assert len(first) < 255


def test_a_grid_over_arguments_keeps_the_others_from_flags_and_files():
    Path("a.toml").write_text('env = "Pendulum-v1"\nenv_kwargs = {max_episode_steps = 7, g = 1}')
    words = ["--grid", "env_kwargs.g=2", "EXTRA-REWARD.size=.50", "--out", "s"]
    words += [f"--extra_reward={HOOK}(size=9, more=(1, 2))"]
    words += tiny_flags(config="a.toml", total_steps=128)
    assert sweep.main(words) == 0
    kwargs, hook = {"max_episode_steps": 7, "g": 2}, f"{HOOK}(3.5)"
    tiny("alone", env="Pendulum-v1", env_kwargs=kwargs, extra_reward=hook, total_steps=128).fit()
    assert_same_run("s/env_kwargs.g=2,extra_reward.size=0.5", "alone")
    assert sweep.main(words) == 0
    with pytest.raises(UsageError, match="was started with extra_reward"):
        sweep.main([word.replace("(1, 2)", "(1, 3)") for word in words])
    with pytest.raises(UsageError, match="was started with no info_keys"):
        sweep.main([*words, "--info-keys", "cost"])


def test_an_argument_is_laid_over_each_name_of_the_grid_and_the_rewards_that_have_it():
    def options(name, *grid, **shared):
        return [point.options[name] for point in grid_points(grid, [], shared, Path("s"))]

    grid = "optimizer=torch.optim:SGD(dampening=.5),torch.optim:RMSprop", "optimizer.momentum=0.9"
    assert options("optimizer", *grid) == [
        "torch.optim:SGD(dampening=0.5, momentum=0.9)",
        "torch.optim:RMSprop(momentum=0.9)",
    ]
    rewards = [f"{AT}length(scale=1)", "a/classifier"]
    assert options("reward", "reward.scale=2", reward=rewards) == [
        (f"{AT}length(scale=2)", "a/classifier")
    ]
    assert options(
        "extra_reward", "extra_reward.more=[1, 2],'a,b',inf,none", extra_reward=HOOK
    ) == [f"{HOOK}(more={text})" for text in ("[1, 2]", "'a,b'", "inf", "None")]
    tables = options("eval_env_kwargs", "eval_env_kwargs.g=2,9", env="Pendulum-v1")
    assert tables == [{"g": 2}, {"g": 9}]


def test_the_example_sweeps_a_hooks_argument_and_prints_it_as_a_column():
    def one_step(rollout):
        target = rollout["reward"] + rollout.gamma * rollout["next_value"]
        return target - rollout["value"], target

    result = python(ROOT / "examples/sweep_a_hook.py")
    assert result.returncode == 0, result.stderr
    head, short, far = (line.split() for line in result.stdout.splitlines()[-3:])
    assert head[:4] == ["no.", "setting", "advantages.steps", "seeds"]
    assert (short[2:4], far[2:4]) == (["1", "2"], ["4", "2"])
    assert float(far[5]) > float(short[5])
    Trainer(out="one", advantages=one_step, seed=1, total_steps=12_000).fit()
    assert_same_run("runs/n_step/advantages.steps=1,seed=1", "one")


def test_the_examples_targets_look_ahead_no_further_than_an_episode_or_the_rollout():
    class Rollout(dict):
        gamma = 0.5

    ends = np.array([[False, False, True, False]])
    rollout = Rollout(reward=np.array([[1.0, 2, 4, 8]]), next_value=np.array([[16.0, 32, 0, 64]]))
    rollout |= {"terminated": ends, "truncated": ends & False, "value": 1}
    advantage, target = runpy.run_path(ROOT / "examples/sweep_a_hook.py")["n_step"](rollout, 2)
    assert target.tolist() == (advantage + 1).tolist() == [[1 + 1 + 8, 2 + 2, 4, 8 + 32]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "nothing to vary"),
        ("--grid lr", "such as lr=1e-3,3e-4"),
        ("--grid lrr=1", "Did you mean lr"),
        ("--grid lr=1e-3,fast", "not a finite number"),
        ("--grid lr=1e-3,0.001", "lr=0.001 twice"),
        ("--grid lr=1,2 --lr 3", "lr is given twice"),
        ("--seeds 1 2 --seed 3", "seed is given twice"),
        ("--grid lr.x=1", "lr.x is no argument"),
        ("--grid env_kwargs.=1", "is no argument"),
        ("--grid policy_loss.eps=1", "Name yours, with .*policy.loss"),
        ("--grid optimizer.eps=1", "this one is adam"),
        (f"--grid extra_reward.sise=1 --extra-reward {HOOK}", "Did you mean size"),
        (f"--grid extra_reward.size=.1,0.10 --extra-reward {HOOK}", "size=0.1 twice"),
        ("--grid reward.k=1 --reward a:b c:d", "any of 2 rewards"),
        ("--grid env_kwargs.gg=1,2 --env Pendulum-v1", "unexpected keyword argument 'gg'"),
        ("--grid eval_env_kwargs.g=1 --env Pendulum-v1 --eval-env Acrobot-v1", "Acrobot.*'g'"),
        ("--seeds 1 --resume s", "sets resume itself"),
        ("--seeds 1 --jobs 0", "at least 1"),
        ("--seeds 1 --config absent.toml", "Cannot read absent.toml"),
    ],
)
def test_bad_input_is_refused_before_any_run_starts(words, message):
    with pytest.raises(UsageError, match=message):
        sweep.main([*words.split(), "--out", "s"])
    assert not Path("s").exists()


def test_a_child_keeps_the_users_mpi_settings_but_not_its_parents_job(monkeypatch):
    of_the_job = {"PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_ess_base_jobid"}
    of_the_user = {"OMPI_MCA_btl", "OMPI_ALLOW_RUN_AS_ROOT", "MPI4PY_LIBMPI", "SLURM_JOB_ID"}
    for name in of_the_job | of_the_user:
        monkeypatch.setenv(name, "1")
    assert child_environment().keys() & (of_the_job | of_the_user) == of_the_user
