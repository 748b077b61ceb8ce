"""The code of the NCCL path, on CPUs: torch's gloo backend has the same interface."""

import pytest

from tests.support.runs import rows, tiny


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_run_that_sums_through_torch_distributed_equals_the_ordered_one_to_rounding(
    comm, shared_path, monkeypatch
):
    import torch.distributed

    from ppo_mpi.nets.backend import TRAILER
    from ppo_mpi.parallel import device_sums
    from ppo_mpi.run import run

    def over_gloo(parts, resources):
        resources.enter_context(device_sums.process_group(parts.world, "gloo"))
        return device_sums.DeviceSum(
            parts.world, parts.plan.shards, parts.backend.size + TRAILER, "cpu"
        )

    options = {"backend": "torch", "shards": 8, "num_envs": 11, "total_steps": 176}
    tiny(shared_path / "ordered", **options).fit()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(run, "_gradient_sum", over_gloo)
    tiny(shared_path / "gloo", **options).fit()
    comm.Barrier()

    assert not torch.distributed.is_initialized()
    ordered, gloo = (rows(shared_path / name, "epochs") for name in ("ordered", "gloo"))
    assert len(gloo) == 2
    assert gloo == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in ordered]
