"""The default recipe beside its baselines, and what each of its parts is worth.

It trains what results.jsonl lacks, and prints tables of all that the file holds. After a change to
the recipe, delete the file's lines that the change outdates.
"""

import argparse
import json
import math
import multiprocessing
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.studies import figures
from benchmarks.studies.runner import Arm, Result, train
from benchmarks.studies.tasks import AS_PRESETS, SHORT, TASKS, TUNED, Task, tuned
from ppo_mpi.config.recipe import recipe
from ppo_mpi.parallel.process import start_without_thread_pools
from ppo_mpi.run.provenance import cpu_type

STORE = Path(__file__).with_name("results.jsonl")
# Tuning uses seeds from 100 up.
FIRST_SEED, POINTS = 21, 30
BASELINES = "textbook", "tuned", "SB3"
# Each is the recipe with one change.
PARTS: dict[str, dict[str, Any]] = {
    "Adam": {"optimizer": "adam"},
    "no stagger": {"stagger": 0},
    "8 environments": {"num_envs": 8},
    "no novelty": {"novelty": 0.0},
    "no bound loss": {"bound_coef": 0.0},
    "no KL penalty": {"kl_coef": 0.0},
    "fixed gamma": {"gamma": 0.99},
    "no recomputing": {"recompute_advantages": False},
    "tanh, no LayerNorm": {"activation": "tanh", "layer_norm": False},
}
CONDITIONS: dict[str, dict[str, Any]] = {
    "observations × 100 + 300": {"wrappers": ["benchmarks.studies.recipe:other_observations"]},
    "rewards × 1e-4": {"wrappers": ["benchmarks.studies.recipe:other_rewards(1e-4)"]},
    "rewards × 1e4": {"wrappers": ["benchmarks.studies.recipe:other_rewards(1e4)"]},
    "8 × the environments": {},
}
CHANGES = PARTS | CONDITIONS
_REWARD_FACTORS = {"rewards × 1e-4": 1e-4, "rewards × 1e4": 1e4}

Results = dict[tuple[str, str], list[Result]]


def other_observations(env: Any) -> Any:
    import gymnasium as gym

    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * 100.0 + 300, space)


def other_rewards(env: Any, factor: float) -> Any:
    """A wrapper of our own, since returns are counted beneath Gymnasium's."""
    import gymnasium as gym

    class Scaled(gym.Wrapper):
        def step(self, action: Any) -> Any:
            obs, reward, *rest = self.env.step(action)
            return obs, factor * float(reward), *rest

    return Scaled(env)


def arm_of(task: Task, name: str) -> Arm | None:
    options = {"env": task.env, "total_steps": task.steps} | task.options
    if name == "SB3":
        return Arm(options, task.episodes, "SB3") if task.has_sb3_arm else None
    if name == "tuned":
        return Arm(tuned(task.env) | options, task.episodes) if task.env in TUNED else None
    change = CHANGES.get(name, {})
    if name == "8 × the environments":
        change = {"num_envs": 8 * recipe({"total_steps": task.steps})["num_envs"]}
    wrappers = {"wrappers": [*options.get("wrappers", ()), *change.get("wrappers", ())]}
    preset = {"preset": "textbook" if name == "textbook" else "none"}
    return Arm(options | change | wrappers | preset, task.episodes)


def measure(task: str, name: str, seed: int) -> Result:
    arm = arm_of(TASKS[task], name)
    assert arm
    if arm.program == "SB3":
        from benchmarks.studies.sb3 import train_with_defaults

        result = train_with_defaults(arm.options, arm.episodes, seed)
    else:
        result = train(arm, seed)
    unit = _REWARD_FACTORS.get(name, 1)
    known = [i for i, value in enumerate(result["episode_return"]) if value is not None]
    kept = sorted({known[round(at)] for at in np.linspace(0, len(known) - 1, POINTS)})
    return {
        **{"task": task, "arm": name, "seed": seed, "final": _short(result["final"] / unit)},
        "env_steps": [result["env_steps"][i] for i in kept],
        "episode_return": [_short(result["episode_return"][i] / unit) for i in kept],
        "cpu_seconds": [round(result["cpu_seconds"][i], 1) for i in kept],
        "cpu": cpu_type(),
    }


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def stored() -> Results:
    results = defaultdict(list)
    for row in map(json.loads, STORE.read_text().splitlines() if STORE.exists() else ()):
        results[row["task"], row["arm"]].append(row)
    return results


def run_missing(tasks: list[str], arms: list[str], seeds: int, workers: int) -> None:
    done = {(*key, row["seed"]) for key, rows in stored().items() for row in rows}
    pairs = [(task, arm) for task in tasks for arm in arms if arm_of(TASKS[task], arm)]
    jobs = [(*pair, FIRST_SEED + n) for n in range(seeds) for pair in pairs]
    start_without_thread_pools()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in as_completed([pool.submit(measure, *job) for job in jobs if job not in done]):
            with STORE.open("a") as file:
                file.write(json.dumps(job.result(), separators=(",", ":")) + "\n")


def cell(results: list[Result]) -> str:
    if not results:
        return ""
    finals = figures.finals(results)
    if len(finals) < 5:  # too few for an interval
        return "; ".join(f"{x:,.{_digits(finals)}f}" for x in sorted(finals))
    return figures.iqm_cell(finals, _digits(finals))


def timed_cell(results: list[Result], cpu: str) -> str:
    """Seconds on different CPUs do not compare, so only those on this one count."""
    seconds = [result["cpu_seconds"][-1] for result in results if result["cpu"] == cpu]
    return cell(results) + (f", {np.median(seconds):.3g} s" if seconds else "")


def mean_of_curve(results: list[Result]) -> str:
    """The training return over the whole run, which is steadier than the final score."""
    if not results:
        return ""
    means = figures.curves(results)[1].mean(axis=1)
    return figures.cell(means, _digits(means))


def _digits(values: np.ndarray) -> int:
    return 0 if abs(values).max() >= 50 else 1 if abs(values).max() >= 2 else 2


def seconds_to_match(results: list[Result], goal: float | None) -> str:
    """Until the training return first reaches it; the median."""
    if goal is None:
        return ""
    pairs = (zip(own["cpu_seconds"], own["episode_return"], strict=True) for own in results)
    seconds = np.median([next((s for s, x in own if x >= goal), math.inf) for own in pairs])
    return f"{seconds:.1f} s" if seconds < math.inf else "not reached"


def report(results: Results) -> None:
    names, rows = [name for name in TASKS if results[name, "recipe"] and name not in SHORT], []
    cpu = statistics.mode(row["cpu"] for rows in results.values() for row in rows)
    print(f"Seconds are from: {cpu}", end="\n\n")
    figure, axes = figures.grid(math.ceil(len(names) / 4), 4)
    for name, panel in zip(names, axes.flat, strict=False):
        task, own = TASKS[name], results[name, "recipe"]
        baselines = {arm: timed_cell(results[name, arm], cpu) for arm in BASELINES}
        ends = [result["episode_return"][-1] for result in results[name, "tuned"]]
        goal = float(np.median(ends)) if ends else None
        if name in AS_PRESETS and len(ends) < 5:
            now = f"; now {baselines['tuned']}" if ends else ""
            baselines["tuned"] = f"{AS_PRESETS[name]} †{now}"
            goal = float(AS_PRESETS[name].split()[0].replace(",", ""))
        scores = timed_cell(own, cpu), f"{min(figures.finals(own)):,.4g}", *baselines.values()
        last = seconds_to_match(own, goal), task.published
        rows.append([name + " *" * task.is_seen, f"{task.steps:,}", *scores, *last])
        for color, arm in enumerate(("recipe", *BASELINES)):
            if results[name, arm]:
                figures.draw_band(panel, results[name, arm], arm, color=f"C{color}")
        panel.set_title(name)
    for unused in axes.flat[len(names) :]:
        unused.remove()
    header = "Task", "Steps", "Recipe", "Worst seed", *BASELINES, "To match", "Published"
    figures.print_table(header, rows)
    figures.save(figure, "scores")
    for changes, figure_of in (PARTS, mean_of_curve), (PARTS, cell), (CONDITIONS, mean_of_curve):
        changed = [name for name in TASKS if any(results[name, arm] for arm in changes)]
        arms = "recipe", *changes
        rows = [
            [
                name + " *" * TASKS[name].is_seen,
                *(figure_of(results[name, arm]) for arm in arms),
            ]
            for name in changed
        ]
        figures.print_table(["Task", *arms], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {', '.join(TASKS)}")
    parser.add_argument("--arms", nargs="+", choices=["recipe", *BASELINES, *CHANGES])
    parser.add_argument("--seeds", type=int, default=5, help="0 only prints the tables")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    flags = parser.parse_args()
    if unknown := set(flags.tasks) - TASKS.keys():
        parser.error(f"unknown tasks: {', '.join(unknown)}")
    arms = flags.arms or ["recipe", *BASELINES]
    tasks = flags.tasks or [name for name in TASKS if name not in SHORT]
    run_missing(tasks, arms, flags.seeds, flags.workers)
    report(stored())
