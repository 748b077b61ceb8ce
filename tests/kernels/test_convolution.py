"""The small encoder: held to torch's own convolution, and its kernels to autograd."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi.config.options import Config
from tests.support.both_backends import Pair

SMALL = {"encoder": "small", "small_images": True}


def box(*shape, high=1, dtype=np.float32):
    return spaces.Box(0, high, shape, dtype)


SPACES = {
    "channels last": box(10, 9, 4),
    "channels first": box(3, 8, 11, high=255, dtype=np.uint8),
    "no channels": box(8, 8, high=7, dtype=np.uint8),
    "narrower than a patch": box(2, 2, 5),
    "between vectors": spaces.Dict(a=box(3), b=box(5, 5, 2), c=spaces.Discrete(4), d=box(4, 4, 1)),
}


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize(
    "options", [{}, {"networks": "dual", "recurrent": "gru", "memory_size": 5}]
)
def test_the_kernels_equal_autograd_and_keep_shares_apart(name, options):
    pair, objective = Pair("mixed", space=SPACES[name], **SMALL, **options), Config(ent_coef=0.1)
    assert pair.spec.torsos["trunk"].convolved
    shares = [pair.minibatch(count, steps=3 if options else 1) for count in (5, 19, 70)]
    for share in shares:
        pair.assert_same_gradient(share, objective, floor=2e-6)
    together, alone = np.zeros((2, 3, pair.fused.size), np.float32)
    pair.fused.gradients(shares, objective, list(together), [0] * 3)
    for share, out in zip(shares, alone, strict=True):
        pair.fused.gradients([share], objective, [out], [0])
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize(
    ("name", "axes", "high"),
    [("channels last", (0, 3, 1, 2), 1), ("channels first", range(4), 255)],
)
def test_it_is_a_convolution_of_pixels_over_their_bound(name, axes, high):
    pair = Pair("categorical", space=SPACES[name], hidden=(), **SMALL)
    pixels = pair.rng.integers(high + 1, size=(6, *SPACES[name].shape))
    obs = pair.spec.codecs.observation.encode_each(list(pixels))
    tensors = pair.fused.tensors()
    weight, bias = (tensors[f"trunk.encoder.convolutions.0.{part}"] for part in ("weight", "bias"))
    true = torch.conv2d(
        torch.tensor(pixels / high, dtype=torch.float32).permute(*axes),
        torch.tensor(weight).view(16, -1, 3, 3),
        torch.tensor(bias),
    )
    found = pair.fused.infer({"obs": obs}, "features")["features"]
    np.testing.assert_allclose(found, true.relu().permute(0, 2, 3, 1).flatten(1), atol=1e-5)


def test_the_policy_does_not_see_an_image_that_is_the_critics():
    space = spaces.Dict(own=box(4, 4, 2), whole=box(6, 6, 2))
    pair = Pair("categorical", space=space, critic_keys=("whole",), **SMALL)
    pair.assert_same_gradient(pair.minibatch(20), Config(), floor=2e-6)
    obs = pair.observations(5)
    other = {"vector": obs["vector"] + (np.arange(pair.features) >= 32).astype(np.float32)}
    before, after = (pair.fused.infer({"obs": o}, "params", "value") for o in (obs, other))
    np.testing.assert_array_equal(before["params"], after["params"])
    assert (before["value"] != after["value"]).all()
