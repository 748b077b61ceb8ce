"""Does the adaptive step size make the batch size harmless, and does batch_auto find a good one?"""

from typing import Any

import numpy as np

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, Result, parse_flags, run_missing
from ppo_mpi.results.interval import interquartile_mean

STEPS, SIZES, THRESHOLD = 102_400, (16, 64, 256, 1024), -400
# Over the preset, with the trainer's default lr, which is too small for this task.
_BASE = {"env": "Pendulum-v1", "total_steps": STEPS, "rollout_steps": 256, "epochs": 4}
_BASE |= {"lr": 3e-4, "normalize_advantage": True, "tensorboard": False}


def arm(**options: Any) -> Arm:
    """The defaults were chosen on seeds from 101 up."""
    return Arm(_BASE | {"lr_schedule": "adaptive"} | options, 0, seeds=range(1, 21))


def at_threshold(result: Result, column: str) -> float:
    pairs = zip(result[column], result["episode_return"], strict=True)
    return next((x for x, value in pairs if value is not None and value >= THRESHOLD), np.inf)


def study(workers: int) -> None:
    fixed = {str(size): arm(batch_size=size) for size in SIZES}
    automatic = {f"auto from {size}": arm(batch_size=size, batch_auto=True) for size in (8, 2048)}
    resized = {
        f"{first} to {second}": arm(batch_schedule=f"0:{first},{STEPS // 2}:{second}")
        for first, second in ((64, 512), (256, 32))
    }
    linear = {"1024, linear": arm(batch_size=1024, lr_schedule="linear")}
    arms = fixed | automatic | resized | linear
    run_missing(list(arms.values()), workers)

    untrained = figures.curves(fixed["1024"].results())[1][:, 0].mean()
    best = max(interquartile_mean(figures.finals(a.results())) for a in fixed.values())
    print(f"0 is {untrained:.0f}, and 1 is {best:.0f}.\n")
    rows = []
    for name, a in arms.items():
        scores = (figures.finals(a.results()) - untrained) / (best - untrained)
        row = [name, figures.iqm_cell(scores, 3), f"{scores.min():.2f}"]
        for column, unit, digits in ("env_steps", 1000, 0), ("cpu_seconds", 1, 2):
            spent = np.array([at_threshold(result, column) for result in a.results()])
            row.append(figures.iqm_cell(spent / unit, digits))
        rows.append(row)
    figures.print_table(["Batch", "Return", "Worst seed", "Thousand steps", "CPU seconds"], rows)

    figure, (panels,) = figures.grid(1, 3)
    for panel, title, drawn, column in (
        (panels[0], "fixed sizes", fixed, "episode_return"),
        (panels[1], "resized, and automatic", resized | automatic, "episode_return"),
        (panels[2], "sizes that auto chose", automatic, "batch_size"),
    ):
        for name, a in drawn.items():
            figures.draw_band(panel, a.results(), name, column)
        panel.set_title(title)
    figures.save(figure, "step-size")


if __name__ == "__main__":
    study(parse_flags(__doc__, []).workers)
