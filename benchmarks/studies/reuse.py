"""What replay gains, and what stale data costs, on HalfCheetah."""

from typing import Any

from benchmarks.studies import batch_size, figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing
from benchmarks.studies.scores import SCORED_SEEDS, preset_arm

ENV = "HalfCheetah-v5"
# Three passes over four rollouts make about as many gradient steps as the preset's ten over one.
REPLAY = {"env": ENV, "total_steps": 700_000, "replay_iterations": 4, "epochs": 3}


def compare(arms: dict[str, Arm], against: dict[str, str], panel: Any, workers: int) -> None:
    run_missing(list(arms.values()), workers)
    finals = {name: figures.finals(arm.results()) for name, arm in arms.items()}
    rows = []
    for name, arm in arms.items():
        share = (
            f"{finals[name].mean() / finals[against[name]].mean():.0%}" if name in against else ""
        )
        rows.append([name, figures.cell(finals[name]), share])
        figures.draw_band(panel, arm.results(), name)
    figures.print_table(["Run", "Final policy", "Share kept"], rows)


def replay(panel: Any, workers: int) -> None:
    replaying = Arm(REPLAY, seeds=SCORED_SEEDS)
    arms = {"PPO, 1M steps": preset_arm(ENV), "replay of 4, 700k steps": replaying}
    compare(arms, {"replay of 4, 700k steps": "PPO, 1M steps"}, panel, workers)


def staleness(panel: Any, workers: int) -> None:
    algos = "ppo-ewma", "ppo"
    arms = {
        f"{algo}, staleness {n}": batch_size.arm(ENV, algo=algo, staleness=n)
        for algo in algos
        for n in (0, 8)
    }
    compare(arms, {f"{a}, staleness 8": f"{a}, staleness 0" for a in algos}, panel, workers)


if __name__ == "__main__":
    parts = {"replay": replay, "staleness": staleness}
    flags = parse_flags(__doc__, list(parts))
    figure, axes = figures.grid(1, len(flags.parts))
    for part, part_panel in zip(flags.parts, axes.flat, strict=True):
        parts[part](part_panel, flags.workers)
        part_panel.set_title(f"{ENV}: {part}")
    figures.save(figure, "reuse")
