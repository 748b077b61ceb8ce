import numpy as np
import pytest

from tests.support.losses import (
    assert_resumes_exactly,
    log_probability,
    state_value,
    watch_shares,
)
from tests.support.runs import assert_same_on_one_rank, tiny

STALE = {"staleness": 2, "algo": "ppo-ewma", "lr": 0.02, "normalize_obs": True, "total_steps": 768}


@pytest.mark.parametrize(
    ("staleness", "backend"), [(0, "fused"), (1, "fused"), (3, "fused"), (2, "torch")]
)
def test_actions_come_from_the_policy_of_exactly_n_iterations_ago(monkeypatch, staleness, backend):
    shares = watch_shares(monkeypatch, backend)
    tiny("run", **STALE | {"staleness": staleness, "backend": backend, "shards": 1}).fit()
    firsts = shares[::8]
    assert len(firsts) == 6
    for iteration, share in enumerate(firsts):
        errors = [
            np.abs(log_probability(earlier.tensors, share.rows) - share.rows["logp"]).max()
            for earlier in firsts
        ]
        assert [age for age, error in enumerate(errors) if error < 1e-5] == [
            max(0, iteration - staleness)
        ]
        present_values = state_value(share.tensors, share.rows["vector"])
        assert share.rows["value"] == pytest.approx(present_values, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru", "chunk_steps": 4, "memory_size": 8}])
def test_old_policies_survive_a_resume(options):
    assert_resumes_exactly([1, 4], **STALE | options)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_stale_run_has_the_same_bits_on_any_rank_count(comm, shared_path):
    def train(out, comm):
        tiny(out, comm=comm, shards=8, num_envs=9, **STALE).fit()

    assert_same_on_one_rank(comm, shared_path, train)
