"""Learning curves beside Stable-Baselines3's under the same settings."""

import math
from typing import Any

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing

_SAME = {"preset": "textbook", "num_envs": 8, "rollout_steps": 128, "batch_size": 128, "epochs": 4}
_SAME |= {"lr": 1e-3, "total_steps": 102_400}
# On Acrobot, either trainer is slow to find the goal on about one seed in four.
_PARITY_SEEDS = range(1, 16)
PARITY: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"gamma": 0.98},
    # Our deviation counts the bound, 2, as 1; this is Stable-Baselines3's starting deviation.
    "Pendulum-v1": {"gamma": 0.9, "log_std": -math.log(2)},
    "Acrobot-v1": {"gamma": 0.99},
}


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
    parity(parse_flags(__doc__, ["parity"]).workers)
