import pytest

from ppo_mpi import Trainer
from tests.support.runs import assert_same_run, rows, tiny, wait_for_all


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(
    "options",
    [
        {"replay_iterations": 2, "prioritized": True, "staleness": 1},
        {"algo": "ppg-ewma", "phase_iterations": 3, "aux_epochs": 1},
    ],
)
def test_stored_experience_is_dealt_out_to_another_rank_count(comm, shared_path, options):
    from mpi4py import MPI

    options = options | {"shards": 8, "epochs": 1, "rollout_steps": 8, "batch_size": 64}
    if comm.rank == 0:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, total_steps=256, **options).fit()
        tiny(shared_path / "parts", comm=MPI.COMM_SELF, total_steps=128, **options).fit()
    assert wait_for_all(comm)
    Trainer(resume=shared_path / "parts", comm=comm, total_steps=256).fit()
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", shared_path / "parts")
    assert len(rows(shared_path / "parts", "metrics")) == 4
