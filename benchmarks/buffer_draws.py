"""Time the replay buffer: a prioritised draw by capacity, and prefetch on image batches.

Run `python benchmarks/buffer_draws.py` with two cores idle. It needs about 1 GB of memory.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from ppo_mpi.buffers import ReplayBuffer

BATCH = 256
ROUNDS = 7


def interleaved(calls: dict[object, Callable[[], object]], repeats: int) -> dict[object, list]:
    """Seconds a call in each round. Taking turns spreads other load over all the contenders."""
    seconds: dict[object, list] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds[name].append((time.perf_counter() - start) / repeats)
    return seconds


def spread(seconds: list[float], unit: float, digits: int) -> str:
    middle, low, high = (f(seconds) / unit for f in (statistics.median, min, max))
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def draws_by_capacity() -> None:
    generator = np.random.default_rng(0)
    draws, updates = {}, {}
    for rows in (10**3, 10**4, 10**5, 10**6):
        buffer = ReplayBuffer(rows, prioritized=True)
        buffer.add({"x": np.zeros(rows, np.float32)}, generator.exponential(size=rows))
        draws[rows] = lambda buffer=buffer: buffer.draw(BATCH)
        updates[rows] = lambda buffer=buffer, rows=rows: buffer.update_priorities(
            generator.integers(rows, size=BATCH), generator.exponential(size=BATCH)
        )
    draw_seconds, update_seconds = interleaved(draws, 200), interleaved(updates, 200)
    print(f"| Rows | Draw of {BATCH}, µs | µs ÷ log₂ rows | Update of {BATCH}, µs |")
    print("|---|---|---|---|")
    for rows, seconds in draw_seconds.items():
        per_level = statistics.median(seconds) * 1e6 / np.log2(rows)
        draw, update = spread(seconds, 1e-6, 0), spread(update_seconds[rows], 1e-6, 0)
        print(f"| {rows:,} | {draw} | {per_level:.1f} | {update} |")


def prefetch_on_images() -> None:
    generator = np.random.default_rng(0)
    frames = generator.integers(256, size=(8192, 4, 84, 84), dtype=np.uint8)
    matrix = generator.standard_normal((512, 512), np.float32)
    buffers = {depth: ReplayBuffer(len(frames), prefetch=depth) for depth in (0, 3)}
    for buffer in buffers.values():
        buffer.add({"obs": frames})

    def learn() -> None:
        for _ in range(2):
            matrix @ matrix

    def step(buffer: ReplayBuffer) -> None:
        buffer.sample(2 * BATCH)
        learn()

    calls = {f"prefetch={depth}": lambda b=buffer: step(b) for depth, buffer in buffers.items()}
    print("\n| Loop | ms a step |\n|---|---|")
    for name, seconds in interleaved(calls | {"learner alone": learn}, 100).items():
        print(f"| {name} | {spread(seconds, 1e-3, 2)} |")


if __name__ == "__main__":
    with threadpool_limits(1):
        draws_by_capacity()
        prefetch_on_images()
