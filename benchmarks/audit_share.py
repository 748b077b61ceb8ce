"""The share of a run's CPU time that goes into auditing its compiled environments, or its network.

python -m benchmarks.audit_share [--iterations 200] [--network]

Each workload trains once, on one rank, after a short run that loads the kernels.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median
from typing import Any
from unittest.mock import patch

from numba.core.compiler import Compiler

from benchmarks.changed_runs import mlp, small_values
from benchmarks.speed.workloads import CHEETAH, DOCKING, NARROW, PENDULUM, WIDE, Workload
from ppo_mpi import Trainer
from ppo_mpi.kernels.audited import AuditedBackend
from ppo_mpi.kernels.compiler import inlined
from ppo_mpi.kernels.user_code import UserCode
from ppo_mpi.learn.learner import Learner
from ppo_mpi.tasks.compiled import audit, collector, group, jit, kernel, marks, source

SIZES = "env", "num_envs", "rollout_steps", "batch_size", "epochs"
# The audit is these calls, less the playing within them.
TIMED = [
    (source, "_difference", 1),
    (audit.Audit, "__init__", 1),
    (collector.AuditedCollector, "_play_audited", 1),
    (collector.CompiledCollector, "draw_ahead", -1),
    (collector.CompiledCollector, "play_ahead", -1),
]
PLAYING = [(group.CompiledEnvs, "play", 1)]
OF_NETWORK = [
    (Learner, "follow", 1),
    (AuditedBackend, "audit", 1),
    (AuditedBackend, "try_out", 1),
    (UserCode, "share", 1),
]
NETWORKS: dict[str, dict[str, Any]] = {
    "built-in": {},
    "extra_loss": {"extra_loss": small_values},
    "own model": {"model": mlp, "networks": "dual"},
    "own model and a callback": {"model": mlp, "networks": "dual", "callback": lambda *_: None},
}


@contextmanager
def timing(calls: list[Any]) -> Iterator[list[float]]:
    """The CPU seconds of each call, with its sign."""
    spent: list[float] = []

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.process_time(), function(*arguments)
            spent.append(sign * (time.process_time() - began))
            return result

        return call

    with ExitStack() as patches:
        for owner, name, sign in calls:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name), sign)))
        yield spent


def seconds(calls: list[Any], callback: Any = None, **options: Any) -> tuple[float, float]:
    """In the audit, and in the whole of `fit`."""
    with tempfile.TemporaryDirectory() as folder, timing(calls) as spent:
        trainer = Trainer(out=folder, quiet=True, **options)
        gc.collect()  # or the imports' garbage is charged to whatever call happens to collect it
        began = time.process_time()
        assert trainer.fit(callback)["vector"] == "compiled"
        return sum(spent), time.process_time() - began


@contextmanager
def unmarked() -> Iterator[None]:
    """Environments that are compiled meanwhile mark no cases."""
    finish = jit.Functions.finish
    with (
        patch.object(marks, "MarkingCompiler", Compiler),
        patch.object(kernel, "mark_step", inlined(lambda *_: None)),
        patch.object(jit.Functions, "finish", lambda self: self.note("unmarked") or finish(self)),
    ):
        yield


def share_of_marking(**options: Any) -> float:
    """Of compiled play. One run is trained with marks and without, taking turns for 40 rollouts."""
    with tempfile.TemporaryDirectory() as folder, timing(PLAYING) as spent:
        options |= {"epochs": 1, "quiet": True}
        first, second = (Trainer(out=f"{folder}/{name}", **options).fitter() for name in "ab")
        with closing(first), closing(second):
            next(first)
            with unmarked():
                next(second)
            for _ in zip(range(40), first, second, strict=False):
                pass
            pairs = zip(spent[2::2], spent[3::2], strict=False)
            return median(1 - without / marked for marked, without in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--network", action="store_true")
    asked = parser.parse_args()

    def sized(workload: Workload) -> dict[str, Any]:
        steps = asked.iterations * workload.iteration_steps
        return {n: getattr(workload, n) for n in SIZES} | {
            "preset": "textbook",
            "total_steps": steps,
        }

    runs = {f"{env}, by default": {"env": env} for env in ("CartPole-v1", "Pendulum-v1")}
    runs |= {w.name: sized(w) for w in (NARROW, WIDE, PENDULUM, DOCKING, CHEETAH)}
    if asked.network:
        runs = {f"{w.name}, {k}": sized(w) | o for w in (NARROW, WIDE) for k, o in NETWORKS.items()}
    for name, options in runs.items():
        seconds([], **options | {"total_steps": 64})
        if asked.network:
            spent, whole = seconds(OF_NETWORK, **options)
        else:
            with timing(PLAYING) as playing:
                spent, whole = seconds(TIMED, **options)
            spent += max(0, share_of_marking(**options)) * sum(playing)
        print(f"{name}: {spent:.3f} of {whole:.2f} CPU seconds, {spent / whole:.1%}")


if __name__ == "__main__":
    main()
