"""A user's model, loss or optimiser gets autograd's gradient on the kernels, or goes to torch."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from ppo_mpi import UsageError, load_policy
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.layers import LAYERS
from ppo_mpi.tasks.backends import choose_backend
from tests.support.both_backends import Pair, spec_of
from tests.support.runs import rows, summary, tiny


class Net(nn.Module):
    """Layers a: 7 → 10, and b, c: 10 → 10, put together by `function(self, x)`."""

    def __init__(self, function, prepare=None):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(7, 10), nn.Linear(10, 10), nn.Linear(10, 10, bias=False)
        self.norm, self.function = nn.LayerNorm(10, eps=0.1), function
        if prepare:
            prepare(self)

    def forward(self, x):
        return self.function(self, x)


def factory(function=lambda n, x: n.b(n.a(x).tanh()), prepare=None):
    return lambda observation_space, action_space: Net(function, prepare)


def layers(*makers):
    return lambda *both: nn.Sequential(nn.Linear(7, 10), *(make() for make in makers))


class Gated(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).relu()


class Doubled(nn.Tanh):
    def forward(self, x):
        return 2 * super().forward(x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def residual(n, x):
    x = n.a(x)
    y = n.c(functional.gelu(n.b(n.norm(x))))
    y += x
    return sum([y, functional.silu(y), x.detach()])


def through_a_view(n, x):
    x = n.a(x)
    x[:, :3].relu_()
    return x


def counting(n, x):
    n.calls = getattr(n, "calls", 0) + 1
    return n.a(x)


KEPT = [None]


def keeping(n, x):
    KEPT[0] = n.a(x)
    return KEPT[0].tanh()


def in_pairs(n, x):
    return n.norm(n.a(x)[:, None])[:, 0]


FUSED = {
    "modules": layers(nn.ELU, nn.Dropout, nn.Flatten, lambda: nn.ReLU(True), nn.Identity),
    "plain norm": layers(lambda: nn.LayerNorm(10, elementwise_affine=False), nn.SiLU),
    "residual": factory(residual),
    "subclass": layers(lambda: Gated(10, 10)),
    "tied": factory(
        lambda n, x: n.c(n.b(n.b(n.a(x)).tanh())), lambda n: setattr(n.c, "weight", n.b.weight)
    ),
    "joined": factory(lambda n, x: torch.cat([x[:, 2:4], *n.a(x).chunk(2, 1)[::-1]], -1)),
    "own heads": factory(lambda n, x: (n.b(n.a(x))[:, 1:10].tanh(), n.a(x)[:, 0])),
}
ON_TORCH = {
    r"layer 1 \(BatchNorm1d\) calls batch_norm": layers(lambda: nn.BatchNorm1d(10)),
    r"layer 1 \(Doubled\) calls mul": layers(Doubled),
    r"layer 1 \(ELU\) calls elu with alpha=2": layers(lambda: nn.ELU(2)),
    "approximate=tanh": layers(lambda: nn.GELU("tanh")),
    r"layer b \(Linear\) calls linear with a weight that is frozen": factory(
        prepare=lambda n: n.b.bias.requires_grad_(False)
    ),
    r"layer a \(Linear\) has a hook": factory(
        prepare=lambda n: n.a.register_forward_hook(lambda *_: None)
    ),
    r"layer b \(Linear\) has a hook": factory(
        prepare=lambda n: n.b.weight.register_hook(lambda gradient: 2 * gradient)
    ),
    "calls weight_norm": factory(prepare=lambda n: nn.utils.parametrizations.weight_norm(n.b)),
    "a gradient or a precision of its own": factory(lambda n, x: Reversed.apply(n.a(x))),
    "dropout in training mode": factory(lambda n, x: functional.dropout(n.a(x), 1e-9)),
    "calls sum": factory(lambda n, x: n.a(x) if x.sum() < 1e9 else x),
    "calls getitem in another form": factory(lambda n, x: n.a(x)[:, ::2]),
    "on a tensor of 3 axes": factory(in_pairs),
    "no traced function made": factory(through_a_view),
    "a batch of 1 raises IndexError": factory(lambda n, x: n.a(x[:, [0][len(x) % 2] :])),
    "another path": factory(lambda n, x: n.a(x) if len(x) < 100 else n.a(x).tanh()),
    "draws random numbers": factory(lambda n, x: n.a(x) if random.random() < 2 else x),
    "Net changes its attributes": factory(counting),
    "keeps a tensor": factory(keeping),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_model_of_known_layers_is_fused_and_gets_autograds_gradient(name):
    others = {"algo": "ppg"} if name == "own heads" else {"recurrent": "gru"}
    for options in {}, others | {"networks": "dual"}:
        head = "multi-discrete" if name == "own heads" else "mixed"
        pair = Pair(head, masked=True, model=FUSED[name], normalize_obs=True, **options)
        assert choose_backend(pair.spec)[0] == "fused"
        objective = Config(ent_coef=0.1, algo=pair.spec.config.algo)
        pair.assert_same_gradient(pair.minibatch(70), objective, floor=1e-6)
        assert list(pair.fused.tensors()) == list(pair.torch.tensors())


def test_the_leaves_of_a_nested_observation_are_traced():
    space = spaces.Dict({"grid": spaces.Box(0, 1, (2, 2)), "kind": spaces.Discrete(3)})
    model = factory(lambda n, x: n.a(torch.cat([x["kind"], x["grid"].flatten(1)], 1)))
    pair = Pair("mixed", space=space, model=model)
    pair.assert_same_gradient(pair.minibatch(20), Config())


@pytest.mark.parametrize("words", ON_TORCH)
def test_a_model_that_only_looks_like_one_goes_to_torch_with_the_reason(words):
    assert choose_backend(spec_of("mixed", model=ON_TORCH[words]))[0] == "torch"
    with pytest.raises(UsageError, match=words):
        choose_backend(spec_of("mixed", model=ON_TORCH[words], backend="fused"))


def test_a_wrong_kernel_is_caught_by_the_check_against_autograd(monkeypatch):
    monkeypatch.setitem(LAYERS, "gelu", LAYERS["silu"])
    name, reason = choose_backend(spec_of("mixed", model=layers(nn.GELU)))
    assert name == "torch"
    assert "network.0.weight differs from autograd's" in reason


class Reads(nn.Module):
    """A loss with weights of its own, that reads every output."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, batch, outputs):
        legal = outputs["params"].clamp(min=-9)
        return {
            "wide": self.scale[0] * outputs["features"].sin().mean(-1) + legal.cos().sum(-1),
            "narrow": (outputs["value"] * outputs["entropy"] - batch["obs"][..., 0]).square(),
            "auxiliary": self.scale[2] * outputs["auxiliary_value"],
        }


def weighted(batch, outputs):
    return -batch["advantage"] * (outputs["logp"] - batch["logp_proximal"]).tanh() / batch["clip"]


@pytest.mark.parametrize(
    "options",
    [
        {"distribution": "tanh"},
        {"recurrent": "lstm", "networks": "detached", "distribution": "beta"},
        {"model": FUSED["residual"], "networks": "shared", "policy_loss": None},
    ],
    ids=["dual", "lstm", "traced"],
)
def test_a_users_loss_on_the_kernels_gets_autograds_gradient(options):
    hooks = {"extra_loss": Reads(), "policy_loss": weighted}
    pair = Pair("mixed", masked=True, algo="ppg-ewma", normalize_obs=True, **hooks | options)
    minibatch = pair.minibatch(30, ["importance", "valid"], 4 if "recurrent" in options else 1)
    assert choose_backend(pair.spec)[0] == "fused"
    pair.assert_same_gradient(minibatch, Config(kl_coef=0.5, algo="ppo-ewma"), floor=1e-6)
    assert pair.fused.is_compiled


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_loss_that_reads_the_weights_trains_alike_on_both_backends(differentiates):
    def penalty(batch, outputs):
        parts = list(trainer.model.value_trunk.parameters())
        if differentiates:
            parts = torch.autograd.grad(outputs["value"].mean(), parts, create_graph=True)
        return {"penalty": sum(part.square().sum() for part in parts).expand(len(batch["target"]))}

    for backend in "fused", "torch":
        trainer = tiny(backend, backend=backend, extra_loss=penalty, lr=0.01, total_steps=128)
        trainer.fit()
    fused, true = ([row["penalty"] for row in rows(run, "epochs")] for run in ("fused", "torch"))
    assert fused == pytest.approx(true, rel=1e-4)
    assert fused[1] < fused[0]


def test_a_users_optimiser_trains_alike_on_both_backends():
    for backend in "auto", "torch":
        tiny(backend, backend=backend, optimizer="torch.optim:SGD", lr=0.1, algo="ppo-ewma").fit()
    assert summary("auto")["backend"] == "fused"
    for fused, true in zip(rows("auto", "epochs"), rows("torch", "epochs"), strict=True):
        assert fused == pytest.approx(true, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("first", "second"), [("fused", "torch"), ("torch", "fused")])
def test_a_run_of_one_backend_resumes_and_loads_on_the_other(first, second):
    options = {"env": "Pendulum-v1", "recurrent": "lstm", "layer_norm": True, "activation": "silu"}
    options |= {"value_hidden": (5, 6), "algo": "ppg", "phase_iterations": 1, "aux_epochs": 1}
    tiny("whole", backend=first, total_steps=256, **options).fit()
    tiny("parts", backend=first, total_steps=128, **options).fit()
    assert tiny("parts", resume="parts", backend=second, total_steps=256).fit()["backend"] == second
    whole, parts = (load_policy(run).module.state_dict() for run in ("whole", "parts"))
    for name, tensor in whole.items():
        np.testing.assert_allclose(parts[name], tensor, atol=2e-5, err_msg=name)
