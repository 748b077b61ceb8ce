"""One network on both backends, and minibatches to compare them on."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.tasks.backends import make_backend

HEADS = {
    "categorical": spaces.Discrete(5),
    "gaussian": spaces.Box(-1, 1, (3,)),
    "multi-discrete": spaces.MultiDiscrete([2, 4, 3]),
    "mixed": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.MultiBinary(2)]),
}


def spec_of(head, masked=False, features=7, space=None, **options):
    config = Config(**{"hidden": (20, 9), "algo": "ppo-ewma"} | options)
    space = space or spaces.Box(-np.inf, np.inf, (features,))
    return ModelSpec(config, Codecs.of(space, HEADS[head], config), masked)


class Pair:
    """Both backends with the same random weights, far from their gentle starting values."""

    def __init__(self, *arguments, seed=0, **options):
        spec = self.spec = spec_of(*arguments, **options)
        self.codec, self.features = spec.codecs.action, spec.codecs.observation.features
        self.fused, self.torch = self.both = [make_backend(b, spec) for b in ("fused", "torch")]
        self.rng, config = np.random.default_rng(seed), spec.config
        spread = 1 / math.sqrt(max((self.features, *config.hidden, 4)))
        weights = spread * self.normal(self.fused.size)
        proximal = weights + 0.3 * spread * self.normal(self.fused.size)
        mean, scale = self.normal(self.features), np.exp(2 * self.normal(self.features))
        for backend in self.both:
            backend.load_vectors({"weights": weights, "proximal": proximal})
            if config.normalize_obs:
                backend.set_normalizer(mean, scale)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def observations(self, count):
        obs = {"vector": self.normal(count, self.features)}
        if self.spec.masked:
            obs["mask"] = self.rng.random((count, self.codec.logits)) < 0.5
            starts = np.cumsum([0, *self.codec.sizes[:-1]])
            for start, size in zip(starts, self.codec.sizes, strict=True):
                obs["mask"][np.arange(count), start + self.rng.integers(size, size=count)] = True
        return obs

    def memory(self, count):
        size = self.torch.module.memory_size
        return self.normal(count, size) if size else None

    def noise(self, count):
        return self.codec.noise(self.rng, 1, count)[0]

    def minibatch(self, count, extras=(), steps=1, ending=0.2):
        """With memory, `count` sequences in which an episode starts at each step by that chance."""
        total, memory = count * steps, self.memory(count)
        obs = self.observations(total)
        action = self.torch.act(obs, self.noise(total), self.memory(total), 0).action
        rows = {"obs": obs, "action": action}
        rows |= {"advantage": self.normal(total), "target": self.normal(total)}
        if "importance" in extras:
            rows["importance"] = np.exp(self.normal(total))
        if memory is not None:
            rows["first"] = self.rng.random(total) < ending
            if "valid" in extras:
                rows["valid"] = (self.rng.random(total) < 0.8) | (np.arange(total) == 0)
            rows = tree_map(lambda array: array.reshape(count, steps, *array.shape[1:]), rows)
            rows["memory"] = memory
        found, shape = self.torch.infer(rows, "logp", "value"), rows["target"].shape
        rows |= {name: array + 0.4 * self.normal(*shape) for name, array in found.items()}
        if "logp_proximal" in extras:
            rows["logp_proximal"] = found["logp"] + 0.3 * self.normal(*shape)
        if "rare" in extras:
            rows["logp"][::3] -= 200
        if "old_params" in extras:
            moved = rows["obs"] | {"vector": rows["obs"]["vector"][..., ::-1] + 1}
            rows["old_params"] = self.torch.infer(rows | {"obs": moved}, "params")["params"]
        return rows

    def assert_same_gradient(self, rows, objective, floor=0.0):
        """`floor` is the rounding allowed of a tensor whose gradient cancels to almost nothing."""
        found = np.full((2, self.fused.size), np.nan, np.float32)
        (count, sums), (true_count, true_sums) = (
            backend.gradients([backend.place(rows)], objective, [out], [0])[0]
            for backend, out in zip(self.both, found, strict=True)
        )
        assert count == true_count == rows.get("valid", np.ones_like(rows["target"])).sum()
        assert list(sums) == list(true_sums)
        assert sums == pytest.approx(true_sums, rel=3e-5, abs=(1e-6 + floor) * count)
        # Tensor by tensor, so that a small one's error cannot hide behind a large one.
        sizes = {name: p.numel() for name, p in self.torch.module.named_parameters()}
        parts = np.split(found, np.cumsum(list(sizes.values())), axis=1)
        for name, (fused, true) in zip([*sizes, "hooks"], parts, strict=True):
            allowed = 3e-5 * np.abs(true).max(initial=0) + floor * np.abs(found[1]).max()
            assert np.abs(fused - true).max(initial=0) <= allowed, name
        return sums
