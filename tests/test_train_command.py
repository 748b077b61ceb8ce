"""The training command, as a user meets it."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ppo_mpi import train
from ppo_mpi.config.flags import run_command
from ppo_mpi.config.options import OPTIONS
from tests.support.jobs import ROOT, command, python, started
from tests.support.runs import summary, tiny_flags


def test_help_lists_every_option_without_heavy_imports_even_in_ascii():
    env = {"PYTHONIOENCODING": "ascii"}
    result = python("-X", "importtime", "-m", "ppo_mpi", "train", "--help", env=env)
    assert result.returncode == 0
    assert all(f"--{name.replace('_', '-')} " in result.stdout for name in OPTIONS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ppo_mpi.config.options" in imported
    assert not imported & {"torch", "numba", "numpy", "mpi4py"}


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Runs the command in this process, and returns its one line."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(flags):
        assert run_command(train.main, flags.split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert not os.listdir()
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batchsize 64", "Did you mean --batch-size"),
        ("-n 8", "mpirun -n 8"),
        ("--out " + "x" * 300, "more than 255 bytes"),
        ("--epochs 2.5", "not a whole number"),
        ("--lr", "--lr: expected one argument"),
        ("--lr -1e-3", "lr=.* at least 0"),
        ("--algo dqn", "one of: ppo"),
        ("--env mpe2.simple_spread_v4 --out run", "mpe2.simple_spread_v4:NAME.* parallel_env"),
        ("--env cartpole-v1 --out run", "Unknown environment .* Did you mean CartPole-v1"),
        ("--env no_such_module:make", "cannot be imported"),
        ("--env-kwargs mass=2", "mass.*--env-kwargs"),
        ("--config absent.toml", "Cannot read absent.toml"),
        ("--preset atary", "Did you mean atari"),
        ("--num-envs 2 --rollout-steps 5 --batch-size 2000", "batch_size=2000 .*= 10"),
        ("--num-envs 2 --shards 4", "num_envs=2 is fewer than the 4 shards"),
        ("--backend fused --precision bf16", "fused cannot be combined with precision"),
        ("--prompts prompts.txt", "no effect without lm"),
        ("--num-envs 1e9", "at most 1,048,576"),
        ("--num-envs 1e6 --rollout-steps 1e6", "above the limit"),
        ("--hidden" + " 16384" * 2000, "Training a network with .* Lower --hidden"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_usage_gets_one_line_and_status_2_and_leaves_no_folder(refusal, flags, message):
    assert re.match(f"error: .*{message}", refusal(flags))


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("ALE/Absent-v5", "ale_py", "atari"),
        ("Hopper-v5", "gymnasium.envs.mujoco.hopper_v5", "mujoco"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(
    refusal, monkeypatch, env, module, extra
):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"scripts/setup {extra}" in refusal(f"--env {env}")


@pytest.mark.parametrize("flags", ["--batchsize 64", "--env Nowhere-v0 --out run"])
def test_several_ranks_print_an_error_once(flags):
    result = command("train", *flags.split(), ranks=2, status=2)
    assert (result.stdout + result.stderr).count("error: Unknown") == 1
    assert "Traceback" not in result.stderr
    assert not os.listdir()


def test_a_launcher_of_4_whose_processes_find_a_world_of_1_is_refused():
    result = command("train", *tiny_flags(out="run"), env={"SLURM_STEP_NUM_TASKS": "4"}, status=2)
    assert re.search("4 processes.*world of 1.*another MPI library", result.stderr)
    assert not os.listdir()


def test_one_process_needs_no_mpi_library_and_no_torch_and_prints_plain_lines_to_a_pipe():
    env = {"MPI4PY_LIBMPI": "/absent/libmpi.so"}
    flags = tiny_flags(out="my runs/café", quiet=False, verbose=True)
    result = python("-X", "importtime", "-m", "ppo_mpi.train", *flags, env=env)
    assert summary("my runs/café")["status"] == "finished"
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    assert "backend fused" in result.stdout.splitlines()[1]
    assert "steps 512/512" in result.stdout
    assert len(re.findall(r"^ +\d+ \|", result.stdout, re.MULTILINE)) == 8
    assert "\x1b" not in result.stdout
    assert "%|" not in result.stdout


def test_a_reader_that_leaves_does_not_fail_the_run():
    with started("-m", "ppo_mpi.train", *tiny_flags(out="run", quiet=False)) as process:
        process.stdout.close()
        assert process.wait(240) == 0
    assert summary("run")["status"] == "finished"


def test_a_terminal_gets_a_bar_with_the_time_left_even_if_it_reports_no_size():
    screen, terminal = pty.openpty()
    shown = b""
    with started("-m", "ppo_mpi.train", *tiny_flags(quiet=False), stdout=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux reports the end
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert process.wait(240) == 0
    os.close(screen)
    assert re.search(r"\r100%\|.*\| 512/512, 00:00 left, .* return \d.*\nFinished", shown.decode())


def test_breakpoints_in_an_environment_and_a_callback_work():
    Path("debugged.py").write_text(
        "from tests.support.core_envs import Counting\n"
        "from tests.support.runs import tiny\n"
        "class Paused(Counting):\n"
        "    def step(self, action):\n"
        "        if self.count == 3: breakpoint()\n"
        "        return super().step(action)\n"
        "def callback(trainer, epoch, step):\n"
        "    if step == 2: breakpoint()\n"
        "    return\n"
        "sizes = dict(num_envs=1, batch_size=8, total_steps=16)\n"
        "tiny('run', env=lambda: Paused(99), **sizes).fit(callback)"
    )
    typed = "p 'count', self.count\nc\np 'step', trainer.grad_steps\nc\n"
    result = python("debugged.py", input=typed, env={"PYTHONBREAKPOINT": ""})
    assert "('count', 3)" in result.stdout
    assert "('step', 2)" in result.stdout
    assert summary("run")["status"] == "finished"


def test_three_ranks_with_a_cold_cache_compile_once_and_write_nothing_into_the_install(tmp_path):
    install = tmp_path / "install"
    shutil.copytree(ROOT / "ppo_mpi", install / "ppo_mpi", ignore=lambda *_: ["__pycache__"])
    files = set(install.rglob("*"))
    for path in files:
        path.chmod(0o555)
    env = {"PYTHONPATH": str(install), "PYTHONDONTWRITEBYTECODE": "1"}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    try:
        result = command("train", *tiny_flags(), ranks=3, env=env | {"NUMBA_DEBUG_CACHE": "1"})
    finally:
        for path in files:
            path.chmod(0o755)
    assert result.stderr.count("Compiling") == 1
    saved = re.findall(r"data saved to '(.*?)'", result.stdout)
    assert len(saved) == len(set(saved)) > 0
    assert all(path.startswith(str(tmp_path / "cache")) for path in saved)
    assert set(install.rglob("*")) == files
    (run,) = Path("runs").iterdir()
    assert (summary(run)["status"], summary(run)["ranks"]) == ("finished", 3)


@pytest.mark.parametrize(
    ("words", "message"), [("train -n many", "number of ranks"), ("setup nope", "unknown extra")]
)
def test_the_scripts_refuse_bad_arguments_before_they_install(words, message):
    script, *arguments = words.split()
    result = subprocess.run([ROOT / "scripts" / script, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_bare_command_lists_the_others():
    result = python("-m", "ppo_mpi")
    assert result.returncode == 2
    assert "Name a command: train, sweep, control" in result.stderr
