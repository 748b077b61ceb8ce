"""The environments alone, on random actions, one process a core: the ceiling for any trainer."""

import multiprocessing
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

import gymnasium as gym

from benchmarks.speed.peers.stopwatch import Stopwatch
from benchmarks.speed.workloads import CORES, Workload


def step_for(seconds: float, workload: Workload, warm: Barrier, counts: SimpleQueue) -> None:
    envs = [gym.make(workload.env) for _ in range(workload.num_envs // CORES)]
    envs[0].action_space.seed(0)
    actions = [envs[0].action_space.sample() for _ in range(workload.rollout_steps)]

    def step_all(action: object) -> None:
        for env in envs:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for action in actions:
        step_all(action)
    warm.wait()
    deadline, steps = time.perf_counter() + seconds, 0
    while time.perf_counter() < deadline:
        step_all(actions[steps % len(actions)])
        steps += 1
    counts.put(steps * len(envs))


def main() -> None:
    watch = Stopwatch()
    context = multiprocessing.get_context("fork")
    warm, counts = context.Barrier(CORES + 1), context.SimpleQueue()
    args = (watch.seconds, watch.workload, warm, counts)
    for _ in range(CORES):
        context.Process(target=step_for, args=args, daemon=True).start()
    warm.wait(timeout=60)
    watch.start()
    watch.end_iteration(0, 0)
    watch.end_iteration(sum(counts.get() for _ in range(CORES)), 0)
    watch.write()


if __name__ == "__main__":
    main()
