"""Does the adaptive step size make the batch size harmless, and does batch_auto find a good one?"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, Result, parse_flags, run_missing
from benchmarks.studies.tasks import tuned
from ppo_mpi.tools.interval import interquartile_mean

SIZES = 16, 64, 256, 1024


@dataclass(frozen=True)
class Task:
    # Over the tuned options, with plain PPO's lr, which is too small for both tasks.
    options: dict[str, Any]
    threshold: float
    episodes: int
    # The defaults were chosen on seeds from 101 up.
    seeds: range

    def arm(self, **options: Any) -> Arm:
        shared = {"rollout_steps": 256, "epochs": 4, "lr": 3e-4, "lr_schedule": "adaptive"}
        shared |= {"normalize_advantage": True, "tensorboard": False}
        return Arm(
            tuned(self.options["env"]) | shared | self.options | options,
            self.episodes,
            seeds=self.seeds,
        )

    def at_threshold(self, result: Result, column: str) -> float:
        pairs = zip(result[column], result["episode_return"], strict=True)
        return next((x for x, y in pairs if y is not None and y >= self.threshold), np.inf)


TASKS = {
    "Pendulum-v1": Task({"env": "Pendulum-v1", "total_steps": 102_400}, -400, 0, range(1, 21)),
    # Its last 100 training episodes would span half the run, so the final policy is evaluated.
    "HalfCheetah-v5": Task({"env": "HalfCheetah-v5", "total_steps": 204_800}, 500, 4, range(1, 11)),
}


def study(task: Task, workers: int) -> None:
    env, half = task.options["env"], task.options["total_steps"] // 2
    fixed = {str(size): task.arm(batch_size=size) for size in SIZES}
    automatic = {f"auto from {n}": task.arm(batch_size=n, batch_auto=True) for n in (8, 2048)}
    automatic["512, where auto ends"] = task.arm(batch_size=512)
    resized = {
        f"{first} to {second}": task.arm(batch_schedule=f"0:{first},{half}:{second}")
        for first, second in ((64, 512), (256, 32))
    }
    linear = {"1024, linear": task.arm(batch_size=1024, lr_schedule="linear")}
    arms = fixed | automatic | resized | linear
    run_missing(list(arms.values()), workers)

    untrained = figures.curves(fixed["1024"].results())[1][:, 0].mean()
    best = max(interquartile_mean(figures.finals(a.results())) for a in fixed.values())
    print(f"{env}: 0 is {untrained:.0f}, and 1 is {best:.0f}.\n")
    rows = []
    for name, a in arms.items():
        scores = (figures.finals(a.results()) - untrained) / (best - untrained)
        row = [name, figures.iqm_cell(scores, 3), f"{scores.min():.2f}"]
        for column, unit, digits in ("env_steps", 1000, 0), ("cpu_seconds", 1, 2):
            spent = np.array([task.at_threshold(result, column) for result in a.results()])
            row.append(figures.iqm_cell(spent / unit, digits))
        rows.append(row)
    figures.print_table(["Batch", "Return", "Worst seed", "Thousand steps", "CPU seconds"], rows)


if __name__ == "__main__":
    flags = parse_flags(__doc__, list(TASKS))
    for part in flags.parts:
        study(TASKS[part], flags.workers)
