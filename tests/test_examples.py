import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.generalisation import check_generalisation
from tests.support.jobs import ROOT, python
from tests.support.runs import rows

EXAMPLES = sorted(p.stem for p in ROOT.glob("examples/*.py") if not p.stem.startswith("text_"))
RANKS = {"own_loop": 2}
# The least that an example's output must last give for each word. Chance returns 22 on CartPole,
# −1,200 on Pendulum and −200 on MountainCar.
FLOORS = {
    "batch_size_rule": {"batch_size": 64, "return": 60},
    "behaviour_cloning": {"return": 300},
    "beta_policy": {"return": -900},
    "compiled_env": {"return": 0.5},
    "curiosity": {"novelty": 0.1, "return": -195},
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
