"""Search for better values of the recipe with Optuna, on short runs of the tasks that it may see.

Each call adds trials to one stored study, so several can run at once. The first trial is the
recipe as it is. A single trial is noisy, so the report also fits a slope for each option.
"""

import argparse
from typing import Any

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.studies import figures
from benchmarks.studies.runner import RESULTS, Arm, train
from benchmarks.studies.tasks import TASKS

FIRST_SEED = 100
# The steps of a short run, and the scores that count as 0 and 1.
SHORT_RUNS = {
    "continuous": {
        "Hopper": (100_000, 0, 3000),
        "HalfCheetah": (150_000, 0, 5000),
        "walker-walk": (100_000, 0, 500),
        "Ant": (200_000, 0, 1500),
    },
    "discrete": {
        "CartPole": (15_000, 0, 500),
        "MountainCar": (150_000, -200, -100),
        "Breakout": (150_000, 0, 12),
    },
}
SPACE: dict[str, Any] = {
    "lr": FloatDistribution(5e-4, 4e-3, log=True),
    "epochs": IntDistribution(3, 10),
    "gamma": FloatDistribution(0.97, 0.995),
    "gae_lambda": FloatDistribution(0.55, 0.9),
    "clip": FloatDistribution(0.15, 0.5, log=True),
    "kl_coef": FloatDistribution(0.1, 2, log=True),
    "ent_coef": FloatDistribution(1e-3, 0.04, log=True),
    "novelty": FloatDistribution(0.001, 0.05, log=True),
    "log_std": FloatDistribution(-1.2, 0),
}


def score(trial: optuna.Trial, kind: str) -> float:
    scores = []
    for name, (steps, low, high) in SHORT_RUNS[kind].items():
        task = TASKS[name]
        assert task.is_seen
        options = {"env": task.env, "total_steps": steps, "preset": "none", "shards": 1}
        arm = Arm(options | task.options | trial.params, task.episodes)
        final = train(arm, FIRST_SEED + trial.number)["final"]
        trial.set_user_attr(name, final)
        scores.append((final - low) / (high - low))
    return float(np.mean(scores))


def report(study: optuna.Study, space: dict[str, Any], tasks: list[str]) -> None:
    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    rows = [[t.value, *map(t.user_attrs.get, tasks), *map(t.params.get, space)] for t in trials]
    shown = [["" if x is None else f"{x:.4g}" for x in row] for row in sorted(rows, reverse=True)]
    figures.print_table(["Score", *tasks, *space], shown)
    table = np.array([row for row in rows if None not in row])
    if len(table) < len(space) + 3:
        return
    values, is_log = table[:, 1 + len(tasks) :], [own.log for own in space.values()]
    values[:, is_log] = np.log(values[:, is_log])
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    slopes = np.linalg.lstsq(values, table[:, : 1 + len(tasks)], rcond=None)[0]
    shown = [[name, *(f"{x:+.3g}" for x in row)] for name, row in zip(space, slopes, strict=True)]
    figures.print_table(["A deviation more of", "Score", *tasks], shown)


def search(kind: str, trials: int) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    storage = JournalStorage(JournalFileBackend(str(RESULTS / "search.log")))
    sampler = optuna.samplers.TPESampler(n_startup_trials=14, multivariate=True, constant_liar=True)
    study = optuna.create_study(
        storage=storage, sampler=sampler, study_name=kind, direction="maximize", load_if_exists=True
    )
    space = {name: own for name, own in SPACE.items() if kind == "continuous" or name != "log_std"}
    for _ in range(trials):
        trial = study.ask(space if study.trials else {})
        study.tell(trial, score(trial, kind))
    report(study, space, list(SHORT_RUNS[kind]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SHORT_RUNS, help="of actions")
    parser.add_argument("--trials", type=int, default=20, help="0 only prints the report")
    search(**vars(parser.parse_args()))
