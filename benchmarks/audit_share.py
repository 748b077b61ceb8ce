"""The share of a run's CPU time that goes into auditing its compiled environments, or its network.

python -m benchmarks.audit_share [--iterations 200] [--network]

Each workload trains once, on one rank, after a short run that loads the kernels.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from benchmarks.changed_runs import mlp, small_values
from benchmarks.speed.workloads import CHEETAH, DOCKING, NARROW, PENDULUM, WIDE, Workload
from ppo_mpi import Trainer
from ppo_mpi.kernels.audited import AuditedBackend
from ppo_mpi.kernels.user_code import UserCode
from ppo_mpi.learn.learner import Learner
from ppo_mpi.tasks.compiled import audit, collector, source

SIZES = "env", "num_envs", "rollout_steps", "batch_size", "epochs"
# The audit is these calls, less the playing within them.
TIMED = [
    (source, "_difference", 1),
    (audit.Audit, "__init__", 1),
    (collector.AuditedCollector, "_play_audited", 1),
    (collector.CompiledCollector, "draw_ahead", -1),
    (collector.CompiledCollector, "play_ahead", -1),
]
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


def seconds(
    workload: Workload, steps: int, calls: list[Any], callback: Any = None, **more: Any
) -> tuple[float, float]:
    """In the audit, and in the whole of `fit`."""
    spent = []

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.process_time(), function(*arguments)
            spent.append(sign * (time.process_time() - began))
            return result

        return call

    options = {name: getattr(workload, name) for name in SIZES} | more
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for owner, name, sign in calls:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name), sign)))
        trainer = Trainer(out=folder, preset="none", total_steps=steps, quiet=True, **options)
        gc.collect()  # or the imports' garbage is charged to whatever call happens to collect it
        began = time.process_time()
        assert trainer.fit(callback)["vector"] == "compiled"
        return sum(spent), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--network", action="store_true")
    asked = parser.parse_args()
    runs = [(w, TIMED, "compiled", {}) for w in (NARROW, WIDE, PENDULUM, DOCKING, CHEETAH)]
    if asked.network:
        runs = [(w, OF_NETWORK, *network) for w in (NARROW, WIDE) for network in NETWORKS.items()]
    for workload, calls, kind, options in runs:
        seconds(workload, workload.num_envs, calls, **options)
        steps = asked.iterations * workload.iteration_steps
        spent, whole = seconds(workload, steps, calls, **options)
        print(
            f"{workload.name}, {kind}: {spent:.3f} of {whole:.2f} CPU seconds, {spent / whole:.1%}"
        )


if __name__ == "__main__":
    main()
