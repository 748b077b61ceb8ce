"""`trainer.model` and `trainer.save_policy` before `fit`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from safetensors.numpy import load_file
from torch import nn
from torch.nn.utils import prune

from ppo_mpi import Trainer, UsageError
from tests.support.faulty import Drift
from tests.support.games import Nim
from tests.support.jobs import OPEN_MPI
from tests.support.puzzles import Count, Spot
from tests.support.runs import (
    assert_same_on_one_rank,
    assert_same_run,
    rows,
    summary,
    tiny,
)
from tests.support.shipping import Threshold, linear_model

SHORT = {"total_steps": 256}
RECIPE = {"normalize_obs": True, "unit_free": True, "optimizer": "soap"}


class Counted(torch.optim.SGD):
    """Its step size falls with a count that it keeps in its groups, as some optimisers do."""

    def __init__(self, named):
        super().__init__([parameter for _, parameter in named])

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] *= 100 / group["count"]
        super().step()


def weights(run):
    return load_file(Path(run, "policy.safetensors"))


def edit(model):
    with torch.no_grad():
        model.policy_head.weight.mul_(30)
    model.value_head.requires_grad_(False)
    prune.l1_unstructured(model.trunk.encoder.vector[0], "weight", 0.5)


@pytest.mark.parametrize(
    "options",
    [
        RECIPE,
        {"recurrent": "gru", "memory_size": 4, "chunk_steps": 4, "algo": "ppo-ewma"},
        {"model": linear_model, "optimizer": Counted},
        {"env": Spot, "backend": "torch", "num_envs": 2, "total_steps": 64},
        {"env": Nim, "policies": "separate", "self_play": 0.5},
    ],
    ids=["recipe", "recurrent", "own", "images", "game"],
)
def test_looking_changes_no_bit_of_a_run_or_of_its_resume(options):
    options = SHORT | options
    tiny("plain", **options).fit()
    for place in {"out": "seen"}, {"out": None, "resume": "seen"}:
        trainer = tiny(**place, **options)
        trainer.save_policy("before.safetensors")
        assert trainer.model
        if "resume" in place:
            np.testing.assert_equal(load_file("before.safetensors"), weights("seen"))
        trainer.fit(lambda trainer, epoch, _: epoch == 1 and trainer.stop())
    assert_same_run("plain", "seen")
    assert summary("seen")["backend"] == summary("plain")["backend"]


def test_looking_changes_nothing_in_a_built_vector_environment():
    for out in "plain", "seen":
        trainer = tiny(out, env=SyncVectorEnv([Drift] * 8), **SHORT)
        assert out == "plain" or trainer.model
        trainer.fit()
    assert_same_run("plain", "seen")


def test_looking_leaves_no_folder_and_no_open_environment_and_draws_no_number():
    made, closed = [], []

    class Noted(Count):
        def __init__(self):
            super().__init__()
            made.append(self)

        def close(self):
            closed.append(self)

    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    trainer = tiny(None, env=Noted)
    assert trainer.model is trainer.model
    assert made
    assert set(made) == set(closed)
    assert (trainer.out, list(Path().iterdir())) == (None, [])
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_clone_keeps_its_score_and_trains_as_a_warm_start_from_it_does(backend):
    options = RECIPE | {"env": Threshold, "env_kwargs": {"lengths": (10,)}, "backend": backend}
    observations = np.random.default_rng(0).normal([100, -5], [20, 0.1], (256, 2))
    trainer = tiny("run", **options, **SHORT)
    model = trainer.model
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        adam.zero_grad()
        (-model.log_prob(observations, observations[:, 0] > 100).mean()).backward()
        adam.step()
    trainer.save_policy("clone.safetensors")
    assert trainer.fit()["backend"] == backend
    assert min(row["episode_return"] for row in rows("run", "metrics")) > 9.5  # chance gets 5
    np.testing.assert_allclose(weights("run")["obs_mean"], observations.mean(0), rtol=1e-5)
    tiny("warm", warm_start="clone.safetensors", **options, **SHORT).fit()
    assert rows("run", "epochs") == rows("warm", "epochs")
    # The model that the user held is the one that was trained.
    np.testing.assert_equal({k: t.numpy() for k, t in model.state_dict().items()}, weights("run"))


def test_self_play_begins_against_the_edited_policy():
    options = SHORT | {"env": Nim, "self_play": 1.0}
    trainer = tiny("run", **options)
    trainer.model.policy_head.weight.data *= 300
    trainer.save_policy("edited.safetensors")
    trainer.fit()
    tiny("warm", warm_start="edited.safetensors", **options).fit()
    assert rows("run", "epochs") == rows("warm", "epochs")


def test_the_normaliser_is_fixed_if_it_was_set_or_fitted_to_and_otherwise_learns():
    def mean_and_scale(out, change, **options):
        trainer = tiny(out, env=Threshold, total_steps=128, **RECIPE | options)
        with torch.no_grad():
            change(trainer.model)
        trainer.fit()
        return [weights(out)[name].tolist() for name in ("obs_mean", "obs_scale")]

    assert mean_and_scale("a", lambda m: m.policy_head.weight.neg_()) == [[0, 0], [1, 1]]
    learned = mean_and_scale("b", lambda m: m.policy_head.bias.add_(1))
    np.testing.assert_allclose(learned, [[100, -5], [1 / 20, 10]], rtol=0.2)
    scale = torch.tensor([0.25, 0])
    for unit_free in True, False:
        options = {"warm_start": "b"} if unit_free else {"unit_free": False}
        found = mean_and_scale(f"c{unit_free}", lambda m: m.obs_scale.copy_(scale), **options)
        assert found == [learned[0] if unit_free else [0, 0], [0.25, 0]]


def test_edits_hold_and_survive_a_resume_even_after_a_failure_in_the_first_iteration():
    whole, failing = (tiny(out, snapshots=False, **SHORT) for out in ("whole", "failed"))
    for trainer in whole, failing:
        edit(trainer.model)
    frozen = whole.model.value_head.weight.detach().numpy().copy()
    whole.fit()
    np.testing.assert_equal(weights("whole")["value_head.weight"], frozen)
    assert (weights("whole")["trunk.encoder.vector.0.weight"] == 0).mean() == 0.5
    with pytest.raises(ZeroDivisionError):
        failing.fit(lambda *_: 1 / 0)
    Trainer(resume="failed").fit()
    assert_same_run("whole", "failed")


def test_an_edit_before_a_resume_is_trained_from_and_code_counts_too():
    tiny("run", total_steps=128).fit()
    calls, trainer = [], tiny(None, resume="run", lr=0, **SHORT)
    trainer.model.policy_head = head = nn.Linear(16, 2)
    head.register_forward_hook(lambda *_: calls.append(1))
    wanted = head.weight.detach().numpy().copy()
    assert trainer.fit()["backend"] == "torch"
    assert calls
    np.testing.assert_equal(weights("run")["policy_head.weight"], wanted)


def test_the_callers_edits_reach_its_ranks(monkeypatch):
    for name in (name for name in OPEN_MPI if "ROOT" in name):
        monkeypatch.setenv(name, "1")
    for out, ranks in ("one", None), ("two", 2):
        trainer = tiny(out, ranks=ranks, **RECIPE, **SHORT)
        edit(trainer.model)
        trainer.fit()
    assert_same_run("one", "two")
    np.testing.assert_equal(
        trainer.model.policy_head.bias.tolist(), weights("two")["policy_head.bias"]
    )


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("who", ["rank 0 edits", "all edit", "rank 1 looks"])
def test_ranks_train_from_rank_0s_model_whoever_has_looked(comm, shared_path, who):
    def train(out, comm):
        trainer = tiny(out, comm=comm, **RECIPE, **SHORT)
        if who == "all edit" or (who == "rank 0 edits" and comm.rank == 0):
            edit(trainer.model)
            trainer.model.policy_head.weight.data += comm.rank
        elif who == "rank 1 looks" and comm.rank == 1:
            assert trainer.model
        trainer.fit()

    assert_same_on_one_rank(comm, shared_path, train)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_an_edit_that_cannot_reach_all_ranks_is_refused_on_all(comm, shared_path):
    for rank, change, name in (
        (0, lambda m: m.policy_head.register_forward_hook(lambda *_: None), "policy_head,"),
        (0, lambda m: m.add_module("more", nn.Linear(1, 1)), "more,"),
        (2, lambda m: m.policy_head.bias.data.add_(1), "policy_head.bias,"),
    ):
        trainer = tiny(shared_path / "run")
        if comm.rank == rank:
            change(trainer.model)
        with pytest.raises(UsageError, match=f"models differ in {name}"):
            trainer.fit()
    assert not (shared_path / "run").exists()
