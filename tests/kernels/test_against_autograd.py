"""The torch backend is the reference for every kernel, and torch.optim for both backends."""

import math

import numpy as np
import pytest
import torch

from ppo_mpi.config.options import Config
from ppo_mpi.nets.backend import Update
from ppo_mpi.nets.soap import LONGEST_SIDE
from tests.support.both_backends import HEADS, Pair

# The objective's settings, and the optional columns of the minibatch.
LOSSES = {
    "plain": ({}, ()),
    "clip above one": ({"clip": 1.5}, ()),
    "value clip": ({"value_clip": 0.3, "vf_coef": 0.8}, ()),
    "entropy": ({"ent_coef": 0.3}, ()),
    "kl penalty": ({"kl_coef": 0.7}, ()),
    "moving average": ({"algo": "ppo-ewma"}, ()),
    "stored proximal": ({}, ("logp_proximal",)),
    "importance": ({"ent_coef": 0.3}, ("importance",)),
    "capped ratio": ({}, ("logp_proximal", "rare")),
    "everything": (
        {"value_clip": 0.3, "ent_coef": 0.3, "kl_coef": 0.7, "algo": "ppo-ewma"},
        ("importance", "rare"),
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("head", "masked"),
    [(head, False) for head in HEADS] + [(head, True) for head in HEADS if head != "gaussian"],
)
def test_gradient_and_loss_sums_equal_autograd(head, masked, loss):
    pair, (settings, extras) = Pair(head, masked), LOSSES[loss]
    sums = pair.assert_same_gradient(pair.minibatch(150, extras), Config(**settings))
    assert 0 < sums["clip_fraction"] < 150


@pytest.mark.parametrize("head", ["gaussian", "mixed"])
def test_so_does_the_pull_on_means_beyond_the_bounds(head):
    pair = Pair(head, bound_coef=3.0)
    for backend in pair.both:
        backend.module.policy_head.weight.data.mul_(4)
    means = pair.fused.act(pair.observations(150), None, None, 0).action[:, len(pair.codec.sizes) :]
    assert pair.codec.is_clipped
    assert 0.05 < (abs(means) > 1).mean() < 0.95
    pair.assert_same_gradient(pair.minibatch(150, ("importance",)), Config(bound_coef=3.0))


@pytest.mark.parametrize("loss", LOSSES)
def test_the_same_holds_in_the_auxiliary_phase_which_shares_kernels_with_that_one(loss):
    pair, plan = Pair("gaussian", algo="ppg"), Config(**LOSSES[loss][0])
    sums = pair.assert_same_gradient(pair.minibatch(150, {"old_params"}), plan)
    assert sums["loss_clone"] > 0


@pytest.mark.parametrize("head", ["categorical", "gaussian"])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {}),
        (64, {"hidden": (64, 64)}),
        (65, {"hidden": (), "features": 17}),
        (70, {"hidden": (1,), "features": 1}),
        (129, {"hidden": (67, 130, 15), "features": 81}),
        (50, {"activation": "relu"}),
        (50, {"normalize_obs": True}),
    ],
    ids=str,
)
def test_gradient_equals_autograd_for_any_network_and_row_count(head, count, options):
    pair = Pair(head, **options)
    objective = Config(clip=0.9, ent_coef=0.1, algo="ppo-ewma")
    pair.assert_same_gradient(pair.minibatch(count), objective)


@pytest.mark.parametrize("explores", [True, False])
@pytest.mark.parametrize("head", HEADS)
def test_acting_and_scoring_equal_the_torch_backend(head, explores):
    pair = Pair(head, masked=head != "gaussian", normalize_obs=True)
    obs = pair.observations(100)
    noise = pair.codec.noise(pair.rng, 1, 100)[0] if explores else None
    fused, true = (backend.act(obs, noise, None, 0) for backend in pair.both)
    np.testing.assert_allclose(fused.action, true.action, atol=1e-5)
    for found in (fused[1:3], pair.fused.score(obs, true.action)):
        np.testing.assert_allclose(found, true[1:3], atol=1e-5)


@pytest.mark.parametrize("max_norm", [0.5, math.inf])
@pytest.mark.parametrize("name", ["fused", "torch"])
def test_apply_is_clip_grad_norm_then_adam_then_the_moving_average(name, max_norm):
    pair = Pair("gaussian")
    backend = getattr(pair, name)
    weights = torch.nn.Parameter(torch.tensor(backend.vectors()["weights"]))
    proximal = backend.vectors()["proximal"].copy()
    adam = torch.optim.Adam([weights], lr=0.01, eps=1e-3)
    for step, scale in enumerate([5, 0.01, 1, 0.1], 1):
        total = scale * pair.normal(backend.size)
        weights.grad = torch.tensor(total / 10)
        true_norm = torch.nn.utils.clip_grad_norm_([weights], max_norm)
        adam.step()
        proximal = 0.75 * proximal + 0.25 * weights.detach().numpy()
        update = Update(0.01, step, epsilon=1e-3, max_norm=max_norm, ewma_share=0.25)
        assert backend.apply(total, 10, update) == pytest.approx(float(true_norm), rel=1e-5)
    np.testing.assert_allclose(backend.vectors()["weights"], weights.detach(), atol=1e-6)
    np.testing.assert_allclose(backend.vectors()["proximal"], proximal, atol=1e-6)


@pytest.mark.parametrize("sizes", [{}, {"hidden": (1, 33), "features": LONGEST_SIDE + 1}])
def test_soap_on_the_kernels_takes_the_steps_of_its_numpy_form(sizes):
    pair = Pair("gaussian", optimizer="soap", **sizes)
    start = pair.fused.vectors()["weights"].copy()
    for step in range(1, 86):
        total = pair.normal(pair.fused.size) * (0.1 if step % 3 else 10)
        update = Update(0.01, step, "policy", 1e-3, 0.5, weight_decay=0.1, ewma_share=0.25)
        # In a basis that has seen few gradients, rounding decides some directions.
        pair.fused.optimizer.load_state_dict(pair.torch.optimizer.state_dict())
        pair.fused.load_vectors(pair.torch.vectors())
        norms = [backend.apply(total.copy(), 10, update) for backend in pair.both]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
        found, expected = (backend.vectors() for backend in pair.both)
        for name in ("weights", "proximal") if step > 32 or step & (step - 1) else ():
            np.testing.assert_allclose(found[name], expected[name], atol=2e-5)
        for own, other in zip(
            *(b.optimizer.state_dict()["policy"] for b in pair.both), strict=True
        ):
            np.testing.assert_allclose(own[2], other[2], atol=1e-6)
    assert abs(found["weights"] - start).mean() > 0.01


def test_gradients_still_agree_after_steps_and_after_a_write_through_the_module():
    pair = Pair("mixed")
    total = pair.normal(pair.fused.size)
    for backend in pair.both:
        backend.apply(total, 1, Update(0.02, max_norm=0.5, ewma_share=0.5))
    pair.assert_same_gradient(pair.minibatch(30), Config(algo="ppo-ewma"))
    for backend in pair.both:
        backend.module.policy_head.weight.data.mul_(1.5)
    pair.assert_same_gradient(pair.minibatch(30), Config())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["fused", "torch"])
@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_a_gradient_that_is_not_finite_changes_nothing(name, bad, optimizer):
    backend = getattr(Pair("gaussian", optimizer=optimizer), name)
    before = {key: vector.copy() for key, vector in backend.vectors().items()}
    total = np.ones(backend.size, np.float32)
    total[3] = bad
    assert not math.isfinite(backend.apply(total, 1, Update(0.1, max_norm=0.5, ewma_share=0.5)))
    np.testing.assert_equal(backend.vectors(), before)
