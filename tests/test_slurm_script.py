"""The batch script, with a real job and a stand-in for scontrol."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, mpirun
from tests.support.processes import wait_until
from tests.support.runs import summary, tiny_flags

RUN = "my run"


@contextmanager
def submitted(*words):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    Path("scontrol").chmod(0o755)
    path = os.pathsep.join([os.getcwd(), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "SLURM_NTASKS": "1", "SLURM_JOB_ID": "42"}
    # Like Intel's, a script that passes no signal on. It must not see a real allocation here.
    Path("launcher").write_text(
        f'#!/bin/sh\ntouch launched\nenv -u SLURM_NTASKS -u SLURM_JOB_ID "{mpirun()}" "$@"\n'
    )
    Path("launcher").chmod(0o755)
    env["LAUNCHER"] = "launcher"
    with subprocess.Popen([ROOT / "scripts/slurm.sbatch", *words], env=os.environ | env) as job:
        try:
            yield job
        finally:
            job.terminate()


@pytest.mark.parametrize(
    ("number", "once_there_is", "calls"),
    [(signal.SIGUSR1, "launched", ["requeue 42"]), (signal.SIGTERM, f"{RUN}/metrics.jsonl", [])],
)
def test_a_signal_stops_the_run_and_only_the_time_warning_requeues_it(number, once_there_is, calls):
    Path("scontrol.log").touch()
    with submitted(RUN, *tiny_flags(env="CartPole-v1", total_steps=10**9)) as job:
        wait_until(Path(once_there_is).exists)
        job.send_signal(number)
        assert job.wait(timeout=60) == 0
    assert summary(RUN)["status"] == "stopped"
    assert list(Path(RUN, "checkpoints").iterdir())
    assert Path("scontrol.log").read_text().splitlines() == calls


@pytest.mark.parametrize(
    "words",
    [[], ["--env", "CartPole-v1"], [RUN, "--no-such-flag"], [RUN, "--out", "other"]],
    ids=str,
)
def test_bad_usage_is_not_requeued(words):
    with submitted(*words) as job:
        assert job.wait(timeout=60) == 2
    assert not Path("scontrol.log").exists()
