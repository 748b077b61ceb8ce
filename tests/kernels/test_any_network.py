"""Drawn networks, heads, losses, chunk lengths and episode ends, held to autograd."""

import subprocess
import sys
from ctypes import CFUNCTYPE, c_int64

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.compiler import LANES
from ppo_mpi.tasks.backends import make_backend
from tests.support.both_backends import HEADS, Pair, spec_of

# Shrinking a failure builds thousands of networks.
UNSHRUNK = Phase.explicit, Phase.generate
widths = st.lists(st.integers(3, 70), max_size=2).map(tuple)


@st.composite
def networks(draw):
    head = draw(st.sampled_from(list(HEADS)))
    families = ["gaussian", "tanh", "beta"] if head in ("gaussian", "mixed") else ["gaussian"]
    return draw(
        st.fixed_dictionaries(
            {
                "head": st.just(head),
                "masked": st.just(False) if head == "gaussian" else st.booleans(),
                "distribution": st.sampled_from(families),
                "features": st.integers(1, 40),
                "normalize_obs": st.booleans(),
                "hidden": widths,
                "value_hidden": st.none() | widths,
                "activation": st.sampled_from(["tanh", "relu", "elu", "silu", "gelu"]),
                "layer_norm": st.booleans(),
                "networks": st.sampled_from(["dual", "shared", "detached"]),
                "recurrent": st.sampled_from([None, "gru", "lstm"]),
                "memory_size": st.integers(1, 35),
                "algo": st.sampled_from(["ppo-ewma", "ppg-ewma"]),
                "seed": st.integers(0, 1000),
            }
        )
    )


objectives = st.builds(
    lambda **given: Config(**given),
    clip=st.sampled_from([0.2, 1.5]),
    value_clip=st.sampled_from([None, 0.3]),
    ent_coef=st.sampled_from([0.3, 0.0]),
    kl_coef=st.sampled_from([0.7, 0.0]),
    algo=st.sampled_from(["ppo", "ppo-ewma"]),
)
extras = st.sets(st.sampled_from(["importance", "valid", "logp_proximal"]))
RECURRENT = {"head": "mixed", "masked": True, "algo": "ppg-ewma", "memory_size": 17}


@settings(max_examples=40, phases=UNSHRUNK)
@given(networks(), objectives, extras, st.integers(1, 150), st.integers(1, 40), st.floats(0, 1))
@example(RECURRENT | {"recurrent": "lstm"}, Config(), {"valid"}, 5 * 130, 130, 0.01)
@example(RECURRENT | {"recurrent": "gru"}, Config(), {"valid"}, 5 * 130, 130, 0.01)
def test_gradients_and_actions_equal_autograd(network, objective, extras, count, steps, ending):
    pair = Pair(**network)
    steps = steps if pair.spec.config.recurrent else 1
    rows = pair.minibatch(-(-count // steps), {*extras, "old_params"}, steps, ending)
    of_policy_phase = {name: field for name, field in rows.items() if name != "old_params"}
    pair.assert_same_gradient(of_policy_phase, objective, floor=2e-6)
    if pair.spec.config.has_auxiliary_phase:
        pair.assert_same_gradient(rows, Config(value_clip=0.1, clone_coef=0.6), floor=2e-6)
        params = [backend.infer(rows, "params")["params"] for backend in pair.both]
        np.testing.assert_allclose(*params, rtol=1e-4, atol=1e-4)

    obs, memory = pair.observations(9), pair.memory(9)
    # Beta's draws come from different generators.
    noise = None if pair.spec.config.distribution == "beta" else pair.noise(9)
    for fused, true in zip(*(b.act(obs, noise, memory, 0) for b in pair.both), strict=True):
        assert fused is true or fused == pytest.approx(true, rel=1e-4, abs=1e-4)


@settings(max_examples=25, phases=UNSHRUNK)
@given(networks(), st.lists(st.integers(0, 70), min_size=2, max_size=5), st.integers(1, 20))
def test_neighbours_change_no_bit_of_a_share_or_of_a_row(network, counts, steps):
    pair, objective = Pair(**network), Config(ent_coef=0.1, algo="ppo-ewma")
    fused, steps = pair.fused, steps if pair.spec.config.recurrent else 1
    shares = []
    for index, count in enumerate(counts):
        share = pair.minibatch(count // steps + 1, ["valid"] * (index % 2), steps)
        shares.append(tree_map(lambda array: array[1:], share))
    together, alone = np.full((2, len(shares), fused.size + 4), 7, np.float32)
    found = fused.gradients(shares, objective, list(together), [0] * len(shares))
    each = zip(shares, alone, strict=True)
    assert found == [fused.gradients([share], objective, [out], [0])[0] for share, out in each]
    np.testing.assert_array_equal(together, alone)
    assert (together[:, fused.size :] == 7).all()

    given, order = (
        (pair.observations(70), pair.noise(70), pair.memory(70)),
        pair.rng.permutation(70),
    )
    whole = fused.act(*given, 0)
    for some in order, order[:1], order[:11]:
        part = fused.act(*tree_map(lambda array: array[some], given), 1)  # noqa: B023
        np.testing.assert_equal(tuple(part), tree_map(lambda a: a[some], tuple(whole)))  # noqa: B023


@pytest.mark.parametrize("options", [{}, {"recurrent": "lstm", "distribution": "beta"}], ids=str)
def test_a_call_by_address_acts_with_the_same_bits(options):
    pair = Pair("mixed", masked=True, **options)
    obs, noise, memory = pair.observations(70), pair.noise(70), pair.memory(70)
    expected = pair.fused.act(obs, noise, memory, 0)
    out = [np.empty_like(array) for array in expected[:3]]
    function, model = pair.fused.native_act()
    given = [0 if a is None else a.ctypes.data for a in (obs["vector"], obs["mask"], noise, memory)]
    CFUNCTYPE(None, *[c_int64] * 10)(function)(model, *given, 5, 70, *(a.ctypes.data for a in out))
    np.testing.assert_equal([*out, memory], list(expected))


def test_an_array_of_the_wrong_size_or_order_is_refused_and_not_read():
    pair = Pair("gaussian")
    obs, noise = pair.observations(5), pair.noise(5)
    with pytest.raises(ValueError, match=r"float64 \(5, 3\) as noise"):
        pair.fused.act(obs, noise.astype(np.float64), None, 0)
    with pytest.raises(ValueError, match="contiguous"):
        pair.fused.act(obs, np.asfortranarray(noise), None, 0)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_only_the_value_network_reads_the_critics_columns(recurrent):
    space = spaces.Dict({"hidden": spaces.Box(-1, 1, (9,)), "seen": spaces.Box(-1, 1, (5,))})
    pair = Pair("mixed", space=space, critic_keys=("hidden",), recurrent=recurrent)
    pair.assert_same_gradient(pair.minibatch(40), Config(algo="ppo-ewma"))


@pytest.mark.parametrize(("alpha", "beta"), [(-30, -30), (-30, 4), (0.5, 2), (300, 40)])
def test_beta_draws_follow_its_distribution(alpha, beta):
    pair, count = Pair("gaussian", distribution="beta", hidden=()), 20_000
    head = {"policy_head.weight": 0, "policy_head.bias": [alpha] * 3 + [beta] * 3}
    pair.fused.load_tensors(pair.fused.tensors() | head)
    drawn = pair.fused.act(pair.observations(count), pair.noise(count), None, 0).action
    concentrations = 1 + np.logaddexp(0, [alpha, beta])
    true = np.sort(2 * pair.rng.beta(*concentrations, 10 * count) - 1)
    # Kolmogorov and Smirnov's distance, which passes 0.01 by chance once in 10,000 times.
    below = np.searchsorted(true, np.sort(drawn.ravel())) / len(true)
    assert np.abs(below - np.linspace(0, 1, drawn.size)).max() < 0.01
    assert np.abs(np.corrcoef(drawn.T) - np.eye(3)).max() < 0.03


@pytest.mark.parametrize("options", [{}, RECURRENT | {"recurrent": "lstm", "layer_norm": True}])
def test_a_seed_starts_from_the_same_weights_on_either_backend(options):
    spec = spec_of(**{"head": "mixed"} | options)
    fused, true = (make_backend(name, spec) for name in ("fused", "torch"))
    assert list(fused.tensors()) == list(true.tensors())
    np.testing.assert_array_equal(fused.vectors()["weights"], true.vectors()["weights"])
    for name, weight in true.module.named_parameters():
        if weight.ndim == 2:
            values = torch.linalg.svdvals(weight.detach())
            assert values.min() == pytest.approx(float(values.max()), rel=1e-4), name


# Compiling every kernel again takes half a minute, so each width gets only some of the layers.
FEW_KERNELS = {
    4: {"head": "gaussian", "masked": False, "activation": "relu", "recurrent": "gru"},
    8: {"head": "gaussian", "masked": False, "activation": "relu", "recurrent": "lstm"},
    16: {"head": "multi-discrete", "masked": True, "activation": "tanh", "recurrent": "lstm"},
}


def check_with_few_kernels():
    @settings(max_examples=20, phases=UNSHRUNK)
    @given(networks(), objectives, extras, st.integers(1, 9), st.integers(1, 40), st.floats(0, 1))
    def check(network, objective, extras, count, steps, ending):
        pair = Pair(**network | FEW_KERNELS[LANES] | {"distribution": "gaussian", "algo": "ppo"})
        pair.assert_same_gradient(pair.minibatch(count, extras, steps, ending), objective, 2e-6)

    check()


@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {LANES}))
def test_the_same_holds_with_other_vector_widths(lanes):
    """LLVM splits a vector that is wider than the CPU's, so any CPU can run any width."""
    program = (
        f"from ppo_mpi.kernels import compiler; compiler.LANES = {lanes}\n"
        "import tests.conftest\n"
        "from tests.kernels.test_any_network import check_with_few_kernels\n"
        "check_with_few_kernels()\n"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
