"""A failure ends the whole job with one report, and the printed commands reach it again."""

import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError, replay
from ppo_mpi.errors import TrainingError
from tests.support.endings import files, saved_iteration
from tests.support.faulty import Drift, Faulty
from tests.support.jobs import command, python
from tests.support.runs import assert_same_run, summary, tiny, tiny_flags


def faulty_flags(fault, **options):
    options |= {"env_kwargs": f"fault={fault}", "checkpoint_every": 1}
    return tiny_flags(env="tests.support.faulty:Faulty", **options)


def printed_commands(errors):
    return [shlex.split(line) for line in errors.splitlines() if re.match(r"  \S.* -m ", line)]


def run_in_pdb(words, question):
    script = f"p {question}\nquit\nquit\n"
    environment = ["env", f"TMPDIR={Path.cwd()}"]
    done = subprocess.run(
        [*environment, *words], input=script, capture_output=True, text=True, timeout=240
    )
    assert "Entering post mortem debugging" in done.stdout, done.stdout + done.stderr
    return done.stdout


def assert_failed_at_once(result, run, rank):
    assert time.time() - Path(run, "epochs.jsonl").stat().st_mtime < 10
    assert result.returncode == 1
    assert re.findall(r"error: rank (\d+)", result.stderr) == [str(rank)]
    assert result.stderr.count("Traceback") == 1
    assert saved_iteration(run) == 3
    assert summary(run)["status"] == "failed"
    assert summary(run)["reason"].startswith(f"rank {rank} failed: ")


def test_an_environments_exception_on_one_rank_can_be_reached_again_in_two_ways():
    run = "it's a run"
    flags = faulty_flags("raises", shards=3)
    result = command("train", "--out", run, *flags, ranks=3, status=None)
    assert_failed_at_once(result, run, rank=1)
    assert "In environment 1, at its step 50" in result.stderr
    x = re.search(r"ZeroDivisionError: at x=(\S+)", result.stderr)[1]
    debug, alone = printed_commands(result.stderr)

    before = files(run)
    assert f"(Pdb) ({x}, 50)" in run_in_pdb(debug, "self.x, self.t")
    assert files(run) == before

    elsewhere = shutil.move(alone[-1], "episode.safetensors")
    shutil.rmtree(run)
    done = subprocess.run([*alone[:-1], elsewhere], capture_output=True, text=True, timeout=240)
    assert done.returncode == 1
    assert f"ZeroDivisionError: at x={x}" in done.stderr


def test_sys_exit_in_one_ranks_environment_fails_the_job():
    flags = faulty_flags("exits", shards=3)
    result = command("train", "--out", "run", *flags, ranks=3, status=None)
    assert_failed_at_once(result, "run", rank=1)
    assert "SystemExit" in result.stderr


def test_a_callbacks_exception_on_one_rank_can_be_reached_again_through_the_script():
    Path("my script.py").write_text(
        "import sys\n"
        "from mpi4py.MPI import COMM_WORLD\n"
        "from tests.support.runs import tiny\n"
        "def callback(trainer, epoch, total_step):\n"
        "    if total_step == int(sys.argv[1]) and trainer.rank == COMM_WORLD.size - 1:\n"
        "        raise KeyError(trainer.metrics['episode_return'])\n"
        "tiny('run', checkpoint_every=1).fit(callback)\n"
    )
    result = python("my script.py", 27, ranks=3)
    assert_failed_at_once(result, "run", rank=2)
    (debug,) = printed_commands(result.stderr)
    before, mean = files("run"), re.search(r"KeyError: (\S+)", result.stderr)[1]
    answer = run_in_pdb(debug, "total_step, trainer.metrics['episode_return']")
    assert f"(Pdb) (27, {mean})" in answer
    assert files("run") == before

    Trainer(resume="run").fit()
    tiny("straight").fit()
    assert_same_run("run", "straight")


def test_a_rank_that_exits_with_status_0_in_the_middle_fails_the_job():
    flags = faulty_flags("vanishes", shards=2)
    result = command("train", "--out", "run", *flags, ranks=2, status=None)
    assert result.returncode != 0
    assert re.search(r"rank 1 ended in the middle|process rank 1 with PID", result.stderr)


def test_control_characters_of_a_folder_and_an_exception_never_reach_the_terminal():
    run = "a\x1b[2J'b"
    result = command("train", "--out", run, *faulty_flags("escapes", quiet=False), status=1)
    assert "\x1b" not in result.stdout + result.stderr
    assert r"ValueError: \x1b[31m" in result.stderr
    words = result.stderr.partition("episode alone:\n")[2].splitlines()[0]
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {words}"], text=True)
    assert Path(printed.splitlines()[-1]).is_file()


def test_a_native_crash_prints_its_python_stack_and_ends_the_job():
    no_core = ["-c", "import resource, runpy; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
               "runpy.run_module('ppo_mpi.train', run_name='__main__')"]  # fmt: skip
    result = python(*no_core, "--out", "run", *faulty_flags("crashes"), ranks=2)
    assert result.returncode != 0
    assert "Fatal Python error: Segmentation fault" in result.stderr
    assert re.search(r'faulty.py", line \d+ in crashes', result.stderr)


def test_a_nan_observation_is_found_again_by_replay():
    with pytest.raises(TrainingError) as in_training:
        tiny("run", env=Faulty, env_kwargs={"fault": "returns_nan", "index": 5}).fit()
    with pytest.raises(TrainingError, match=r"Environment 5 returned nan .* step 50") as in_replay:
        replay.main(["run"])
    assert str(in_replay.value) == str(in_training.value)


class FailsAtItsSecondReset(Drift):
    def reset(self, *, seed=None, options=None):
        if seed is None:
            raise OSError("no level left")
        return super().reset(seed=seed)


def test_a_failed_reset_is_replayed_and_a_fixed_environment_passes(capsys):
    with pytest.raises(OSError, match="no level left"):
        tiny("run", env=lambda: FailsAtItsSecondReset()).fit()
    assert "--env MODULE:FACTORY" in capsys.readouterr().err
    assert "--env MODULE:FACTORY" in command("replay", "run", status=2).stderr
    with pytest.raises(OSError, match="no level left"):
        replay.main(["run", "--env", f"{__name__}:FailsAtItsSecondReset"])
    assert replay.main(["run", "--env", "tests.support.faulty:Drift"]) == 0
    assert "Replaying 23 steps of environment 0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["missing", "run/policy.safetensors", "run/config.toml"])
def test_replay_refuses_what_is_not_an_episode(name):
    tiny("run").fit()
    with pytest.raises(UsageError, match="Expected a ppo_mpi episode file"):
        replay.main([name])
