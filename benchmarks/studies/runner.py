"""Train arms over seeds, one rank a run, and keep each result so that a study can be continued."""

import argparse
import hashlib
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import Console
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.values import read_options
from ppo_mpi.parallel.process import start_without_thread_pools

RESULTS = Path("runs/studies")
IMAGES = Path("docs/images")

Result = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    options: dict[str, Any]
    # Of the final evaluation; with 0, the last training episodes stand for it.
    episodes: int = 20
    program: str = "ppo_mpi"
    seeds: range = range(1, 6)

    def path(self, seed: int) -> Path:
        with Console(is_root=False):  # each run prints its own notices
            config = storable(resolve(read_options(self.options), 1))
        defaults = storable(Config())
        chosen = {name: value for name, value in config.items() if value != defaults[name]}
        key = hashlib.sha256(json.dumps([chosen, self.program], sort_keys=True).encode())
        return RESULTS / f"{config['env']}-{key.hexdigest()[:10]}-{seed}.json"

    def results(self) -> list[Result]:
        return [json.loads(self.path(seed).read_text()) for seed in self.seeds]


def parse_flags(description: str | None, parts: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    flags.parts = flags.parts or parts
    return flags


def run_missing(arms: list[Arm], workers: int) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    jobs = {arm.path(seed): (arm, seed) for arm in arms for seed in arm.seeds}
    start_without_thread_pools()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in [
            pool.submit(_run, path, *job) for path, job in jobs.items() if not path.exists()
        ]:
            job.result()


def _run(path: Path, arm: Arm, seed: int) -> None:
    if path.exists():  # another study has run it in the meantime
        return
    if arm.program == "ppo_mpi":
        result = train(arm, seed)
    else:
        from benchmarks.studies.sb3 import train_sb3

        result = train_sb3(arm.options, seed)
    path.write_text(json.dumps(result))


def train(arm: Arm, seed: int) -> Result:
    from ppo_mpi import Trainer, evaluate_policy

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(out=folder, seed=seed, quiet=True, **arm.options)
        start = None
        for _ in trainer.fitter():
            # On one rank, CPU time is the wall time of a core that nothing else uses.
            start = start or time.process_time()
            trainer.log(cpu_seconds=time.process_time() - start)
        if json.loads(Path(folder, "summary.json").read_text())["status"] != "finished":
            raise SystemExit("A signal stopped a run early, so its result is not kept.")
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        final = rows[-1]["episode_return"]
        if arm.episodes:
            final = evaluate_policy(folder, episodes=arm.episodes, seed=seed)["mean_return"]
    columns = "env_steps", "episode_return", "cpu_seconds", "seconds", "batch_size", "noise_scale"
    curves = {name: [row[name] for row in rows] for name in columns}
    return curves | {"final": final}
