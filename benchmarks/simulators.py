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
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tabulate import tabulate

from benchmarks.speed.measurement import steady_state
from ppo_mpi.tools.interval import mean_interval

TASK, ENVS, STEPS_A_POINT, EPISODE = "Mjlab-Cartpole-Swingup", 256, 32, 1000
POINT = ENVS * STEPS_A_POINT
SEEDS, POINTS, TIMED_POINTS, ROUNDS = range(3), 100, 6, 3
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

    options: dict[str, Any] = {"total_steps": points * POINT}
    if side == "their settings":  # with a budget of steps, the KL aimed at would fall to 0
        options = THEIR_SETTINGS | {"total_steps": None, "max_grad_steps": 5 * 4 * points}
    sizes = {"vector": "tensors", "num_envs": ENVS}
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


def curves() -> dict[str, np.ndarray]:
    """By side, [seeds, points]."""
    rows = list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []
    for side, seed in product(SIDES, SEEDS):
        if not any((row["side"], row["seed"]) == (side, seed) for row in rows):
            rows.append({"side": side, "seed": seed})
            rows[-1]["returns"] = in_child(side, seed, POINTS)["returns"]
            RESULTS.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {side: np.array([r["returns"] for r in rows if r["side"] == side]) for side in SIDES}


def rate(ranks: int, envs: int) -> float:
    """Env steps a second of the default recipe after its first iteration, with `envs` in all."""
    steps = max(TIMED_POINTS * POINT, 3 * 16 * envs)
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--env mjlab:{TASK} --num-envs {envs} --total-steps {steps}"
        command = f"mpirun -n {ranks} {sys.executable} -m ppo_mpi.train {flags} --quiet --out"
        subprocess.run([*command.split(), f"{folder}/run"], check=True, timeout=600)
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
    return steady_state(list(map(json.loads, lines)), 0.0, {}).rate


def with_interval(values: np.ndarray) -> str:
    low, high = mean_interval(values.tolist()) or (np.nan, np.nan)
    return f"{values.mean():.1f} ± {(high - low) / 2:.1f}"


def steps_to(goal: float, curves: np.ndarray) -> str:
    """For each seed, until the mean of four points first reaches the goal."""
    smooth = sliding_window_view(curves, 4, axis=1).mean(-1)
    found = sorted(np.argmax(own >= goal) + 4 if own.max() >= goal else np.inf for own in smooth)
    return "; ".join(f"{n * POINT / 1000:.0f}k" if n < np.inf else "never" for n in found)


def with_range(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, metavar=("SIDE", "SEED", "POINTS"), help="print one run")
    parser.add_argument("--no-timings", action="store_true")
    flags = parser.parse_args()
    if flags.one:
        return print(json.dumps(measure(flags.one[0], *map(int, flags.one[1:]))))
    found, quarter = curves(), POINTS // 4
    table = {
        f"Return up to {(at + quarter) * POINT / 1000:.0f}k steps": [
            with_interval(own[:, at : at + quarter].mean(1)) for own in found.values()
        ]
        for at in range(0, POINTS, quarter)
    }
    final = median(found["rsl_rl"][:, -quarter:].mean(1))  # a seed that is stuck would lower a mean
    for share, name in (0.9, "90% of "), (1, ""):
        table[f"Steps to {name}rsl_rl's last return"] = [
            steps_to(share * final, own) for own in found.values()
        ]
    print(tabulate([[name, *row] for name, row in table.items()], ["", *SIDES], "github"))
    if not flags.no_timings:
        rounds = [
            [in_child(side, 0, TIMED_POINTS)["outside"] for side in SIDES] for _ in range(ROUNDS)
        ]
        print(f"\nCPU seconds outside the simulator, for {POINT:,} steps, and over rsl_rl's:")
        for side, own in zip(SIDES, np.array(rounds).T, strict=True):
            print(f"{side}: {median(own):.3f}, {with_range(list(own / np.array(rounds)[:, 0]))}")
        for envs in ENVS, 4096:
            ratios = [rate(2, envs) / rate(1, envs) for _ in range(ROUNDS)]
            print(f"2 ranks over 1, with {envs:,} environments in all: {with_range(ratios)}")


if __name__ == "__main__":
    main()
