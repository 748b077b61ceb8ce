"""However one rank asks to end, all ranks end at the same boundary."""

import time

import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.jobs import python
from tests.support.runs import assert_same_run, summary, tiny


def assert_stopped_after(iterations, trainer):
    result = summary(trainer.out)
    assert (result["status"], result["iteration"]) == ("stopped", iterations)
    assert trainer.env_steps == 128 * iterations


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("rank", [0, 1])
def test_stop_on_one_rank_stops_all(comm, shared_path, rank):
    trainer = tiny(shared_path, comm=comm)
    trainer.fit(lambda trainer, epoch, step: (comm.rank, step) == (rank, 9) and trainer.stop())
    assert_stopped_after(2, trainer)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(("rank", "iterations"), [(0, 2), (1, 4)])
def test_a_time_limit_is_read_from_one_clock(comm, shared_path, monkeypatch, rank, iterations):
    clock = time.monotonic

    def leap(trainer, epoch, step):
        if (comm.rank, step) == (rank, 9):
            monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)

    assert tiny(shared_path, comm=comm, max_minutes=30).fit(leap)["iteration"] == iterations


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("leavers", ["all", [0], [1]], ids=str)
@pytest.mark.parametrize("how", ["break", "raise", "close"])
def test_leaving_fitter_on_any_rank_stops_the_run(comm, shared_path, leavers, how):
    trainer, seen = tiny(shared_path, comm=comm), []
    kept = trainer.fitter() if how == "close" else None
    try:
        for epoch, _ in kept or trainer.fitter():
            seen.append(epoch)
            if epoch == 3 and (leavers == "all" or comm.rank in leavers):
                if how == "raise":
                    raise KeyError
                break
    except KeyError:
        pass
    if kept:
        kept.close()
    assert seen == [1, 2, 3]
    assert_stopped_after(2, trainer)


@pytest.mark.parametrize(("leave", "status"), [("break", 0), ("raise KeyError", 1)])
def test_a_rank_that_exits_with_the_generator_in_a_variable_does_not_hang_the_job(leave, status):
    script = (
        "from tests.support.runs import tiny\n"
        "trainer = tiny('run')\n"
        "epochs = trainer.fitter()\n"
        "for epoch, row in epochs:\n"
        "    if epoch == 3 and trainer.rank == 1:\n"
        f"        {leave}\n"
    )
    result = python("-c", script, ranks=2, timeout=120)
    assert result.returncode == status, result.stderr
    assert (summary("run")["status"], summary("run")["iteration"]) == ("stopped", 2)


@pytest.mark.parametrize("last", [1, 2, 3])
def test_a_run_that_was_left_resumes_exactly(last):
    trainer = tiny("run")
    for epoch, _ in trainer.fitter():
        if epoch == last:
            break
    assert_stopped_after((last + 1) // 2, trainer)
    with pytest.raises(UsageError, match="This Trainer has run"):
        trainer.fit()
    Trainer(resume="run").fit()
    tiny("straight").fit()
    assert_same_run("run", "straight")
