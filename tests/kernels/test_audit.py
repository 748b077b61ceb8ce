"""The default backend gives the plain code's result, whatever the user's code does."""

import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from ppo_mpi.kernels.backend import FusedBackend
from tests.support import edits
from tests.support.edits import CHANGES, OF_BUILT_IN, OF_SWITCHED, WRITES, at_step, trained, weights
from tests.support.runs import assert_same_run, heard, rows, summary, wait_for_all


def on_both(change, when=3, options=dict):
    """Holds the default run to torch's. Returns its trainer, and what it said of stepping aside."""
    said, found, size = [], [], {"total_steps": 64 if when < 5 else 96}
    for backend in "auto", "torch":
        with pytest.MonkeyPatch.context() as patch, heard(said.append):
            found.append(
                trained(backend, at_step(when, change, patch), backend=backend, **options() | size)
            )
    np.testing.assert_allclose(*map(weights, found), atol=2e-4)
    for fused, true in zip(rows("auto", "epochs"), rows("torch", "epochs"), strict=True):
        assert fused.pop("phase", None) == true.pop("phase", None)
        assert fused == pytest.approx(true, rel=2e-3, abs=1e-4)
    said = [text for text in said if "goes on in torch" in text]
    assert summary("auto")["backend"] == ("torch" if said else "fused")
    return found[0], said


@pytest.mark.parametrize("name", WRITES)
def test_after_any_way_of_writing_weights_the_kernels_go_on(name):
    assert not on_both(WRITES[name])[1]


@pytest.mark.parametrize("name", CHANGES | OF_BUILT_IN)
def test_after_a_change_to_the_built_in_network_the_kernels_step_aside_and_say_so_once(name):
    assert len(on_both((CHANGES | OF_BUILT_IN)[name])[1]) == 1


@pytest.mark.parametrize("name", [name for name in OF_SWITCHED if name != "train"])
def test_no_step_is_taken_on_the_old_graph_of_a_traced_model(name):
    # After an iteration's last step, so that the next rollout must already be on the new one.
    assert len(on_both(OF_SWITCHED[name], 4, lambda: {"model": edits.Switched})[1]) == 1


def test_a_change_in_the_body_of_a_fitter_loop_holds_from_the_next_step():
    trainer = edits.tiny("looped", model=edits.Switched, **edits.QUICK)
    for epoch, _ in trainer.fitter():
        edits.own(trainer.model).config.deep = epoch >= 1
    trained("called", at_step(2, OF_SWITCHED["config"]), model=edits.Switched)
    assert_same_run("looped", "called")


def clamping(batch, outputs):
    batch["advantage"].clamp_(-0.1, 0.1)
    batch["obs"].zero_()
    return {"clamped": batch["advantage"] * outputs["value"].mul_(0.5)}


def noisy(batch, outputs):
    noise = torch.rand_like(batch["target"]) + np.random.random() + random.random()
    return {"noisy": 0.1 * noise * outputs["value"]}


class Predictor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = edits.new_layer(8, 1)

    def forward(self, batch, outputs):
        return {"predicted": (self.head(outputs["features"])[..., 0] - batch["target"]).square()}


def slope_of_value(batch, outputs):
    (slope,) = torch.autograd.grad(
        outputs["value"].sum(), outputs["features"], create_graph=True, allow_unused=True
    )
    return {"slope": 0 * batch["target"] if slope is None else slope.square().sum(-1)}


LOSSES = None, clamping, noisy, slope_of_value, Predictor
OPTIONS = [
    {},
    {"algo": "ppo-ewma", "weight_decay": 0.3},
    {"env": "Pendulum-v1", "normalize_obs": True, "normalize_reward": True},
    {"optimizer": "torch.optim:SGD"},
    {"recurrent": "gru", "memory_size": 8, "chunk_steps": 4},
    {"algo": "ppg", "phase_iterations": 2, "aux_epochs": 1},
    {"replay_iterations": 2, "staleness": 1},
    {"vector": "compiled"},
]


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_model_loss_and_callback_train_as_on_torch(seed):
    rng = random.Random(seed)
    model, loss = rng.choice([None, edits.Switched]), rng.choice(LOSSES)
    changes = WRITES | CHANGES | (OF_SWITCHED if model else OF_BUILT_IN)
    changes.pop("train", None)  # the backends key their dropout differently when acting

    def options():
        hook = loss() if loss is Predictor else loss
        return OPTIONS[seed % 8] | {"model": model, "extra_loss": hook, "networks": "shared"}

    on_both(rng.choice(list(changes.values())), rng.randint(1, 8), options)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_gradient_penalty_that_allows_unused_inputs_has_its_value(backend):
    def penalty(batch, outputs):
        (slope,) = torch.autograd.grad(
            outputs["value"].mean(),
            trainer.model.value_head.bias,
            create_graph=True,
            allow_unused=True,
        )
        return {
            "penalty": torch.full_like(batch["target"], 0 if slope is None else 3 * slope.item())
        }

    trainer = edits.tiny("run", backend=backend, extra_loss=penalty, **edits.QUICK)
    trainer.fit()
    assert [row["penalty"] for row in rows("run", "epochs")] == pytest.approx([3] * 6)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_what_a_loss_writes_into_its_arguments_stays_its_own(backend):
    def writes(batch, outputs):
        return {"nothing": 0 * clamping(batch, outputs)["clamped"]}

    plain, written = trained("a", backend=backend), trained("b", backend=backend, extra_loss=writes)
    np.testing.assert_allclose(weights(written), weights(plain), atol=1e-5)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("memory", [{}, OPTIONS[4]], ids=["mlp", "gru"])
def test_a_loss_can_differentiate_one_output_by_another(backend, memory):
    options = {"extra_loss": slope_of_value, "networks": "shared", "lr": 0, "total_steps": 32}
    head = trained("run", backend=backend, **options | memory).model.value_head
    assert rows("run", "epochs")[0]["slope"] == pytest.approx(head.weight.square().sum().item())


def halving_gradients(model, patch):
    def halved(self, shares, plan, outs, keys):
        found = gradients(self, shares, plan, outs, keys)
        for out in outs:
            out[: self.size] /= 2
        return found

    gradients = FusedBackend.gradients
    patch.setattr(FusedBackend, "gradients", halved)


def test_a_difference_that_nothing_announces_is_found_by_the_periodic_audit(monkeypatch):
    monkeypatch.setattr("ppo_mpi.learn.learner.AUDIT_EVERY", 2)
    with pytest.MonkeyPatch.context() as patch:
        spoiled = trained("spoiled", at_step(8, halving_gradients, patch), max_grad_norm=None)
    sound = trained("sound", max_grad_norm=None)
    np.testing.assert_allclose(weights(spoiled), weights(sound), atol=1e-4)


@pytest.mark.parametrize("ending", ["total_steps", "max_grad_steps", "stop"])
def test_a_difference_that_nothing_announces_is_told_however_the_run_ends(ending, monkeypatch):
    def spoil(trainer, epoch, step):
        at_step(2, halving_gradients, monkeypatch)(trainer, epoch, step)
        if ending == "stop":
            trainer.stop()

    said, limit = [], {"max_grad_steps": 3} if ending == "max_grad_steps" else {}
    with heard(said.append):
        trained("run", spoil, total_steps=32, **limit)
    assert sum("differs from autograd's" in text for text in said) == 1


class Touchy:
    __dict__ = property(lambda self: self)

    def __getattribute__(self, name):
        raise RuntimeError(name)


def test_the_kernels_run_a_model_whatever_else_it_holds():
    class Holding(torch.nn.Linear):
        def forward(self, x):
            assert self.things
            return super().forward(x)

    def factory(*spaces):
        model, dead = Holding(4, 8), weakref.proxy(set())
        model.things = [Touchy(), dead, torch.eye(2).to_sparse(), dict(sys.modules)]
        return model

    trained("run", lambda *_: None, model=factory, total_steps=32)
    assert summary("run")["backend"] == "fused"


def test_a_run_with_a_callback_and_none_of_the_users_torch_code_never_imports_torch():
    program = (
        "import sys; from tests.support.runs import tiny\n"
        "tiny('run', vector='sync', total_steps=256).fit(lambda trainer, *_: trainer.log(x=1))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def _reshaped(trainer, epoch, step):
    if step == 3:
        CHANGES["added layer"](trainer.model, None)
        trainer.model.trunk.encoder.vector.append(torch.nn.Dropout(0.2))


def _logged_on_last_rank(trainer, epoch, step):
    if step == 1 and trainer.rank == trainer._world.size - 1:
        trainer.model.value_head.register_forward_hook(lambda *call: None)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("callback", [_reshaped, _logged_on_last_rank])
def test_stepping_aside_gives_the_same_bits_on_any_rank_count(callback, comm, shared_path):
    from mpi4py import MPI

    options = {"shards": 4, "env_kwargs": {"max_episode_steps": 5}}
    trained(shared_path / "all", callback, comm=comm, **options)
    if comm.rank == 0:
        trained(shared_path / "one", callback, comm=MPI.COMM_SELF, **options)
    assert wait_for_all(comm)
    assert_same_run(shared_path / "all", shared_path / "one")
