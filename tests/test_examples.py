import re

import pytest

from tests.support.jobs import ROOT, python

EXAMPLES = sorted(p.stem for p in ROOT.glob("examples/*.py") if not p.stem.startswith("text_"))
RANKS = {"own_loop": 2}
# The least that an example's output must last give for each word. Chance returns 22 on CartPole.
FLOORS = {
    "batch_size_rule": {"batch_size": 64, "return": 60},
    "curriculum": {"level": 12, "success": 0.8},
    "network_and_loss": {"loss_features": 1e-5, "return": 40},
    "optuna_search": {"pruned": 1, "return": 40},
    "own_loop": {"return": 50},
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_does_what_it_says(name):
    result = python(ROOT / "examples" / f"{name}.py", ranks=RANKS.get(name))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout
    for word, floor in FLOORS.get(name, {}).items():
        assert float(re.findall(rf"{word} ([\d.]+)", result.stdout)[-1]) >= floor, result.stdout
