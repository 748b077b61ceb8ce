"""The presets' scores, and learning curves beside Stable-Baselines3's under the same settings."""

import math
from typing import Any

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing

# The env steps of each task.
_CLASSIC = {
    "CartPole-v1": 100_000,
    "Pendulum-v1": 100_000,
    "Acrobot-v1": 500_000,
    "MountainCar-v0": 500_000,
    "MountainCarContinuous-v0": 100_000,
}
TASKS = _CLASSIC | {
    "LunarLander-v3": 1_000_000,
    "BipedalWalker-v3": 400_000,
    "HalfCheetah-v5": 1_000_000,
    "Hopper-v5": 1_000_000,
    "Walker2d-v5": 1_000_000,
    "Ant-v5": 1_000_000,
    "Swimmer-v5": 1_000_000,
    "Humanoid-v5": 1_000_000,
}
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


def preset_arm(env: str, **options: Any) -> Arm:
    """Tune presets on seeds from 100 up, never on these."""
    episodes, seeds = (50, range(21, 41)) if env in _CLASSIC else (10, range(21, 31))
    if env == "Ant-v5":  # a setting was rejected for its scores on the usual seeds
        seeds = range(31, 41)
    return Arm({"env": env, "total_steps": TASKS[env]} | options, episodes, seeds=seeds)


def scores(envs: list[str], workers: int) -> None:
    run_missing(list(map(preset_arm, envs)), workers)
    figure, axes = figures.grid(math.ceil(len(envs) / 4), min(len(envs), 4))
    rows = []
    for env, panel in zip(envs, axes.flat, strict=False):
        results = preset_arm(env).results()
        rows.append([env, f"{TASKS[env]:,}", len(results), *figures.score_cells(results)])
        figures.draw_band(panel, results, env)
        panel.set_title(env)
    for unused in axes.flat[len(envs) :]:
        unused.remove()
    figures.print_table(["Task", "Steps", "Seeds", *figures.SCORE_COLUMNS], rows)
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
