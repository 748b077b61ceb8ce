"""Memory over a run ten times its preset's length, and the time that a checkpoint takes.

Run `[mpirun -n RANKS] python benchmarks/long_run.py [--env ID] [--times 10]`. It needs Linux.
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

from mpi4py.MPI import COMM_WORLD
from ppo_mpi.run.checkpointing import Checkpointer

from ppo_mpi import Trainer
from ppo_mpi.config.options import Config
from ppo_mpi.run.checkpoints import list_checkpoints

SAMPLES, CHECKPOINTS = 10, 40


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def time_saves() -> list[float]:
    """A list that gets the seconds of each checkpoint, from the replica check to the last sync."""
    seconds: list[float] = []
    save = Checkpointer.save

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        save(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)

    Checkpointer.save = timed
    return seconds


def measure(env: str, times: float, out: Path) -> None:
    steps = round(times * Trainer(env).total_steps)
    saves, memory = time_saves(), []
    trainer = Trainer(
        env, out=out, total_steps=steps, checkpoint_every=steps // CHECKPOINTS, quiet=True
    )
    for _ in trainer.fitter():
        if trainer.env_steps + trainer.num_envs > steps * (len(memory) + 1) / SAMPLES:
            memory.append(resident_megabytes())
    ranks = COMM_WORLD.gather(memory)
    if not ranks:
        return
    print(f"{env}, {trainer.env_steps:,} steps. Resident MB after each tenth of the run:")
    for rank, sizes in enumerate(ranks):
        print(f"  rank {rank}:", *(f"{size:.1f}" for size in sizes))
    size = sum(path.stat().st_size for path in list_checkpoints(out)[-1].iterdir())
    median, longest = statistics.median(saves), max(saves)
    interval = 60 * Config.checkpoint_minutes
    print(
        f"{len(saves)} checkpoints of {size / 1e6:.2f} MB: median {median:.3f} s, "
        f"longest {longest:.3f} s, which is {longest / interval:.3%} of {interval:g} s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--times", type=float, default=10, help="multiple of the preset's steps")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ppo_mpi-long-run-") as folder:
        measure(flags.env, flags.times, Path(COMM_WORLD.bcast(folder)))
