import numpy as np
import pytest
import torch

from ppo_mpi import UsageError
from tests.support.puzzles import Count, Spot
from tests.support.runs import assert_same_run, rows, summary, tiny


def weights(out, **options):
    trainer = tiny(out, **options)
    trainer.fit()
    return torch.cat([parameter.flatten() for parameter in trainer.model.parameters()])


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru"}, {"env": Spot, "total_steps": 128}])
def test_a_zero_extra_loss_keeps_the_backend_and_leaves_the_weights_unchanged(options):
    def zero(batch, outputs):
        return {"nothing": 0 * outputs["value"], "constant": torch.zeros_like(batch["target"])}

    plain = weights("plain", **options)
    assert torch.equal(weights("zero", extra_loss=zero, **options), plain)
    assert summary("zero")["backend"] == summary("plain")["backend"]
    assert rows("zero", "epochs")[-1]["nothing"] == 0


def test_an_extra_term_trains_as_the_same_built_in_term_does():
    def bonus(batch, outputs):
        return {"bonus": -0.5 * outputs["entropy"]}

    built_in = weights("built-in", backend="torch", ent_coef=0.5, lr=0.01)
    assert torch.allclose(weights("extra", extra_loss=bonus, lr=0.01), built_in, atol=1e-5)
    assert not torch.allclose(weights("plain", backend="torch", lr=0.01), built_in, atol=1e-3)


def test_an_extra_term_is_logged_as_its_mean_over_uneven_shards():
    def count(batch, outputs):
        return {"count": batch["obs"][:, 0]}

    sizes = {"num_envs": 5, "shards": 3, "rollout_steps": 4, "batch_size": 7, "total_steps": 40}
    tiny("run", env=Count, extra_loss=count, epochs=1, **sizes).fit()
    # The rollouts see 0, 1, 2, 0 and then 1, 2, 0, 1.
    assert [row["count"] for row in rows("run", "epochs")] == pytest.approx([0.75, 1])


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (lambda value: value, "returned a Tensor"),
        (lambda value: {"mine": value.mean()}, "'mine'.*one value a sample"),
        (lambda value: {"mine": 0.0}, "'mine' is float"),
        (lambda value: {"entropy": value}, "cannot name a term 'entropy'"),
    ],
)
def test_an_extra_loss_that_is_not_named_per_sample_terms_is_refused(terms, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", extra_loss=lambda batch, outputs: terms(outputs["value"])).fit()


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("kind", ["layer", "tensor"])
def test_a_weight_that_a_loss_only_closes_over_is_refused_unless_frozen(kind, backend):
    def loss(batch, outputs):
        return {
            "mine": outputs["value"] * (stray(batch["obs"])[:, 0] if kind == "layer" else stray)
        }

    stray = torch.nn.Linear(4, 1) if kind == "layer" else torch.ones((), requires_grad=True)
    with pytest.raises(UsageError, match=r"'mine' depends on a weight of shape .* functools"):
        tiny("run", extra_loss=loss, backend=backend).fit()
    stray.requires_grad_(False)
    tiny("frozen", extra_loss=loss, backend=backend, total_steps=128).fit()


def test_a_loss_with_no_terms_leaves_the_bits_of_a_run_on_torch():
    for name, hook in ("plain", None), ("hooked", lambda batch, outputs: {}):
        tiny(name, backend="torch", extra_loss=hook, shards=4, total_steps=128).fit()
    assert_same_run("plain", "hooked")


def test_a_loss_draws_other_numbers_for_each_seed_shard_and_step():
    def drawing(batch, outputs):
        drawn.append((torch.rand(()).item(), np.random.random()))
        return {}

    drawn, sizes = [], {"shards": 4, "total_steps": 16, "rollout_steps": 2, "batch_size": 16}
    for seed in range(6):
        tiny(f"run{seed}", extra_loss=drawing, seed=seed, **sizes).fit()
    assert [len(set(each)) for each in zip(*drawn, strict=True)] == [6 * 4 * 2] * 2


class Annealed:
    """No module, but it has a state."""

    def __init__(self):
        self.calls = 0

    def bonus(self, rollout):
        self.calls += 1
        return {"bonus": rollout["logp"] / self.calls}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def resumed_beside_whole(folder, **options):
    tiny(folder / "whole", extra_reward=Annealed().bonus, **options).fit()
    tiny(folder / "parts", extra_reward=Annealed().bonus, **options).fit(lambda t, *_: t.stop())
    tiny(folder / "parts", extra_reward=Annealed().bonus, resume=folder / "parts", **options).fit()


def test_a_hook_object_with_a_state_dict_comes_back_on_resume(tmp_path):
    resumed_beside_whole(tmp_path, total_steps=256)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.mpi(min_size=3, max_size=3)
def test_each_rank_gets_its_own_hook_object_back(comm, shared_path):
    resumed_beside_whole(shared_path, comm=comm, total_steps=256, shards=4)
    comm.Barrier()
    assert_same_run(shared_path / "whole", shared_path / "parts")
