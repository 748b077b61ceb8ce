import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ppo_mpi import Trainer
from ppo_mpi.storage.checkpoints import list_checkpoints, read_latest
from tests.support.jobs import mpirun, started
from tests.support.processes import ranks_of, wait_until
from tests.support.runs import assert_same_run, summary, tiny, tiny_flags

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


def launcher_version():
    text = subprocess.check_output([mpirun(), "--version"], text=True, timeout=60)
    return text.replace("OpenRTE", "Open MPI")


def saved_iteration(run):
    return read_latest(Path(run), pytest.fail)[1]["run"]["iteration"]


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_the_launcher_stops_the_run_with_a_checkpoint(number):
    flags = tiny_flags(total_steps=10**9, checkpoint_every=1280)
    with started("-m", "ppo_mpi.train", "--out", "run", *flags, ranks=2) as job:
        wait_until(lambda: list_checkpoints(Path("run")))
        job.send_signal(number)
        errors = job.communicate(timeout=60)[1]
    if number != signal.SIGUSR1 and "Open MPI" in launcher_version():
        # Its launcher kills the ranks, whether or not they have stopped.
        assert saved_iteration("run") >= 10
        return
    assert job.returncode == 0, errors
    result = summary("run")
    assert (result["status"], result["reason"]) == ("stopped", number.name)
    assert saved_iteration("run") == result["iteration"]


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_one_rank_stops_all_when_the_iteration_ends(comm, shared_path, number):
    def send(trainer, epoch, step):
        if step == 10 and comm.rank == comm.size - 1:
            os.kill(os.getpid(), number)

    result = tiny(shared_path, comm=comm).fit(send)
    assert (result["status"], result["reason"], result["grad_steps"]) == (
        "stopped",
        number.name,
        16,
    )
    assert saved_iteration(shared_path) == 2


def test_the_callers_handlers_come_back_and_the_signal_is_forgotten():
    before = list(map(signal.getsignal, SIGNALS))
    tiny("run").fit(lambda trainer, epoch, step: signal.raise_signal(signal.SIGTERM))
    assert list(map(signal.getsignal, SIGNALS)) == before
    assert Trainer(resume="run").fit()["status"] == "finished"


def interrupt_twice():
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.15)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["callback", "loop"])
def test_a_second_int_stops_at_once_and_the_last_checkpoint_stands(place):
    def in_callback(trainer, epoch, step):
        if (place, step) == ("callback", 12):
            interrupt_twice()

    def train():
        for epoch, _ in trainer.fitter(in_callback):
            if epoch == 3:
                interrupt_twice()

    trainer = tiny("run", checkpoint_every=128)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert (trainer.grad_steps, saved_iteration("run")) == (12, 1)
    assert summary("run")["reason"] == "a second SIGINT"
    tiny("straight").fit()
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")


def test_a_second_int_ends_a_job_whose_iteration_would_never_finish():
    flags = tiny_flags(env="tests.support.faulty:Faulty", env_kwargs="fault=sleeps")
    with started("-m", "ppo_mpi.train", "--out", "run", *flags, ranks=2) as job:
        assert job.stdout.readline() == "asleep\n"
        rank = ranks_of(job)[1]
        os.kill(rank, signal.SIGINT)
        time.sleep(1)
        assert job.poll() is None
        os.kill(rank, signal.SIGINT)
        errors = job.communicate(timeout=60)[1]
    assert job.returncode == 130
    assert "Traceback" not in errors
    assert summary("run")["status"] == "stopped"
