"""Does the noise estimate depend on the batch size, and what does measuring it cost?

python benchmarks/noise_scale.py
"""

import math
import statistics
import tempfile
import time
from typing import Any

from ppo_mpi import Trainer
from ppo_mpi.learn.adaptive import NoiseMeter

PENDULUM: dict[str, Any] = {"env": "Pendulum-v1", "num_envs": 16, "rollout_steps": 256}
WORKLOADS: dict[str, dict[str, Any]] = {
    "CartPole, 8 × 128, batch 256": {"total_steps": 150_000},
    "CartPole, 8 × 128, batch 256, 8 shards": {"total_steps": 100_000, "shards": 8},
    "CartPole, 64 × 128, batch 2,048": {"total_steps": 300_000, "num_envs": 64, "batch_size": 2048},
    "Pendulum, 16 × 256, batch 64, 10 epochs": PENDULUM
    | {"total_steps": 40_960, "batch_size": 64, "epochs": 10},
    "CartPole, 8 × 128, batch 256, torch": {"total_steps": 20_480, "backend": "torch"},
    "CartPole, batch_auto held at 256": {"total_steps": 150_000, "batch_auto": True}
    | {"batch_min": 256, "batch_max": 256, "algo": "ppo-ewma"},
}


def trainer(folder: str, **options: Any) -> Trainer:
    options = {"preset": "textbook", "quiet": True, "shards": 1} | options
    return Trainer(out=tempfile.mkdtemp(dir=folder), **options)


def estimate(folder: str, **options: Any) -> float:
    """The median logged scale over the second half of a run whose policy stands still."""
    run = trainer(folder, lr=0, epochs=8, total_steps=16 * 4096, **PENDULUM | options)
    scales = [run.metrics["noise_scale"] for epoch, _ in run.fitter() if epoch > 64]
    return float(statistics.median(math.inf if scale is None else scale for scale in scales))


def cost(folder: str, **options: Any) -> float:
    """The extra passes' share of the CPU time between a run's first and last epoch."""
    variance, spent, marks = NoiseMeter.variance, [0.0], []

    def timed(*arguments: Any) -> float | None:
        start = time.process_time()
        found = variance(*arguments)
        spent[0] += time.process_time() - start
        return found

    NoiseMeter.variance = timed  # type: ignore[method-assign, assignment]
    try:
        for _ in trainer(folder, **options).fitter():
            marks.append((spent[0], time.process_time()))
    finally:
        NoiseMeter.variance = variance  # type: ignore[method-assign]
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rates = {"gamma": 0.9, "normalize_reward": True}
        trained = trainer(folder, total_steps=40_960, lr=1e-3, epochs=10, **PENDULUM | rates)
        trained.fit()
        policies: dict[str, dict[str, Any]] = {
            "untrained": {},
            "untrained, 8 shards": {"shards": 8},
            "after 40,960 steps": {"warm_start": trained.out, **rates},
        }
        for name, options in policies.items():
            found = [estimate(folder, batch_size=size, **options) for size in (64, 512, 2048)]
            scales = ", ".join(f"{scale:.3g}" for scale in found)
            print(f"{name}: {scales} (spread {max(found) / min(found):.2f}×)", flush=True)
        for name, options in WORKLOADS.items():
            print(f"{name}: {cost(folder, **options):.1%}", flush=True)


if __name__ == "__main__":
    main()
