import re
import runpy
import sys
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

from ppo_mpi import Trainer
from tests.support.generalisation import check_generalisation
from tests.support.jobs import ROOT, python
from tests.support.runs import assert_same_run, rows, summary, wait_for_all

# The tests of text, sweeps and games run their own.
ELSEWHERE = "text_", "sweep_", "connect_four"
EXAMPLES = sorted(p.stem for p in ROOT.glob("examples/*.py") if not p.stem.startswith(ELSEWHERE))
RANKS = {"own_loop": 2}
# The least that an example's output must last give for each word. Chance returns 22 on CartPole,
# −1,200 on Pendulum and −200 on MountainCar.
FLOORS = {
    "batch_size_rule": {"batch_size": 64, "return": 60},
    "behaviour_cloning": {"return": 300},
    "beta_policy": {"return": -900},
    "compiled_env": {"return": 0.5},
    "curiosity": {"novelty": 0.1, "return": -195},
    "lagrangian": {"multiplier": 0.05, "return": 400},
    "two_value_heads": {"return": 0.9},
    "generalisation": {"train": 19, "test": 9, "gap": 4},
    "muon": {"return": 60},
    "surrogate": {"clip": 0.1, "return": 60},
    "curriculum": {"level": 12, "success": 0.8},
    "network_and_loss": {"loss_features": 1e-5, "return": 40},
    "optuna_search": {"pruned": 1, "return": 40},
    "own_loop": {"return": 50},
}


@pytest.fixture
def run_script(capfd, recwarn, monkeypatch):
    """In this process, unless on ranks: most examples take longer to import than to train."""

    def run(path, ranks):
        if ranks:
            result = python(path, ranks=ranks)
            assert result.returncode == 0, result.stderr
            return result.stdout, result.stderr
        monkeypatch.setattr(sys, "argv", [str(path)])
        runpy.run_path(str(path), run_name="__main__")
        hidden = (DeprecationWarning, ResourceWarning)  # as Python hides a library's
        assert not [str(one) for one in recwarn if not issubclass(one.category, hidden)]
        return capfd.readouterr()

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_does_what_it_says(name, run_script):
    printed, errors = run_script(ROOT / "examples" / f"{name}.py", RANKS.get(name))
    assert printed
    # A search also tries step sizes that are too small to learn with.
    expected = ("Compiling the ", *["warning: The run shows no progress"] * ("search" in name))
    assert not [line for line in errors.splitlines() if not line.startswith(expected)]
    for word, floor in FLOORS.get(name, {}).items():
        assert float(re.findall(rf"{word} (-?[\d.]+)", printed)[-1]) >= floor, printed
    if name == "curiosity":  # each step costs 1, whatever the novelty adds
        (last,) = (rows(run, "metrics")[-1] for run in Path("runs").iterdir())
        assert last["episode_return"] == -last["episode_length"]
    if name == "generalisation":
        check_generalisation(*Path("runs").iterdir())
    if name in ("lagrangian", "two_value_heads"):
        (run,) = Path("runs").iterdir()
        assert summary(run)["backend"] == "fused"
    if name == "lagrangian":
        assert 0.9 * 0.2 < late_mean(run, "mean_cost") < 1.1 * 0.2


def names_in(example):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{example}.py")))


def late_mean(run, column):
    """Over the last third of the run."""
    values = [row[column] for row in rows(run, "metrics")]
    return fmean(values[-len(values) // 3 :])


def test_the_default_recipe_breaks_the_speed_limit():
    def speeding(rollout):  # so little that it is only logged
        return {"speeding": 1e-20 * (rollout["info"]["x_velocity"] > 1)}

    options = {"info_keys": "x_velocity", "extra_reward": speeding, "total_steps": 56_000}
    Trainer("HalfCheetah-v5", out="run", **options).fit()
    assert late_mean("run", "speeding") > 2 * 0.2 * 1e-20


@pytest.mark.mpi(min_size=3, max_size=3)
def test_the_multiplier_is_the_same_on_all_ranks_and_survives_a_resume(comm, shared_path):
    from mpi4py import MPI

    example, small = names_in("lagrangian"), {"num_envs": 4, "rollout_steps": 64, "quiet": True}
    small |= {"total_steps": 1536, "batch_size": 64, "epochs": 2}
    first = example.constrained(out=shared_path / "parts", **small)
    first.fitter = partial(first.fitter, lambda trainer, epoch, _: epoch == 6 and trainer.stop())
    example.fit(first, budget=0)
    assert first.env_steps == 768
    second = example.constrained(resume=shared_path / "parts")
    assert second.user_state == first.user_state
    example.fit(second, budget=0)
    (multiplier,) = set(comm.allgather(second.user_state["multiplier"]))
    assert multiplier > 0
    if comm.rank == 0:
        example.fit(example.constrained(out=shared_path / "one", comm=MPI.COMM_SELF, **small), 0)
    assert wait_for_all(comm)
    assert_same_run(shared_path / "one", shared_path / "parts")


def test_the_default_recipe_does_not_cross_the_lake():
    assert (
        Trainer(**names_in("two_value_heads").TASK, total_steps=60_000).fit()["episode_return"] == 0
    )
