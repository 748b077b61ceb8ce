"""Run folders that earlier versions wrote. Nothing here depends on one CPU's exact bits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.base.files import FORMAT
from ppo_mpi.run.checkpoints import read_latest
from tests.support.runs import rows, summary
from tests.support.stored_run import FIXTURES


@pytest.fixture(params=range(1, FORMAT + 1), autouse=True)
def stored(request, in_scratch_folder):
    folder = FIXTURES / f"format{request.param}"
    shutil.copytree(folder / "run", "run")
    return folder


def test_its_policy_acts_as_it_did(stored):
    then, policy = json.loads((stored / "predictions.json").read_text()), load_policy("run")
    actions = [policy.predict(np.float32(obs)) for obs in then["observations"]]
    np.testing.assert_allclose(actions, then["actions"], rtol=1e-3)


def test_a_resume_takes_up_every_stored_value():
    path, before = read_latest(Path("run"))
    trainer = Trainer(resume="run", keep_checkpoints=5)  # an override is checkpointed at once
    assert (trainer.env_steps, trainer.grad_steps, trainer.user_state) == (384, 20, {"level": 6})
    assert (trainer.algo, trainer.batch_size, trainer.lr) == ("ppo-ewma", 64, 1e-3)
    trainer.stop()
    trainer.fit()
    new_path, after = read_latest(Path("run"))
    assert new_path != path
    for name in "observations", "returns", "advantages", "adam_steps", "ewma_weight":
        np.testing.assert_equal(after["run"][name], before["run"][name])
    np.testing.assert_equal(after["vectors"], before["vectors"])


@pytest.mark.parametrize("without", [None, "checkpoints/000002"])
def test_it_runs_to_its_end_by_its_schedule_and_its_recorded_change(without):
    if without:
        shutil.rmtree(Path("run", without))
    assert Trainer(resume="run").fit()["status"] == "finished"
    metrics = rows("run", "metrics")
    assert [row["env_steps"] for row in metrics] == list(range(128, 1025, 128))
    assert [row["batch_size"] for row in metrics] == [32, 32, 64, 64, 64, 64, 128, 128]
    rates = [(3e-4 if done < 2 else 1e-3) * (1 - done / 8) for done in range(8)]
    assert [row["lr"] for row in metrics] == pytest.approx(rates)
    assert summary("run")["grad_steps"] == 2 * (2 * 4 + 4 * 2 + 2 * 1)


def test_an_edit_of_its_config_is_told_from_its_live_changes():
    file = Path("run/config.toml")
    file.write_text(file.read_text().replace("total_steps = 1024", "total_steps = 640"))
    trainer = Trainer(resume="run")
    assert (trainer.batch_size, trainer.lr, trainer.fit()["env_steps"]) == (64, 1e-3, 640)


def test_without_its_checkpoints_it_is_not_started_over():
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UsageError, match="warm_start='run'"):
        Trainer(resume="run")


def test_its_config_starts_the_same_run():
    assert Trainer(config="run/config.toml", out="again").fit()["env_steps"] == 1024
    first = [rows(run, "epochs")[0]["loss_value"] for run in ("run", "again")]
    assert first[0] == pytest.approx(first[1], rel=1e-3)
