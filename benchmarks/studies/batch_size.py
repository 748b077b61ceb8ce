"""Does invariant scaling keep learning the same at other sizes, and over a resize in mid-run?"""

from typing import Any

import numpy as np

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing

STEPS, REFERENCE, SIZES = 262_144, 128, (8, 32, 128, 512)
# The setting that the scaling rules assume: one epoch and a moving-average proximal policy.
_BASE = {"preset": "textbook", "algo": "ppo-ewma", "epochs": 1, "num_envs": 16, "rollout_steps": 64}
_BASE |= {"batch_size": REFERENCE, "lr_schedule": "linear", "total_steps": STEPS}
_BASE |= {"normalize_obs": True, "normalize_reward": True, "gae_lambda": 0.9}
TASKS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"lr": 3e-3, "gamma": 0.95, "log_std": -0.5},
    "HalfCheetah-v5": {"lr": 1.5e-3, "gamma": 0.98, "log_std": -0.7},
}
_INVARIANT = {"batch_scaling": "invariant", "reference_batch_size": REFERENCE}


def arm(env: str, **options: Any) -> Arm:
    return Arm(_BASE | TASKS[env] | {"env": env} | options, 10 if "Cheetah" in env else 100)


def fixed(env: str, size: int, scaled: bool) -> Arm:
    return arm(env, batch_size=size, **_INVARIANT if scaled and size != REFERENCE else {})


def resized(env: str, size: int) -> Arm:
    return arm(env, batch_schedule=f"0:{REFERENCE},{STEPS // 2}:{size}", **_INVARIANT)


def study(env: str, panels: Any, workers: int) -> None:
    grid = {(size, scaled): fixed(env, size, scaled) for scaled in (True, False) for size in SIZES}
    changed = {"left alone": arm(env), "8× up": resized(env, 1024), "8× down": resized(env, 16)}
    run_missing([*grid.values(), *changed.values()], workers)

    untrained = figures.curves(grid[SIZES[-1], True].results())[1][:, 0].mean()
    best = max(figures.finals(a.results()).mean() for a in grid.values())

    def normalised(a: Arm) -> Any:
        return (figures.finals(a.results()) - untrained) / (best - untrained)

    print(f"{env}: 0 is {untrained:.0f}, and 1 is {best:.0f}.\n")
    rows = []
    for scaled, name, panel in (True, "invariant", panels[0]), (False, "none", panels[1]):
        scores = [normalised(grid[size, scaled]) for size in SIZES]
        spread = np.ptp([score.mean() for score in scores])
        rows.append([name, *(figures.cell(score, 2) for score in scores), f"{spread:.3f}"])
        for size in SIZES:
            figures.draw_band(panel, grid[size, scaled].results(), str(size))
        panel.set_title(f"{env}, scaling {name}")
    figures.print_table(["Scaling", *map(str, SIZES), "Range of means"], rows)

    rows = []
    for name, a in changed.items():
        score = normalised(a)
        rows.append([name, figures.cell(score, 2), f"{score.min():.2f} to {score.max():.2f}"])
        figures.draw_band(panels[2], a.results(), name)
    panels[2].axvline(STEPS / 2000, color="grey", linestyle=":")
    panels[2].set_title("resized in mid-run")
    figures.print_table(["Run", "Normalised return", "Seeds"], rows)


if __name__ == "__main__":
    flags = parse_flags(__doc__, list(TASKS))
    figure, axes = figures.grid(len(flags.parts), 3)
    for task, task_panels in zip(flags.parts, axes, strict=True):
        study(task, task_panels, flags.workers)
    figures.save(figure, "batch-size")
