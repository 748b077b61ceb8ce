"""ppo_mpi beside rsl_rl on mjlab's cart-pole swing-up, on the CPU: `scripts/mjlab bench`.

Both sides get the same simulator, whose `step` is metered. A return here is the mean reward of a
step times an episode's 1,000 steps, so it does not lag behind the policy. Finished runs are kept in
simulators.jsonl, and only the missing ones are made. The timings are always made anew.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

TASK, ENVS, STEPS_A_POINT, EPISODE = "Mjlab-Cartpole-Swingup", 256, 32, 1000
POINT = ENVS * STEPS_A_POINT
SEEDS, POINTS, TIMED_POINTS, ROUNDS = range(3), 200, 8, 3
RESULTS = Path(__file__).with_suffix(".jsonl")
# mjlab's settings for rsl_rl on this task.
THEIR_SETTINGS = {
    **{"preset": "textbook", "rollout_steps": 32, "batch_size": POINT // 4, "epochs": 5},
    **{"hidden": (64, 64), "activation": "elu", "orthogonal_init": False, "stagger": EPISODE},
    **{"lr": 1e-3, "lr_schedule": "adaptive", "adaptive_kl": 0.01, "max_grad_norm": 1.0},
    **{"vf_coef": 1.0, "value_clip": 0.2, "ent_coef": 0.01},
}
SIDES = "rsl_rl", "their settings", "default recipe"
# After each step of the simulator: its mean reward, and the CPU seconds in it and in all.
LOG: list[tuple[float, float, float]] = []


def metered(env: Any) -> Any:
    step = env.step

    def timed_step(actions: Any) -> Any:
        began = time.process_time()
        result = step(actions)
        reward = result[1].mean().item()
        now = time.process_time()
        LOG.append((reward, now - began, now))
        return result

    env.step = timed_step
    return env


def train_rsl_rl(seed: int, points: int) -> None:
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

    task, agent = load_env_cfg(TASK), load_rl_cfg(TASK)
    task.scene.num_envs, task.seed, agent.seed = ENVS, seed, seed
    env = metered(RslRlVecEnvWrapper(ManagerBasedRlEnv(task, "cpu"), agent.clip_actions))
    runner = MjlabOnPolicyRunner(env, asdict(agent), None, "cpu")  # with no folder, it logs nothing
    runner.learn(points, init_at_random_ep_len=True)


def train_ours(side: str, seed: int, points: int) -> None:
    from ppo_mpi import Trainer
    from ppo_mpi.tasks.tensors.mjlab import make

    def simulator(num_envs: int) -> Any:
        return metered(make(TASK, num_envs))

    options = THEIR_SETTINGS if side == "their settings" else {}
    sizes = {"vector": "tensors", "num_envs": ENVS, "total_steps": points * POINT}
    with tempfile.TemporaryDirectory() as folder:
        Trainer(simulator, seed=seed, out=f"{folder}/run", **sizes, **options).fit()


def measure(side: str, seed: int, points: int) -> dict[str, Any]:
    """In this process. The times leave out the first iteration."""
    import torch

    torch.set_num_threads(1)
    with redirect_stdout(sys.stderr):
        train_rsl_rl(seed, points) if side == "rsl_rl" else train_ours(side, seed, points)
    rewards, inside, clock = np.array(LOG).T
    returns = EPISODE * rewards.reshape(-1, STEPS_A_POINT).mean(1)
    # From the first step of the second iteration to that of the last.
    first, last = STEPS_A_POINT, len(LOG) - STEPS_A_POINT
    outside = clock[last] - clock[first] - inside[first + 1 : last + 1].sum()
    row = {"side": side, "seed": seed, "returns": returns.round(1).tolist()}
    return row | {"outside": outside / (points - 2)}


def in_child(side: str, seed: int, points: int) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, "--one", side, str(seed), str(points)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    if ended.returncode:
        sys.exit(ended.stderr)
    return dict(json.loads(ended.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, metavar=("SIDE", "SEED", "POINTS"), help="print one run")
    if one := parser.parse_args().one:
        print(json.dumps(measure(one[0], int(one[1]), int(one[2]))))


if __name__ == "__main__":
    main()
