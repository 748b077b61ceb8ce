from pathlib import Path

import numpy as np
import pytest

from ppo_mpi.errors import TrainingError
from ppo_mpi.run.checkpoints import read_latest
from tests.support.endings import saved_iteration
from tests.support.jobs import python
from tests.support.runs import rows, summary, tiny


def poison(trainer, calls):
    """From the next call on, the gradients of this rank's calls with these numbers are NaN."""
    backend, made = trainer._task.policy.backend, []
    gradients = backend.gradients

    def poisoned(shares, *arguments):
        made.append(None)
        if len(made) in calls:
            shares = [share | {"target": share["target"] * np.nan} for share in shares]
        return gradients(shares, *arguments)

    backend.gradients = poisoned


@pytest.mark.mpi(min_size=3, max_size=3)
def test_all_ranks_skip_a_step_that_is_not_finite_on_one_and_count_it(comm, shared_path):
    def callback(trainer, epoch, step):
        if step == 1 and comm.rank == 1:
            poison(trainer, {1})

    # The checkpoint at the end would refuse weights that differ, or are not finite.
    result = tiny(shared_path, comm=comm).fit(callback)
    assert (result["status"], result["skipped_steps"], result["grad_steps"]) == ("finished", 1, 31)
    assert all(row["loss_value"] > 0 for row in rows(shared_path, "epochs"))


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_five_skipped_steps_in_a_row_end_the_run_with_a_diagnosis(backend):
    trainer = tiny("run", backend=backend, checkpoint_every=128)
    with pytest.raises(TrainingError, match=r"5 gradient steps in a row .* loss_value in shard 0"):
        trainer.fit(lambda trainer, epoch, step: step == 9 and poison(trainer, range(99)))
    assert (trainer.grad_steps, summary("run")["status"]) == (9, "failed")
    saved = read_latest(Path("run"))[1]
    assert all(np.isfinite(vector).all() for vector in saved["vectors"].values())


def test_replicas_that_differ_in_one_bit_end_the_job_and_are_not_saved():
    script = (
        "import numpy as np\n"
        "from tests.support.runs import tiny\n"
        "def nudge(trainer, epoch, step):\n"
        "    if (trainer.rank, step) == (1, 16):\n"
        "        weights = trainer.model.policy_head.weight.detach().numpy()\n"
        "        weights[0, 0] = np.nextafter(weights[0, 0], np.float32(9))\n"
        "tiny('run', checkpoint_every=128).fit(nudge)\n"
    )
    result = python("-c", script, ranks=2)
    assert result.returncode == 1
    assert result.stderr.count("buffers of ranks [1] differ from rank 0's") == 1
    assert saved_iteration("run") == 1
