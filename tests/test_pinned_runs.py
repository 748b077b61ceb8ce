"""A released version's runs of every kind open, resume, and end on the weights that it gave.

Bits repeat only on one CPU type and one set of library versions. Anywhere else a stored run must
still finish, on the weights that its own config gives there, to within rounding.
"""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi import Trainer, load_policy
from tests.support.jobs import ROOT
from tests.support.pinned import KINDS, digest, machine
from tests.support.runs import rows

STORED = ROOT / "tests/fixtures/format1/kinds"
RECORDED = json.loads((STORED / "weights.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_and_a_new_one_from_its_config_end_on_the_recorded_weights(kind):
    for name in kind, "lm":
        shutil.copytree(STORED / name, name)
    for prompts in STORED.glob("*.txt"):
        shutil.copy(prompts, prompts.name)
    if "lm" not in KINDS[kind]:
        agent = "hare" if kind in ("team", "separate") else None
        assert load_policy(kind, agent=agent).action_space
    assert Trainer(resume=kind).fit()["status"] == "finished"
    assert Trainer(config=f"{kind}/config.toml", out="new").fit()["status"] == "finished"

    steps = [[row["env_steps"] for row in rows(run, "metrics")] for run in (kind, "new")]
    assert steps[0] == steps[1]
    if machine() == RECORDED["machine"]:
        assert digest(kind) == digest("new") == RECORDED["digests"][kind]
    resumed, new = (load_file(f"{run}/policy.safetensors") for run in (kind, "new"))
    for name in new:
        np.testing.assert_allclose(resumed[name], new[name], atol=0.02, rtol=0.02)
