"""The presets' scores, and learning curves beside Stable-Baselines3's under the same settings."""

import math
from typing import Any

import numpy as np

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing

# Env steps, the target, and evaluation episodes for each seed.
TASKS = {
    "CartPole-v1": (100_000, 500, 50),
    "Pendulum-v1": (100_000, -175, 100),
    "Acrobot-v1": (500_000, -80, 100),
    "LunarLander-v3": (1_000_000, 250, 50),
    "HalfCheetah-v5": (1_000_000, 5800, 20),
    "Hopper-v5": (1_000_000, 2600, 20),
    "Walker2d-v5": (1_000_000, 3600, 20),
    "Ant-v5": (1_000_000, 3300, 20),
}
# Tune presets on seeds from 100 up, never on these.
SCORED_SEEDS = range(11, 16)
_SAME = {"preset": "none", "num_envs": 8, "rollout_steps": 128, "batch_size": 128, "epochs": 4}
_SAME |= {"lr": 1e-3, "total_steps": 102_400}
# On Acrobot, either trainer is slow to find the goal on about one seed in four.
_PARITY_SEEDS = range(1, 16)
PARITY: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"gamma": 0.98},
    # Our deviation counts the bound, 2, as 1; this is Stable-Baselines3's starting deviation.
    "Pendulum-v1": {"gamma": 0.9, "log_std": -math.log(2)},
    "Acrobot-v1": {"gamma": 0.99},
}


def preset_arm(env: str) -> Arm:
    return Arm({"env": env, "total_steps": TASKS[env][0]}, TASKS[env][2], seeds=SCORED_SEEDS)


def scores(envs: list[str], workers: int) -> None:
    run_missing(list(map(preset_arm, envs)), workers)
    figure, axes = figures.grid(math.ceil(len(envs) / 4), min(len(envs), 4))
    rows = []
    for env, panel in zip(envs, axes.flat, strict=False):
        results, (steps, target, _) = preset_arm(env).results(), TASKS[env]
        times = [np.median([r[name][-1] for r in results]) for name in ("cpu_seconds", "seconds")]
        score = figures.cell(figures.finals(results))
        rows.append([env, f"{steps:,}", score, f"{target:,}", *(f"{t:.0f} s" for t in times)])
        figures.draw_band(panel, results, env)
        panel.axhline(target, color="grey", linestyle=":")
        panel.set_title(env)
    for unused in axes.flat[len(envs) :]:
        unused.remove()
    figures.print_table(["Task", "Steps", "Final policy", "Target", "CPU time", "Wall time"], rows)
    figures.save(figure, "scores")


def parity(workers: int) -> None:
    programs = "ppo_mpi", "Stable-Baselines3"
    arms = {
        env: [Arm(_SAME | own | {"env": env}, 1, program, _PARITY_SEEDS) for program in programs]
        for env, own in PARITY.items()
    }
    run_missing([arm for pair in arms.values() for arm in pair], workers)
    figure, axes = figures.grid(1, len(arms))
    rows = []
    for (env, pair), panel in zip(arms.items(), axes.flat, strict=True):
        for arm in pair:
            figures.draw_band(panel, arm.results(), arm.program)
            curves = figures.curves(arm.results())[1]
            rows.append(
                [env, arm.program, figures.cell(curves.mean(1)), figures.cell(curves[:, -1])]
            )
        panel.set_title(env)
    figures.print_table(["Task", "Trainer", "Mean over the curve", "End of the curve"], rows)
    figures.save(figure, "parity")


if __name__ == "__main__":
    flags = parse_flags(__doc__, [*TASKS, "parity"])
    if tasks := [part for part in flags.parts if part in TASKS]:
        scores(tasks, flags.workers)
    if "parity" in flags.parts:
        parity(flags.workers)
