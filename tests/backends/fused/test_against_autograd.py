"""The torch backend is the reference for every kernel, and torch.optim for both backends."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi.backends.choice import make_backend
from ppo_mpi.backends.interface import Objective, Update
from ppo_mpi.config import Config
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.observations import ObservationCodec

HEADS = {
    "categorical": spaces.Discrete(5),
    "gaussian": spaces.Box(-1, 1, (3,)),
    "multi-discrete": spaces.MultiDiscrete([2, 4, 3]),
    "mixed": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.MultiBinary(2)]),
}
# The objective's settings, and the optional columns of the minibatch.
LOSSES = {
    "plain": ({}, ()),
    "clip above one": ({"clip": 1.5}, ()),
    "value clip": ({"value_clip": 0.3, "vf_coef": 0.8}, ()),
    "entropy": ({"ent_coef": 0.3}, ()),
    "kl penalty": ({"kl_coef": 0.7}, ()),
    "moving average": ({"ewma": True}, ()),
    "stored proximal": ({}, ("logp_proximal",)),
    "importance": ({"ent_coef": 0.3}, ("importance",)),
    "capped ratio": ({}, ("logp_proximal", "rare")),
    "everything": (
        {"value_clip": 0.3, "ent_coef": 0.3, "kl_coef": 0.7, "ewma": True},
        ("importance", "rare"),
    ),
}


class Pair:
    """Both backends with the same random weights, far from their gentle starting values."""

    def __init__(self, head, masked=False, features=7, **options):
        observation = ObservationCodec(spaces.Box(-np.inf, np.inf, (features,)))
        self.codec, self.features, self.masked = ActionCodec(HEADS[head]), features, masked
        config = Config(**{"hidden": (20, 9), "algo": "ppo-ewma"} | options)
        spec = ModelSpec(config, Codecs(observation, self.codec), masked)
        self.fused, self.torch = self.both = [make_backend(b, spec) for b in ("fused", "torch")]
        self.rng = np.random.default_rng(0)
        spread = 1 / math.sqrt(max((features, *config.hidden)))
        weights = spread * self.normal(self.fused.size)
        proximal = weights + 0.3 * spread * self.normal(self.fused.size)
        mean, scale = self.normal(features), np.exp(2 * self.normal(features))
        for backend in self.both:
            backend.load_vectors({"weights": weights, "proximal": proximal})
            if config.normalize_obs:
                backend.set_normalizer(mean, scale)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def observations(self, count):
        obs = {"vector": self.normal(count, self.features)}
        if self.masked:
            obs["mask"] = self.rng.random((count, self.codec.logits)) < 0.5
            starts = np.cumsum([0, *self.codec.sizes[:-1]])
            for start, size in zip(starts, self.codec.sizes, strict=True):
                obs["mask"][np.arange(count), start + self.rng.integers(size, size=count)] = True
        return obs

    def minibatch(self, count, extras=()):
        obs = self.observations(count)
        acted = self.torch.act(obs, self.codec.noise(self.rng, 1, count)[0], None, 0)
        rows = {
            "obs": obs,
            "action": acted.action,
            "logp": acted.logp + 0.4 * self.normal(count),
            "value": acted.value + 0.4 * self.normal(count),
            "advantage": self.normal(count),
            "target": self.normal(count),
        }
        if "logp_proximal" in extras:
            rows["logp_proximal"] = acted.logp + 0.3 * self.normal(count)
        if "importance" in extras:
            rows["importance"] = np.exp(self.normal(count))
        if "rare" in extras:
            rows["logp"][::3] -= 200
        return rows

    def assert_same_gradient(self, rows, objective):
        found = np.full((2, self.fused.size), np.nan, np.float32)
        (count, sums), (true_count, true_sums) = (
            backend.gradient(backend.place(rows), objective, out, 0)
            for backend, out in zip(self.both, found, strict=True)
        )
        assert count == true_count == len(rows["logp"])
        assert sums == pytest.approx(true_sums, rel=3e-5, abs=1e-6 * count)
        # Tensor by tensor, so that a small one's error cannot hide behind a large one.
        start = 0
        for name, parameter in self.torch.module.named_parameters():
            fused, true = found[:, start : start + parameter.numel()]
            start += parameter.numel()
            if parameter.numel():
                assert np.abs(fused - true).max() <= 3e-5 * np.abs(true).max(), name
        assert start == self.fused.size
        return sums


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("head", "masked"),
    [(head, False) for head in HEADS] + [(head, True) for head in HEADS if head != "gaussian"],
)
def test_gradient_and_loss_sums_equal_autograd(head, masked, loss):
    pair, (settings, extras) = Pair(head, masked), LOSSES[loss]
    sums = pair.assert_same_gradient(pair.minibatch(150, extras), Objective(**settings))
    assert 0 < sums["clip_fraction"] < 150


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
    objective = Objective(clip=0.9, ent_coef=0.1, ewma=True)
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


def test_gradients_still_agree_after_steps_and_after_a_write_through_the_module():
    pair = Pair("mixed")
    total = pair.normal(pair.fused.size)
    for backend in pair.both:
        backend.apply(total, 1, Update(0.02, max_norm=0.5, ewma_share=0.5))
    pair.assert_same_gradient(pair.minibatch(30), Objective(ewma=True))
    for backend in pair.both:
        backend.module.policy_head.weight.data.mul_(1.5)
    pair.assert_same_gradient(pair.minibatch(30), Objective())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["fused", "torch"])
def test_a_gradient_that_is_not_finite_changes_nothing(name, bad):
    backend = getattr(Pair("gaussian"), name)
    before = {key: vector.copy() for key, vector in backend.vectors().items()}
    total = np.ones(backend.size, np.float32)
    total[3] = bad
    assert not math.isfinite(backend.apply(total, 1, Update(0.1, max_norm=0.5, ewma_share=0.5)))
    np.testing.assert_equal(backend.vectors(), before)
