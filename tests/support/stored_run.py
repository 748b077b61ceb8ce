"""Write a run folder of the present format: python -m tests.support.stored_run

A released format's folder is never written again. It stands for the runs that users have.
"""

import json
import os
import shutil
import sys

import numpy as np

from ppo_mpi import load_policy
from ppo_mpi.base.files import FORMAT
from tests.support.jobs import ROOT
from tests.support.runs import tiny

FIXTURES = ROOT / "tests" / "fixtures"


def callback(trainer, epoch, total_step):
    trainer.user_state["level"] = epoch
    if epoch == 4:
        trainer.set_params(lr=1e-3)
    if epoch == 6:
        trainer.stop()


def main():
    folder = FIXTURES / f"format{FORMAT}"
    if folder.exists() and sys.argv[1:] != ["--replace"]:
        sys.exit(f"{folder} exists. If its format has not been released, pass --replace.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)  # so that no file holds this machine's path
    tiny(
        "run",
        env="Pendulum-v1",
        algo="ppo-ewma",
        hidden=(4,),
        num_envs=2,
        shards=2,
        rollout_steps=64,
        total_steps=1024,
        batch_schedule="0:32,300:64,800:128",
        lr_schedule="linear",
        normalize_obs=True,
        normalize_reward=True,
        checkpoint_every=256,
        tensorboard=False,
    ).fit(callback)
    shutil.rmtree("run/control")
    os.remove("run/.lock")
    policy, observations = load_policy("run"), [[1, 0, 0], [0, -1, 3], [-0.6, 0.8, -5]]
    actions = [policy.predict(np.float32(obs)).tolist() for obs in observations]
    content = {"observations": observations, "actions": actions}
    (folder / "predictions.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    main()
