"""The share of a run's CPU time that goes into auditing its compiled environments.

python -m benchmarks.audit_share [--iterations 200]

Each workload trains once, on one rank, after a short run that loads the kernels.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from benchmarks.speed.workloads import CHEETAH, DOCKING, NARROW, PENDULUM, WIDE, Workload
from ppo_mpi import Trainer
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


def seconds(workload: Workload, steps: int) -> tuple[float, float]:
    """In the audit, and in the whole of `fit`."""
    spent = []

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.process_time(), function(*arguments)
            spent.append(sign * (time.process_time() - began))
            return result

        return call

    options = {name: getattr(workload, name) for name in SIZES}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for owner, name, sign in TIMED:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name), sign)))
        trainer = Trainer(out=folder, preset="none", total_steps=steps, quiet=True, **options)
        began = time.process_time()
        assert trainer.fit()["vector"] == "compiled"
        return sum(spent), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200)
    iterations = parser.parse_args().iterations
    for workload in NARROW, WIDE, PENDULUM, DOCKING, CHEETAH:
        seconds(workload, workload.num_envs)
        spent, whole = seconds(workload, iterations * workload.iteration_steps)
        print(f"{workload.name}: {spent:.3f} of {whole:.2f} CPU seconds, {spent / whole:.1%}")


if __name__ == "__main__":
    main()
