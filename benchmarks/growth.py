"""How traffic, time and memory grow with the ranks, the environments and the parameters.

python -m benchmarks.growth
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from shutil import which
from typing import Any

BASE = {"preset": "none", "vector": "sync", "num_envs": 64, "batch_size": 2048, "quiet": True}
# 9,155 parameters, and 90,483.
SIZES = {
    "base": {},
    "10× environments": {"num_envs": 640},
    "10× parameters": {"hidden": (209, 209)},
}


class CountingComm:
    """Counts the collectives of a gradient sum, and the bytes that this rank receives in them."""

    def __init__(self, comm: Any) -> None:
        self._comm, self.counts = comm, Counter[str]()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._comm, name)
        if name not in ("Allgatherv", "Allgather", "Alltoallv"):
            return method

        def counted(sent: Any, received: Any) -> None:
            if name == "Alltoallv":
                size = 4 * sum(received[1][0])
            else:
                size = (received[0] if isinstance(received, list) else received).nbytes
            self.counts.update(collectives=1, bytes=size)
            method(sent, received)

        return counted


def traffic() -> None:
    """One sum with a shard on each rank, by the messages that ranks on several hosts exchange."""
    import tracemalloc

    from mpi4py import MPI

    from ppo_mpi.parallel.sums import shard_sum
    from ppo_mpi.parallel.world import World

    for parameters in 9_155, 90_483, 1_686_000:
        comm = CountingComm(MPI.COMM_WORLD)
        tracemalloc.start()
        shard_sum(World(comm), comm.size, parameters).total()
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if comm.rank == 0:
            cells = parameters, comm.size, comm.counts["collectives"], comm.counts["bytes"], held
            print("| {:,} | {} | {} | {:,} | {:,} |".format(*cells))


def work(name: str) -> None:
    from ppo_mpi import Trainer

    options: dict[str, Any] = BASE | SIZES[name]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(out=folder, total_steps=options["num_envs"] * 128 * 7, **options)
        ends = [time.process_time() for epoch, _ in trainer.fitter() if epoch % 4 == 0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([(ends[-1] - ends[0]) / (len(ends) - 1) * 1000, peak]))


def main() -> None:
    me = [sys.executable, "-m", "benchmarks.growth"]
    mpirun = which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    print("| Parameters | Ranks | Collectives | Bytes received | Bytes held |", flush=True)
    for ranks in 2, 4, 8:
        subprocess.run([mpirun, "-n", str(ranks), *me, "traffic"], check=True, timeout=120)
    print("\n| Run | CPU time an iteration | Peak memory |")
    for name in SIZES:
        milliseconds, peak = json.loads(subprocess.check_output([*me, "work", name], timeout=300))
        print(f"| {name} | {milliseconds:.0f} ms | {peak:.0f} MiB |")


if __name__ == "__main__":
    {"traffic": traffic, "work": work, "": main}[(sys.argv[1:] or [""])[0]](*sys.argv[2:])
