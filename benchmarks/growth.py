"""How time and memory grow with the environments and the parameters.

python -m benchmarks.growth
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

BASE = {"preset": "textbook", "vector": "sync", "num_envs": 64, "batch_size": 2048, "quiet": True}
# 9,155 parameters, and 90,483.
SIZES = {
    "base": {},
    "10× environments": {"num_envs": 640},
    "10× parameters": {"hidden": (209, 209)},
}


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
    print("| Run | CPU time an iteration | Peak memory |")
    for name in SIZES:
        milliseconds, peak = json.loads(subprocess.check_output([*me, "work", name], timeout=300))
        print(f"| {name} | {milliseconds:.0f} ms | {peak:.0f} MiB |")


if __name__ == "__main__":
    {"work": work, "": main}[(sys.argv[1:] or [""])[0]](*sys.argv[2:])
