"""What replay gains, and what stale data costs."""

from typing import Any

from benchmarks.studies import batch_size, figures
from benchmarks.studies.runner import Arm, parse_flags, run_missing
from benchmarks.studies.tasks import tuned

REPLAYED = "HalfCheetah-v5", "Hopper-v5"


def replay(env: str, panel: Any, workers: int) -> None:
    def arm(**options: Any) -> Arm:
        return Arm(tuned(env) | options, 10, seeds=range(21, 31))

    arms = {
        "PPO, 1M steps": arm(total_steps=1_000_000),
        "replay of 4, 700k steps": arm(replay_iterations=4, total_steps=700_000),
    }
    run_missing(list(arms.values()), workers)
    rows = [[env, name, *figures.score_cells(arm.results())] for name, arm in arms.items()]
    figures.print_table(["Task", "Run", *figures.SCORE_COLUMNS], rows)
    for name, arm in arms.items():
        figures.draw_band(panel, arm.results(), name)


def staleness(panel: Any, workers: int) -> None:
    rows = []
    for algo in "ppo-ewma", "ppo":
        arms = {n: batch_size.arm("HalfCheetah-v5", algo=algo, staleness=n) for n in (0, 8)}
        run_missing(list(arms.values()), workers)
        fresh, stale = (figures.finals(arm.results()) for arm in arms.values())
        kept = stale.mean() / fresh.mean()
        rows.append([algo, figures.cell(fresh), figures.cell(stale), f"{kept:.0%}"])
        for n, arm in arms.items():
            figures.draw_band(panel, arm.results(), f"{algo}, staleness {n}")
    figures.print_table(["Algorithm", "Staleness 0", "Staleness 8", "Share kept"], rows)


if __name__ == "__main__":
    flags = parse_flags(__doc__, [*REPLAYED, "staleness"])
    figure, axes = figures.grid(1, len(flags.parts))
    for part, part_panel in zip(flags.parts, axes.flat, strict=True):
        if part == "staleness":
            staleness(part_panel, flags.workers)
        else:
            replay(part, part_panel, flags.workers)
        part_panel.set_title(part)
    figures.save(figure, "reuse")
