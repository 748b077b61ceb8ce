import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from ppo_mpi import control
from tests.support.losses import watch_shares
from tests.support.runs import assert_same_on_one_rank, rows, tiny, wait_for_all
from tests.support.steering import GROWING, asking, column, sources

# Eleven environments make uneven shards, and a rollout of 176.
UNEVEN = {"shards": 8, "num_envs": 11}


def rows_in_each_step(comm, shares):
    counts = Counter()
    for step, count in chain(*comm.allgather([(s.step, len(s.rows["target"])) for s in shares])):
        counts[step] += count
    return [counts[step] for step in range(len(counts))]


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("scaling", ["none", "invariant"])
@pytest.mark.parametrize("source", ["python", "schedule", "control"])
def test_the_rows_that_reach_the_loss_add_up_to_the_new_size_at_once(
    comm, shared_path, monkeypatch, source, scaling
):
    shares, out, sent = watch_shares(monkeypatch), shared_path / "run", []

    def ask(trainer, epoch, total_step):
        if total_step == 1 and source == "python":
            trainer.set_params(batch_size=64)
        if total_step == 1 and source == "control" and comm.rank == 0:
            sent.append(pool.submit(control.main, [str(out), "set", "batch_size=64"]))
            while not (list(out.glob("control/*.request")) or sent[0].done()):
                time.sleep(0.01)
            time.sleep(0.06)  # the run looks for requests 20 times a second

    options = {"batch_schedule": "177:64" if scaling == "none" else "176:64"}
    options = UNEVEN | (options if source == "schedule" else {})
    with ThreadPoolExecutor() as pool:
        tiny(out, comm=comm, batch_scaling=scaling, total_steps=528, **options).fit(ask)
    assert [job.result() for job in sent] in ([], [0])

    old, new = [32] * 5 + [16], [64, 64, 48]
    if scaling == "invariant":
        expected, epoch = old * 2 + ([64] * 5 + [32]) * 2, 3
    else:
        epoch = 3 if source == "schedule" else 2
        expected = old * (epoch - 1) + new * (7 - epoch)
    assert rows_in_each_step(comm, shares) == expected
    assert sources(out) == [(epoch, source)]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_the_controller_resizes_exactly_and_alike_on_any_rank_count(comm, shared_path, monkeypatch):
    def train(out, comm):
        tiny(out, comm=comm, **GROWING | UNEVEN | {"total_steps": 880}).fit()
        counted.append(rows_in_each_step(comm, shares))

    shares, counted = watch_shares(monkeypatch), []
    assert_same_on_one_rank(comm, shared_path, train)
    assert sources(shared_path / "all") == [(25, "auto")]
    assert counted[0] == ([32] * 5 + [16]) * 24 + ([64] * 5 + [32]) * 8


@pytest.mark.mpi(min_size=3)
def test_a_schedule_and_new_environments_give_the_same_bits_on_any_rank_count(comm, shared_path):
    def train(out, comm):
        options = {"batch_schedule": "200:50,600:7", "normalize_obs": True, "total_steps": 760}
        trainer = tiny(out, comm=comm, epochs=1, **UNEVEN | options)
        trainer.fit(asking({1: {"num_envs": 19}, 2: {"num_envs": 9}}))

    assert_same_on_one_rank(comm, shared_path, train)
    assert column(shared_path / "all", "samples") == [176, 304, 144, 135]
    assert column(shared_path / "all", "batch_size") == [32, 50, 7, 7]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_only_rank_zero_is_obeyed_and_another_rank_is_warned_about_once(comm, shared_path, capsys):
    requests = {epoch: {"batch_size": 16 + 48 * bool(comm.rank)} for epoch in (1, 2, 3)}
    trainer = tiny(shared_path / "run", comm=comm, total_steps=256)
    trainer.fit(asking(requests))
    assert wait_for_all(comm)
    assert trainer.batch_size == rows(shared_path / "run", "epochs")[1]["batch_size"] == 16
    assert capsys.readouterr().err.count("Rank 1 asked for batch_size=64") == (comm.rank == 0)
