"""Memory over a run ten times its preset's length, and the time that its checkpoints take.

Run `[mpirun -n RANKS] python benchmarks/long_run.py [--env ID] [--times 10]`. It needs Linux.
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

from mpi4py.MPI import COMM_WORLD

from ppo_mpi import Trainer
from ppo_mpi.run.saving import Saver

SAMPLES = 10


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def time_saves() -> list[float]:
    """A list that gets the seconds of each checkpoint before the last, with its policy files."""
    seconds: list[float] = []
    save = Saver.save

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        answer = save(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
        return answer

    Saver.save = timed
    return seconds


def measure(env: str, times: float, out: Path) -> None:
    steps = round(times * Trainer(env).total_steps)
    saves, memory = time_saves(), []
    trainer = Trainer(env, out=out, total_steps=steps, quiet=True)
    for _ in trainer.fitter():
        if trainer.env_steps + trainer.num_envs > steps * (len(memory) + 1) / SAMPLES:
            memory.append(resident_megabytes())
    seconds = trainer.metrics["seconds"]
    ranks = COMM_WORLD.gather(memory)
    if not ranks:
        return
    print(f"{env}, {trainer.env_steps:,} steps. Resident MB after each tenth of the run:")
    for rank, sizes in enumerate(ranks):
        print(f"  rank {rank}:", *(f"{size:.1f}" for size in sizes))
    size = sum(path.stat().st_size for path in max((out / "checkpoints").iterdir()).iterdir())
    median, longest = statistics.median(saves), max(saves)
    print(
        f"{len(saves)} checkpoints of {size / 1e6:.2f} MB: median {median:.3f} s, "
        f"longest {longest:.3f} s, in all {sum(saves) / seconds:.2%} of {seconds:.1f} s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--times", type=float, default=10, help="multiple of the preset's steps")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ppo_mpi-long-run-") as folder:
        measure(flags.env, flags.times, Path(COMM_WORLD.bcast(folder)))
