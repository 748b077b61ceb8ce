import multiprocessing
import time
from pathlib import Path

import pytest

from ppo_mpi import Trainer
from ppo_mpi.errors import UsageError
from ppo_mpi.storage import lock
from tests.support.runs import assert_same_run, tiny


def test_a_second_job_is_refused_and_the_first_is_unharmed(monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.1)
    tiny("straight").fit()
    for epoch, _ in tiny("run", checkpoint_every=128).fitter():
        if epoch == 4:
            assert lock.is_alive(Path("run"))
            with pytest.raises(UsageError, match="Another job is writing run"):
                Trainer(resume="run").fit()
    assert not lock.is_alive(Path("run"))
    assert_same_run("run", "straight")


def linger(ready):
    ready.set()
    time.sleep(60)


def test_a_forked_worker_that_outlives_its_job_does_not_hold_the_lock(tmp_path):
    held, forking = lock.lock_folder(tmp_path, pytest.fail), multiprocessing.get_context("fork")
    ready = forking.Event()
    worker = forking.Process(target=linger, args=[ready])
    worker.start()
    try:
        assert ready.wait(60)
        assert lock.is_alive(tmp_path)
        held.close()  # all that happens when a process is killed
        assert not lock.is_alive(tmp_path)
    finally:
        worker.kill()
        worker.join()


def test_of_two_new_runs_in_one_folder_the_later_is_refused():
    first, second = tiny("run"), tiny("run", seed=1)
    first.fit()
    with pytest.raises(UsageError, match="already holds a run"):
        second.fit()


def test_a_resume_that_read_the_run_before_another_job_wrote_is_refused():
    tiny("run").fit()
    late = Trainer(resume="run")
    Trainer(resume="run", total_steps=640).fit()
    with pytest.raises(UsageError, match="Another job wrote"):
        late.fit()
