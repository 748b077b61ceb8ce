"""The peers' side of the harness: read the request, time iterations, write the result."""

import json
import sys
import time
from pathlib import Path

from benchmarks.speed.workloads import WORKLOADS


class Stopwatch:
    """Takes the request from the command line, and records rows as ppo_mpi's metrics do."""

    def __init__(self) -> None:
        request = json.loads(sys.argv[1])
        self.workload = WORKLOADS[request["workload"]]
        self.setting = request["setting"]
        self.seconds = request["seconds"]
        self._out = Path(request["out"])
        self._rows: list[dict[str, float]] = []

    def start(self) -> None:
        """Call just before the first env step."""
        self._started_at = time.time()
        self._origin = time.perf_counter()

    def end_iteration(self, env_steps: int, grad_steps: int) -> None:
        seconds = time.perf_counter() - self._origin
        self._rows.append({"env_steps": env_steps, "grad_steps": grad_steps, "seconds": seconds})

    @property
    def done(self) -> bool:
        rows = self._rows
        return len(rows) > 1 and rows[-1]["seconds"] - rows[0]["seconds"] >= self.seconds

    def write(self) -> None:
        self._out.write_text(json.dumps({"started_at": self._started_at, "rows": self._rows}))
