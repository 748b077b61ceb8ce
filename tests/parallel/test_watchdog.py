import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.support.endings import saved_iteration
from tests.support.jobs import command, python, started
from tests.support.processes import all_gone, ranks_of, wait_until
from tests.support.runs import summary, tiny, tiny_flags

# Long enough that a busy machine does not pass for a stuck rank.
TIMEOUT = 3


def stuck_job(fault, index, ranks):
    kwargs = f"fault={fault}", f"index={index}"
    flags = tiny_flags(env="tests.support.faulty:Faulty", env_kwargs=kwargs, timeout=TIMEOUT)
    flags += ["--shards", ranks or 1]
    result = command("train", "--out", "run", "--checkpoint-every=1", *flags, ranks=ranks, status=1)
    assert re.search(rf'faulty.py", line \d+,? in {fault}', result.stderr), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("fault", "rank"),
    [("sleeps", 1), ("holds_the_interpreter_lock", 1), ("holds_the_interpreter_lock", 0)],
)
def test_a_stuck_rank_ends_the_job_with_its_number_and_stack(fault, rank):
    errors = stuck_job(fault, rank, ranks=2)
    assert re.findall(r"error: rank (\d+) (is stuck)", errors) == [(str(rank), "is stuck")]
    assert saved_iteration("run") == 3


def test_a_single_process_also_ends_at_its_timeout():
    assert "no progress for 3 s (--timeout)" in stuck_job("sleeps", 0, ranks=None)
    assert (summary("run")["status"], saved_iteration("run")) == ("failed", 3)


def test_a_frozen_rank_is_named_by_its_neighbour():
    script = (
        "import os, signal\n"
        "from tests.support.runs import tiny\n"
        "def freeze(trainer, epoch, step):\n"
        "    if trainer.rank == 1 and epoch == 2:\n"
        "        os.kill(os.getpid(), signal.SIGSTOP)\n"
        f"tiny('run', timeout={TIMEOUT}).fit(freeze)\n"
    )
    result = python("-c", script, ranks=2)
    assert result.returncode != 0
    assert "error: rank 1 is stuck or cut off" in result.stderr
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_no_rank_outlives_a_killed_one_or_the_launcher(victim):
    flags = tiny_flags(total_steps=10**9)
    with started("-m", "ppo_mpi.train", "--out", "run", *flags, ranks=2) as job:
        wait_until(Path("run/metrics.jsonl").exists)
        ranks = ranks_of(job)
        assert len(ranks) == 2
        os.kill(ranks[1] if victim == "rank" else job.pid, signal.SIGKILL)
        assert job.wait(timeout=30) != 0
        wait_until(lambda: all_gone(ranks), seconds=30, pause=0.2)


def test_an_exception_on_one_rank_before_training_ends_the_job():
    script = (
        "from tests.support.runs import tiny\n"
        "trainer = tiny('run')\n"
        "assert trainer.rank == 0, 'not on this rank'\n"
        "trainer.fit()\n"
    )
    result = python("-c", script, ranks=2, timeout=120)
    assert result.returncode != 0
    assert "AssertionError: not on this rank" in result.stderr


@pytest.mark.mpi(min_size=3, max_size=3)
def test_slow_steps_that_add_up_to_more_than_the_timeout_are_not_stuck(comm, shared_path):
    def dawdle(trainer, epoch, step):
        time.sleep(0.11 * (trainer.rank == 1))

    assert tiny(shared_path, comm=comm, timeout=TIMEOUT).fit(dawdle)["seconds"] > TIMEOUT
