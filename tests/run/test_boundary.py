"""Several ranks compute, and decide, what one process would on all the data."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi.config.options import Config
from ppo_mpi.kernels.backend import FusedBackend
from ppo_mpi.tasks.policy_file import StoredPolicy
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.gradients import share_by_share
from tests.support.runs import rows, tiny, wait_for_all


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(("target_kl", "steps"), [(0.02, 0), (0.03, 8)])
def test_the_kl_stop_follows_the_global_mean(comm, shared_path, monkeypatch, target_kl, steps):
    def with_known_kl(backend, share, objective, out, key):
        count, sums = gradient(backend, share, objective, out, key)
        shard = keys.setdefault(key >> 31, len(keys)) + comm.rank * 8 // comm.size
        return count, sums | {"approx_kl": count * (0.05 if shard < 4 else 0.001)}

    share_by_share(monkeypatch)
    gradient, keys = FusedBackend.gradient, {}
    monkeypatch.setattr(FusedBackend, "gradient", with_known_kl)
    trainer = tiny(shared_path / "run", shards=8, target_kl=target_kl, total_steps=128)
    epochs = [row for _, row in trainer.fitter()]
    assert epochs[0]["approx_kl"] == pytest.approx(0.0255)
    assert epochs[0]["kl_stop"] == (steps == 0)
    assert trainer.grad_steps == steps
    assert comm.allgather(epochs) == [epochs] * comm.size


@pytest.mark.mpi(min_size=3, max_size=3)
def test_every_library_has_one_compute_thread(shared_path):
    import numba
    import torch
    from threadpoolctl import threadpool_info, threadpool_limits

    class Watching(Counting):
        def step(self, action):
            if not seen:
                seen.update(pool["num_threads"] for pool in threadpool_info())
                seen.update([torch.get_num_threads(), numba.get_num_threads()])
                seen.add(int(os.environ["OMP_NUM_THREADS"]))
            return super().step(action)

    seen = set()
    torch.set_num_threads(2)
    with threadpool_limits(2, user_api="blas"):
        tiny(shared_path / "run", env=Watching, total_steps=128).fit()
    assert seen == {1}
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_linear_decay_is_at_half_after_half_the_global_steps(shared_path):
    sizes = {"rollout_steps": 250, "batch_size": 2000, "epochs": 1, "total_steps": 8000}
    trainer = tiny(shared_path / "run", lr=0.004, lr_schedule="linear", **sizes)
    assert [row["lr"] for _, row in trainer.fitter()] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("reduce", ["ordered", "native"])
def test_the_reduced_gradient_is_that_of_one_process_on_the_whole_batch(
    comm, shared_path, monkeypatch, reduce
):
    def compare_then_apply(backend, total, count, update):
        everyone = [share for own in comm.allgather(shares) for share in own]
        whole = {
            name: np.concatenate([share[name] for share in everyone])
            for name in shares[0].keys() - {"obs"}
        }
        whole["obs"] = {"vector": np.concatenate([share["obs"]["vector"] for share in everyone])}
        expected = np.zeros_like(total)
        gradients(backend, [whole], Config(), [expected], [0])
        compared.append((count, total.copy(), expected))
        return apply(backend, total, count, update)

    gradients, apply, compared = FusedBackend.gradients, FusedBackend.apply, []
    shares = watch_the_loss(monkeypatch)
    monkeypatch.setattr(FusedBackend, "apply", compare_then_apply)
    sizes = {"num_envs": 10, "rollout_steps": 1, "batch_size": 10, "total_steps": 10, "epochs": 1}
    tiny(shared_path / "run", reduce=reduce, **sizes).fit()
    ((count, total, expected),) = compared
    assert count == 10
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(total, expected, atol=1e-5)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_every_ranks_normaliser_holds_the_moments_of_all_observations(comm, shared_path):
    class Constant(Counting):
        """A quarter of the environments show 10, and the rest 0."""

        def __init__(self):
            super().__init__(length=100)
            self.shown = np.array([10 * (next(shards) >= 6)], np.float32)

        def reset(self, **settings):
            return self.shown, super().reset(**settings)[1]

        def step(self, action):
            return self.shown, *super().step(action)[1:]

    shards, run = iter(range(comm.rank * 8 // comm.size, 8)), shared_path / "run"
    sizes = {"shards": 8, "rollout_steps": 5, "total_steps": 40}
    trainer = tiny(run, env=Constant, normalize_obs=True, **sizes)
    trainer.fit()
    assert trainer.model.obs_mean.item() == pytest.approx(2.5)
    assert trainer.model.obs_scale.item() ** -2 == pytest.approx(18.75)
    assert wait_for_all(comm)
    assert np.hstack(StoredPolicy.read(run).observations) == pytest.approx([40, 2.5, 18.75])


@pytest.mark.mpi(min_size=3, max_size=3)
def test_every_rank_gets_the_same_metrics_summary_and_weights(comm, shared_path):
    trainer = tiny(shared_path / "run", reduce="native", total_steps=256)
    result = trainer.fit()
    assert comm.allgather(result) == [result] * comm.size
    assert (result["ranks"], result["shards"]) == (comm.size, 8)
    assert trainer.metrics == rows(shared_path / "run", "metrics")[-1]
    saved = load_file(shared_path / "run" / "policy.safetensors")
    for name, tensor in trainer.model.state_dict().items():
        np.testing.assert_array_equal(tensor, saved[name])
