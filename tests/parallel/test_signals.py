import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ppo_mpi import Trainer
from tests.support.endings import saved_iteration
from tests.support.jobs import mpirun, started
from tests.support.processes import ranks_of, wait_until
from tests.support.runs import assert_same_run, summary, tiny, tiny_flags

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


def launcher_version():
    text = subprocess.check_output([mpirun(), "--version"], text=True, timeout=60)
    return text.replace("OpenRTE", "Open MPI")


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_the_launcher_stops_the_run_with_a_checkpoint(number):
    flags = tiny_flags(
        total_steps=10**9, checkpoint_every=1280, keep_checkpoints=1000, snapshots=False
    )
    with started("-m", "ppo_mpi.train", "--out", "run", *flags, ranks=2) as job:
        wait_until(Path("run/checkpoints/000001").exists)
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


@pytest.mark.mpi(min_size=3, max_size=3)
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


@pytest.mark.parametrize(
    ("handler", "status"), [(signal.SIG_DFL, "stopped"), (signal.SIG_IGN, "finished")]
)
def test_a_closed_terminal_stops_the_run_unless_it_is_under_nohup(handler, status):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        assert tiny("run").fit(lambda *_: signal.raise_signal(signal.SIGHUP))["status"] == status
    finally:
        signal.signal(signal.SIGHUP, before)


def interrupt_twice():
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.15)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["callback", "loop"])
def test_a_second_int_stops_at_once_and_leaves_the_last_checkpoint(place):
    def in_callback(trainer, epoch, step):
        if (place, step) == ("callback", 12):
            interrupt_twice()

    def train():
        for epoch, _ in trainer.fitter(in_callback):
            if epoch == 3:
                interrupt_twice()

    trainer = tiny("run", checkpoint_every=1)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert (trainer.grad_steps, saved_iteration("run")) == (12, 1)
    assert summary("run")["reason"] == "a second SIGINT"
    tiny("straight").fit()
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")


def test_a_second_int_ends_a_job_whose_iteration_would_never_finish():
    flags = tiny_flags(
        env="tests.support.faulty:Faulty", env_kwargs="fault=sleeps", checkpoint_every=1
    )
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
    assert (summary("run")["status"], saved_iteration("run")) == ("stopped", 3)


def test_a_process_that_is_forked_in_a_run_dies_of_term_at_once():
    ends = []

    def fork(trainer, epoch, step):
        if step <= 5:
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            worker.start()
            worker.terminate()
            worker.join(30)
            ends.append(worker.exitcode)
            worker.kill()

    assert tiny("run").fit(fork)["status"] == "finished"
    assert ends == [-signal.SIGTERM] * 5
