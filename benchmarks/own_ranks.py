"""The speed of ranks that the trainer starts, against the same job under mpirun.

python benchmarks/own_ranks.py [--ranks 2] [--steps 400000] [--rounds 3]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ppo_mpi.launch.mpirun import find_mpirun

FLAGS = ["--env", "CartPole-v1", "--preset", "textbook"]


def timed(command: list[str], steps: int) -> tuple[float, float, bytes]:
    """The seconds of training and of the whole command, and the weights."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        words = [*command, *FLAGS, "--total-steps", str(steps), "--out", folder]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL, timeout=600)
        whole = time.perf_counter() - start
        training = json.loads(Path(folder, "summary.json").read_text())["seconds"]
        return training, whole, Path(folder, "policy.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    train = [sys.executable, "-m", "ppo_mpi.train"]
    sides = [find_mpirun(), "-n", flags.ranks, *train], [*train, "--ranks", flags.ranks]
    timed(sides[1], 1024)  # compiles the kernels, if they are not cached
    rounds = [[timed(side, flags.steps) for side in sides] for _ in range(flags.rounds)]
    print("equal weights:", len({result[2] for pair in rounds for result in pair}) == 1)
    for place, name in enumerate(("training", "whole command")):
        ratios = [float(launched[place]) / float(own[place]) for launched, own in rounds]
        each = " ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"{name}: {statistics.median(ratios):.3f} of mpirun's speed (rounds: {each})")


if __name__ == "__main__":
    main()
