"""Small runs, and what they wrote."""

import json
import logging
import time
from contextlib import contextmanager
from pathlib import Path

from ppo_mpi import Trainer

TINY = {
    "preset": "textbook",
    "num_envs": 8,
    "rollout_steps": 16,
    "batch_size": 32,
    "epochs": 2,
    "hidden": (16,),
    "total_steps": 512,
    "quiet": True,
    "allow_unused": ("hidden",),  # for tests with a model of their own, or with images
}
_CLOCKED = ("seconds", "steps_per_second", "time_env", "time_act", "time_learn", "time_wait")


def tiny(out, **options):
    """A trainer for four iterations of CartPole, unless `options` say otherwise."""
    return Trainer(out=out, **TINY | options)


def tiny_flags(**options):
    """The same options as flags."""
    flags = []
    for name, value in (TINY | options).items():
        values = value if isinstance(value, tuple) else [value]
        flags += [f"--{name.replace('_', '-')}", *map(str, values)]
    return flags


def then_stop(callback, last_epoch):
    """The callback, with a request to stop in that epoch."""

    def stopping(trainer, epoch, total_step):
        callback(trainer, epoch, total_step)
        if epoch == last_epoch:
            trainer.stop()

    return stopping


@contextmanager
def heard(tell):
    """Each message of the package's logger goes to `tell` too."""
    handler, logger = logging.Handler(), logging.getLogger("ppo_mpi")
    handler.emit = lambda record: tell(record.getMessage())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def rows(run, name):
    """The rows of "epochs", "metrics" or "changes"."""
    return [json.loads(line) for line in Path(run, f"{name}.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def assert_same_run(first, second):
    """Equal weights, bit for bit, and equal logs but for their clock readings."""
    assert rows(first, "epochs")
    assert rows(first, "epochs") == rows(second, "epochs")
    unclocked = [
        [{k: v for k, v in row.items() if k not in _CLOCKED} for row in rows(run, "metrics")]
        for run in (first, second)
    ]
    assert unclocked[0] == unclocked[1]
    weights = [Path(run, "policy.safetensors").read_bytes() for run in (first, second)]
    assert weights[0] == weights[1]


def wait_for_all(comm, seconds=200):
    """A barrier that sleeps, and so leaves the cores to the ranks that still work."""
    request, deadline = comm.Ibarrier(), time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def assert_same_on_one_rank(comm, folder, train):
    """Call `train(out, comm)` on all ranks, then on rank 0 alone, and compare the two runs."""
    from mpi4py import MPI

    train(folder / "all", comm)
    if comm.rank == 0:
        train(folder / "one", MPI.COMM_SELF)
    assert wait_for_all(comm)
    assert_same_run(folder / "all", folder / "one")
