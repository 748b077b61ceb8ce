"""Send rows to the logs, the sinks and the screen, and keep the summary."""

import time
from typing import Any

from ppo_mpi.config import Config
from ppo_mpi.job.provenance import record_provenance
from ppo_mpi.job.sinks import Sinks
from ppo_mpi.metrics.console import Console
from ppo_mpi.metrics.table import LossTable
from ppo_mpi.state import RunState
from ppo_mpi.storage.files import FORMAT, finite_or_none, write_json
from ppo_mpi.storage.folder import RunFolder
from ppo_mpi.storage.names import EPOCHS, METRICS, SUMMARY

_SECONDS_BETWEEN_SUMMARIES = 1.0


class Recorder:
    """Every rank has one, and the same summary. Only rank 0's has a folder."""

    def __init__(
        self,
        config: Config,
        state: RunState,
        console: Console,
        folder: RunFolder | None,
        sinks: Sinks | None,
        facts: dict[str, Any],
    ) -> None:
        self._state, self._console, self._folder, self._sinks = state, console, folder, sinks
        self.warn = console.warn
        self._table = LossTable(console.say) if config.verbose else None
        self._facts = {"format": FORMAT, "status": "running"} | facts
        self._next_summary = 0.0
        if folder:
            record_provenance(folder, config, state.iteration, console.warn)
        self._write_summary(sync=False)

    @property
    def summary(self) -> dict[str, Any]:
        state = self._state
        counters = {name: getattr(state, name) for name in ("iteration", "env_steps", "grad_steps")}
        return (
            self._facts | counters | state.metrics | self._facts | {"plan": dict(vars(state.plan))}
        )

    def end_epoch(self, row: dict[str, Any]) -> dict[str, Any]:
        row = self._log(EPOCHS, "epoch", row)
        if self._table:
            self._table.print_row(row)
        return row

    def end_iteration(self, row: dict[str, Any], others: list[tuple[str, dict[str, Any]]]) -> None:
        self._state.metrics = self._log(METRICS, "metrics", row)
        if self._folder:
            for name, other in others:
                self._folder.append(name, finite_or_none(other))
            self._console.progress(self._state.metrics, self._state.plan.total_steps)
            if time.monotonic() >= self._next_summary:
                self._write_summary(sync=False)

    def end_run(self, status: str, reason: str, **details: Any) -> None:
        self._facts |= {"status": status, "reason": reason} | details
        self._console.end_progress()
        self._write_summary(sync=True)

    def _log(self, name: str, kind: str, row: dict[str, Any]) -> dict[str, Any]:
        row = finite_or_none(row)
        if self._folder and self._sinks:
            self._folder.append(name, row)
            self._sinks.write(kind, row)
        return row

    def _write_summary(self, sync: bool) -> None:
        if self._folder:
            self._next_summary = time.monotonic() + _SECONDS_BETWEEN_SUMMARIES
            path = self._folder.path / SUMMARY
            self._facts["out"] = str(self._folder.moved_to or self._facts["out"])
            write_json(path, self.summary, sync)
