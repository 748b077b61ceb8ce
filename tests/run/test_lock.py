import errno
import fcntl
import multiprocessing
import socket
import threading
import time
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.run import folder
from tests.support.endings import files, kill
from tests.support.runs import assert_same_run, tiny


def test_a_second_job_is_refused_and_the_first_is_unharmed(monkeypatch):
    monkeypatch.setattr(folder, "_PATIENCE_SECONDS", 0.1)
    tiny("straight").fit()
    for epoch, _ in tiny("run", checkpoint_every=128).fitter():
        if epoch == 4:
            assert folder.is_alive(Path("run"))
            with pytest.raises(UsageError, match="Another job is writing run"):
                Trainer(resume="run").fit()
    assert not folder.is_alive(Path("run"))
    assert_same_run("run", "straight")


@pytest.fixture
def go_to_another_host(monkeypatch):
    """One that cannot see the locks taken so far, as on GPFS or Lustre with localflock."""
    monkeypatch.setattr(folder, "_BEAT_SECONDS", 0.01)

    def go():
        monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
        here, name = threading.current_thread(), socket.gethostname()
        monkeypatch.setattr(
            socket, "gethostname", lambda: "login" if threading.current_thread() is here else name
        )

    return go


def test_another_host_knows_a_live_job_by_its_heartbeat(go_to_another_host):
    for epoch, _ in tiny("run").fitter():
        if epoch == 4:
            host = socket.gethostname()
            go_to_another_host()
            assert folder.is_alive(Path("run"))
            with pytest.raises(UsageError, match=f"Another job is writing run, on {host}"):
                Trainer(resume="run").fit()
    assert not folder.is_alive(Path("run"))


def test_a_killed_jobs_folder_is_free_at_once_on_its_host_and_later_on_others(
    go_to_another_host, monkeypatch
):
    kill(tiny("run"), 4)
    assert not folder.is_alive(Path("run"))
    go_to_another_host()
    assert folder.is_alive(Path("run"))
    monkeypatch.setattr(folder, "_STALE_SECONDS", 0.3)
    assert Trainer(resume="run").fit()["status"] == "finished"


def test_a_file_system_without_locks_goes_by_the_heartbeat(monkeypatch):
    def refuse(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert all(folder.is_alive(Path("run")) for _ in tiny("run").fitter())
    assert not folder.is_alive(Path("run"))


def test_a_job_that_was_given_up_for_dead_leaves_the_folder_to_its_successor(monkeypatch):
    monkeypatch.setattr(folder, "_BEAT_SECONDS", 0.01)
    for epoch, _ in tiny("run", tensorboard=False).fitter():
        while epoch == 4 and "ppo_mpi lock" in (thread.name for thread in threading.enumerate()):
            Path("run/.lock").write_text('{"job": "another"}')
            before = files("run")
            time.sleep(0.02)
    assert files("run") == before
    tiny("straight").fit()
    assert_same_run("run-recovered", "straight")


def linger(ready):
    ready.set()
    time.sleep(60)


def test_a_forked_worker_that_outlives_its_job_does_not_hold_the_lock(tmp_path):
    held, forking = folder.FolderLock(tmp_path), multiprocessing.get_context("fork")
    ready = forking.Event()
    worker = forking.Process(target=linger, args=[ready])
    worker.start()
    try:
        assert ready.wait(60)
        assert folder.is_alive(tmp_path)
        held._file.close()  # all that happens when a process is killed
        assert not folder.is_alive(tmp_path)
    finally:
        held.close()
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
