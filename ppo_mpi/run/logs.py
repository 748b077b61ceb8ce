"""Send each row to the logs, the sinks and the screen, and keep the summary."""

import time
from time import perf_counter
from typing import Any

from ppo_mpi.base.files import EPOCHS, FORMAT, METRICS, SUMMARY, finite_or_none, write_json
from ppo_mpi.base.messages import Console, LossTable, log
from ppo_mpi.config.plan import plan_values
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import RunState
from ppo_mpi.parallel.world import World
from ppo_mpi.run.folder import RunFolder
from ppo_mpi.run.sinks import Sinks

Row = dict[str, Any]
_SECONDS_BETWEEN_SUMMARIES = 1.0
# Learning is all that is left over, so it includes logging, callbacks and checkpoints.
_TIMES = "time_env", "time_act", "time_learn", "time_wait"


class Logs:
    """Every rank has one, and the same summary. Only rank 0's has a folder and open sinks."""

    def __init__(
        self,
        state: RunState,
        world: World,
        console: Console,
        folder: RunFolder | None,
        sinks: Sinks,
        facts: Row,
    ) -> None:
        self._state, self._world, self._console = state, world, console
        self._folder, self._sinks = folder, sinks
        self._table = LossTable(log.info) if state.plan.verbose else None
        self.facts: Row = {"format": FORMAT, "status": "running"} | facts
        self._next_summary = 0.0
        self._origin = perf_counter() - state.metrics.get("seconds", 0.0)
        self._lap, self._waited = perf_counter(), world.pulse.seconds_waited
        # The row of the latest epoch that trained the policy.
        self.latest_epoch: Row = {}
        # Of this iteration's rollout.
        self.seconds_collecting = self.seconds_in_env = 0.0

    @property
    def summary(self) -> Row:
        state = self._state
        counters = {name: getattr(state, name) for name in ("iteration", "env_steps", "grad_steps")}
        plan = {"plan": plan_values(state.plan)}
        return self.facts | counters | state.metrics | self.facts | plan

    def end_epoch(self, row: Row) -> Row:
        row = self._log(EPOCHS, "epoch", row)
        if "approx_kl" in row:
            self.latest_epoch = row
        if self._table:
            self._table.print_row(row)
        return row

    def end_iteration(self, row: Row, logged: Row, others: list[tuple[str, Row]]) -> Row:
        """Collective. Adds the clock's columns, and those that any rank's user has `logged`."""
        state, world = self._state, self._world
        (seconds, lap, times), logged = world.reduce((self._read_clock(), logged), _merged)
        row |= {
            "seconds": round(seconds, 6),
            "steps_per_second": round((state.env_steps - state.env_steps_before_rollout) / lap, 3),
            **{name: round(t / world.size, 6) for name, t in zip(_TIMES, times, strict=True)},
        }
        if taken := row.keys() & logged.keys():
            raise UsageError(f"The trainer logs {min(taken)} itself. Choose another name.")
        state.metrics = self._log(METRICS, "metrics", row | logged)
        if self._folder:
            for name, other in others:
                self._folder.append(name, finite_or_none(other))
            # The size in force: a short last rollout may end in a minibatch of any size.
            shown = self.latest_epoch | state.metrics | {"batch_size": state.plan.batch_size}
            self._console.progress(shown, state.plan.total_steps)
            if time.monotonic() >= self._next_summary:
                self.write_summary()
        return row

    def write_summary(self, sync: bool = False, **facts: Any) -> None:
        self.facts |= facts
        if self._folder:
            self._next_summary = time.monotonic() + _SECONDS_BETWEEN_SUMMARIES
            path = self._folder.path / SUMMARY
            self.facts["out"] = str(self._folder.out)
            write_json(path, self.summary, sync)

    def _log(self, name: str, kind: str, row: Row) -> Row:
        row = finite_or_none(row)
        if self._folder:
            self._folder.append(name, row)
            self._sinks.write(kind, row)
        return row

    def _read_clock(self) -> tuple[float, float, tuple[float, ...]]:
        """Seconds in the run and in this iteration, and the latter's parts, as in _TIMES."""
        now, waited = perf_counter(), self._world.pulse.seconds_waited
        seconds, waiting = now - self._lap, waited - self._waited
        self._lap, self._waited = now, waited
        collecting, in_env = self.seconds_collecting, self.seconds_in_env
        parts = in_env, collecting - in_env, seconds - collecting - waiting, waiting
        return now - self._origin, seconds, parts


def _merged(ranks: list[Any]) -> Any:
    """The lowest rank gives the clock, and the value of a name that several log. Times add up."""
    laps, logs = zip(*ranks, strict=True)
    logged: dict[str, Any] = {}
    for values in logs:
        logged |= values | logged
    return (*laps[0][:2], tuple(map(sum, zip(*(lap[2] for lap in laps), strict=True)))), logged
