"""The scores of the multi-agent presets: python -m benchmarks.studies.agents [TASK...]

Each run has one rank. Started again, it skips what is finished and resumes the rest.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from ppo_mpi import Trainer, evaluate_policy

SEEDS = (1, 2, 3)
SPREAD = {"env": "mpe2.simple_spread_v4:parallel_env", "total_steps": 500_000}
TALK = {"env": "mpe2.simple_speaker_listener_v4:parallel_env", "total_steps": 200_000}
TALK |= {"central_critic": True}
SMALL = {"colors": 2, "hand_size": 2, "max_information_tokens": 3, "max_life_tokens": 1}
TASKS: dict[str, dict[str, Any]] = {
    "four": {"env": "pettingzoo.classic.connect_four_v3:env"},
    "hanabi": {
        "env": "pettingzoo.classic.hanabi_v5:env",
        "env_kwargs": SMALL,
        "total_steps": 10**6,
    },
    "spread": SPREAD,
    "spread-central": SPREAD | {"central_critic": True},
    "talk": TALK,
    "talk-deaf": TALK | {"wrappers": ["benchmarks.studies.agents:deaf"]},
}


def deaf(env: Any) -> Any:
    """The speaker always says the same, whatever its policy chooses."""
    step = env.step
    env.step = lambda actions: step(actions | {"speaker_0": np.int64(0)})
    return env


def score(task: str, seed: int, folder: Path) -> dict[str, Any]:
    run, result = folder / f"{task}-{seed}", folder / f"{task}-{seed}.json"
    if not result.exists():
        began = time.process_time()
        if Trainer(resume=run, seed=seed, quiet=True, **TASKS[task]).fit()["status"] != "finished":
            raise SystemExit(f"{run} was stopped before its end, so it has no score yet.")
        seconds = time.process_time() - began
        episodes, opponent = (2000, "random") if task == "four" else (400, None)
        found = evaluate_policy(run, episodes, opponent=opponent)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        share = sum(row["time_env"] for row in rows) / rows[-1]["seconds"]
        result.write_text(json.dumps(found | {"cpu_seconds": seconds, "env_share": share}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs/agents"))
    flags = parser.parse_args()
    for task in flags.tasks:
        scores = [score(task, seed, flags.out) for seed in flags.seeds]
        cells = [f"{found['mean_return']:.2f}" for found in scores]
        if task == "four":
            seats = (found["agents"].values() for found in scores)
            cells = [" / ".join(f"{s['wins'] / s['episodes']:.1%}" for s in own) for own in seats]
        seconds, share = (mean(found[k] for found in scores) for k in ("cpu_seconds", "env_share"))
        print(f"| {task} | {'; '.join(cells)} | {seconds:.0f} s | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
