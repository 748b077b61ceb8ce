import pytest
import torch

from ppo_mpi import UsageError
from tests.support.puzzles import Count, Spot
from tests.support.runs import rows, summary, tiny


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
