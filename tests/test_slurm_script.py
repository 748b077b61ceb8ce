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
    # The launcher must not take this for a real allocation.
    env["LAUNCHER"] = f"env -u SLURM_NTASKS -u SLURM_JOB_ID {mpirun()}"
    with subprocess.Popen([ROOT / "scripts/slurm.sbatch", *words], env=os.environ | env) as job:
        try:
            yield job
        finally:
            job.terminate()


@pytest.mark.parametrize(
    ("number", "calls"), [(signal.SIGUSR1, ["requeue 42"]), (signal.SIGTERM, [])]
)
def test_a_signal_stops_the_run_and_only_the_time_warning_requeues_it(number, calls):
    Path("scontrol.log").touch()
    with submitted(RUN, *tiny_flags(total_steps=10**9)) as job:
        wait_until(Path(RUN, "metrics.jsonl").exists)
        job.send_signal(number)
        assert job.wait(timeout=60) == 0
    assert summary(RUN)["status"] == "stopped"
    assert Path("scontrol.log").read_text().splitlines() == calls


@pytest.mark.parametrize("words", [[], ["--env", "CartPole-v1"], [RUN, "--no-such-flag"]], ids=str)
def test_bad_usage_is_not_requeued(words):
    with submitted(*words) as job:
        assert job.wait(timeout=60) == 2
    assert not Path("scontrol.log").exists()
