"""A sweep over a hook's argument: how many steps should an n-step advantage look ahead?

`python examples/sweep_a_hook.py` prints the table. From the project's folder, so do:

python -m ppo_mpi.sweep --advantages examples.sweep_a_hook:n_step --grid advantages.steps=1,4 \\
    --seeds 1 2 --total-steps 12000 --out runs/n_step
python -m ppo_mpi.compare runs/n_step
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np


def n_step(rollout: Any, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The target is `steps` rewards and then the value, or fewer where the track is cut."""
    is_cut = rollout["terminated"] | rollout["truncated"]
    is_cut[:, -1] = True
    later = rollout["next_value"]
    for _ in range(steps):
        target = rollout["reward"] + rollout.gamma * later
        later = np.where(is_cut, rollout["next_value"], np.roll(target, -1, axis=1))
    return target - rollout["value"], target


def ppo_mpi(command: str) -> None:
    # Each run is a process of its own, which imports the hook by its name.
    paths = filter(None, [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-m", "ppo_mpi", *command.split()], env=env, check=True)


if __name__ == "__main__":
    ppo_mpi(
        "sweep --advantages examples.sweep_a_hook:n_step --grid advantages.steps=1,4 "
        "--seeds 1 2 --total-steps 12000 --out runs/n_step"
    )
    ppo_mpi("compare runs/n_step")
