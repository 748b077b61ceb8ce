"""A released version's runs of every kind open, resume, and end on the weights that it gave.

Bits repeat only on one CPU type and one set of library versions. Anywhere else a stored run must
still finish, on the weights that its own config gives there, to within rounding.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, load_policy
from tests.support.jobs import ROOT
from tests.support.pinned import KINDS, digest, machine
from tests.support.runs import rows, summary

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


def killed_copy(policy_grad_steps):
    """A stored run as a kill leaves it, with policy files from later than its checkpoint."""
    run = shutil.copytree(STORED / "compiled", Path("run"))
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "running"}))
    saved = {"checkpointed": True, "policy_grad_steps": policy_grad_steps}
    (run / ".saved.json").write_text(json.dumps(saved))
    return run


def test_a_stored_policy_from_later_than_the_checkpoint_stays_until_the_run_has_caught_up():
    before = digest(run := killed_copy(23))
    assert Trainer(resume=run).fit(lambda trainer, *_: trainer.stop())["grad_steps"] == 16
    assert digest(run) == before
    Trainer(resume=run).fit()
    assert digest(run) != before


def test_a_stored_run_that_was_killed_and_lost_its_checkpoints_is_not_started_over():
    shutil.rmtree(killed_copy(12) / "checkpoints")
    with pytest.raises(UsageError, match="checkpoints of run are gone"):
        Trainer(resume="run")
