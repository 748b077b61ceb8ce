from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi import UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.nets.codecs import ActionCodec, Codecs, ObservationCodec
from ppo_mpi.nets.layers import steps_at_once
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.torch_backend import TorchBackend
from tests.support.puzzles import Spot
from tests.support.runs import tiny


def spec_for(shape, **options):
    seen = ObservationCodec(spaces.Box(0, 255, shape, np.uint8))
    return ModelSpec(Config(**options), Codecs(seen, ActionCodec(spaces.Discrete(6))))


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ((4, 84, 84), 8_224 + 32_832 + 36_928 + 3_137 * 512 + 513 * 7),
        ((64, 64, 3), 448 + 4 * 2_320 + 4_640 + 9 * 9_248 + 2_049 * 256 + 257 * 7),
    ],
    ids=["nature", "impala"],
)
def test_the_encoder_is_picked_from_the_size_of_the_image(shape, weights):
    assert TorchBackend(spec_for(shape)).size == weights


def test_the_nature_encoder_is_refused_for_a_small_image():
    with pytest.raises(UsageError, match=r"36 pixels.*impala"):
        tiny("run", env=partial(Spot, 12), encoder="nature").fit()


def test_bfloat16_gives_the_float32_value_to_two_digits():
    obs = {"image0": np.random.default_rng(0).integers(256, size=(8, 10, 18, 3), dtype=np.uint8)}
    exact, rough = (
        TorchBackend(spec_for((10, 18, 3), precision=name)).act(obs, None, None, 0).value
        for name in ("fp32", "bf16")
    )
    assert 0 < abs(exact - rough).max() < 0.03 * abs(exact).max()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="it reads Linux's CPU flags")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_bfloat16_earns_a_warning_only_where_the_cpu_must_emulate_it(precision, capsys):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    lacks = "sse2" in flags and not flags & {"avx512_bf16", "amx_bf16"}
    tiny("run", precision=precision, backend="torch").fit()
    assert capsys.readouterr().err.count("precision='fp32'") == (lacks and precision == "bf16")


def test_a_share_that_takes_several_passes_has_the_sum_of_its_rows_gradients():
    spec, count = spec_for((128, 128, 1), encoder="impala"), 9
    assert steps_at_once(spec) < count
    torch.manual_seed(0)
    rows = {name: torch.randn(count) for name in ("value", "advantage", "target")}
    rows |= {"logp": torch.full((count,), -1.8), "action": torch.ones(count, 1)}
    rows["obs"] = {"image0": torch.randint(256, (count, 128, 128, 1), dtype=torch.uint8)}
    backend = TorchBackend(spec)
    summed = np.zeros(backend.size, np.float32)
    weight, _ = backend.gradient(rows, Config(clip=1e9), summed, 0)

    found = backend.module.assess(rows)
    policy = -(found["logp"] - rows["logp"]).exp() * rows["advantage"]
    loss = (policy + 0.5 * (found["value"] - rows["target"]) ** 2).sum()
    parts = torch.autograd.grad(loss, list(backend.module.parameters()), allow_unused=True)
    expected = torch.cat([part.flatten() for part in parts if part is not None]).numpy()
    assert weight == count
    assert np.linalg.norm(summed - expected) < 1e-3 * np.linalg.norm(expected)
