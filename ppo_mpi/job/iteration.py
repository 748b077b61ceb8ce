"""A live run: the steps of an iteration that the trainer's loop names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.algorithms.training import Training
from ppo_mpi.batch.plan import batch_rows
from ppo_mpi.envs.group import Call
from ppo_mpi.job.boundary import Coordinator
from ppo_mpi.job.changes import IN_ROLLOUT, IN_UPDATE
from ppo_mpi.job.checkpointing import Checkpointer
from ppo_mpi.job.recorder import Recorder
from ppo_mpi.job.requests import PendingRequests
from ppo_mpi.metrics import episodes, timing
from ppo_mpi.storage.folder import RunFolder
from ppo_mpi.tasks.interface import Task
from ppo_mpi.tasks.rollout import Report, Rollout, merged_report


class _Abandoned(Exception):
    """All ranks raise it at the same gradient step."""


@dataclass
class Run:
    """Every method but `end` is collective."""

    context: Context
    task: Task
    training: Training
    coordinator: Coordinator
    checkpointer: Checkpointer
    recorder: Recorder
    pending: PendingRequests
    folder: RunFolder | None
    stopwatch: timing.Stopwatch
    # What this rank is at, by which a resume tells whether a live change can have made it fail.
    stage: str | None = None
    # Whether a stop has ended the iteration before its last epoch.
    _abandoned: bool = False
    _reports: dict[str, Report] = field(default_factory=dict)
    _steps: int = 0

    def begin_iteration(self) -> bool:
        """Agree on the plan, and save a checkpoint if one is due. False if the run has ended."""
        coordinator, checkpointer, self.stage = self.coordinator, self.checkpointer, None
        inside_iteration, limit, due = self.training.cut_short or self._abandoned, None, False
        if self.training.cut_short:
            limit = "max_grad_steps"
        elif not inside_iteration:
            decision = coordinator.agree(before_rollout=True)
            limit, due = decision.limit, decision.checkpoint
            checkpointer.mark_boundary()
            for call in decision.calls:
                self._call_envs(call)
            if decision.calls:
                checkpointer.mark_boundary()
        if limit or coordinator.stop:
            checkpointer.save_at_end(inside_iteration, limit not in (None, "max_minutes"), due)
            self.end("finished" if limit else "stopped", limit or coordinator.stop or "")
            return False
        if due:
            checkpointer.save()
        elif self.folder:
            checkpointer.refresh_policy()
        return True

    def collect(self) -> list[Rollout]:
        """A rollout for each of this rank's shards; counters and reward moments over all."""
        state, plan = self.context.state, self.context.state.plan
        state.iteration, self.stage = state.iteration + 1, IN_ROLLOUT
        self._steps, start = plan.steps_to_collect(state.env_steps), perf_counter()
        with self.training.behaviour_policies():
            rollouts = [
                rollout
                for collector in self.task.collectors
                for rollout in collector.collect(plan.num_envs, self._steps)
            ]
        self.stopwatch.collected(perf_counter() - start, sum(r.seconds_in_env for r in rollouts))

        totals = {name: self._reduced(rollouts, name) for name in self.training.members}
        self._reports = {name: report for name, (report, _) in totals.items()}
        report, finished = totals[self.context.name]  # the first policy's counts for the run
        state.env_steps_before_rollout = state.env_steps
        state.env_steps += report.env_steps
        state.episodes.add([report.episodes], finished)
        return rollouts

    def update(
        self, rollouts: list[Rollout], after_step: Callable[[], object] | None
    ) -> Iterator[dict[str, Any]]:
        """Train on the rollouts, and yield each epoch's row. Each epoch has its own plan."""
        self.stage = IN_UPDATE
        try:
            for due in self.training.epochs(rollouts, self._reports):
                decision = self.coordinator.agree(before_rollout=False)
                self.checkpointer.snapshots.keep_only(decision.sound_boundary)
                if decision.abandon:
                    raise _Abandoned
                if not self.training.may_go_on():
                    return
                rows = sum(sum(epoch.counts) for epoch in due.values())
                row = self.training.train(
                    due, self._step_hook(after_step, rows, decision.steps_between_looks)
                )
                self.stage = None
                yield self.recorder.end_epoch(row)
                self.stage = IN_UPDATE
        except _Abandoned:
            self._abandoned = True

    def end_iteration(self) -> None:
        self.stage = None
        if self._abandoned:
            return
        config, state, world = self.context.config, self.context.state, self.context.world
        of_training = self.training.end_iteration(self._reports)
        of_task = self.task.end_iteration(self._reports[self.context.name])
        (seconds, lap, times), logged = world.reduce(
            (self.stopwatch.lap(), self.pending.logged), _merged_logs
        )
        self.pending.logged = {}
        row = {
            "iteration": state.iteration,
            "epoch": state.epoch,
            "env_steps": state.env_steps,
            "grad_steps": state.grad_steps,
            "skipped_steps": state.skipped_steps,
            **state.episodes.figures(config.info_keys),
            **of_task,
            **{name: getattr(state.plan, name) for name in config.schedule},
            "num_envs": state.plan.num_envs,
            "rollout_steps": self._steps,
            **of_training,
            "seconds": round(seconds, 6),
            "steps_per_second": round((state.env_steps - state.env_steps_before_rollout) / lap, 3),
            **{name: round(t / world.size, 6) for name, t in zip(timing.NAMES, times, strict=True)},
        }
        for key in config.info_keys if state.episodes.count >= episodes.WINDOW else ():
            if row[key] is None:
                self.recorder.warn(f"No recent episode ended with info[{key!r}]. Check info_keys.")
        for name in sorted(row.keys() & logged.keys()):
            self.recorder.warn(f"log({name}=...) is dropped: the run logs {name} itself.")
        row |= {name: value for name, value in logged.items() if name not in row}
        self.recorder.end_iteration(row, self.task.log_rows() if world.is_root else [])
        self._note_best(row)

    def end(self, status: str, reason: str, **details: Any) -> None:
        self.recorder.end_run(status, reason, **details)
        if self.coordinator.leader:
            self.coordinator.leader.ended(status)

    def _step_hook(
        self, callback: Callable[[], object] | None, rows: int, interval: int
    ) -> Callable[[], object] | None:
        """The user's callback; and in a long epoch, a look now and then for a stop."""
        state = self.context.state
        steps = rows / batch_rows(state.plan.batch_size, self.context.config)
        if not callback and steps <= interval:
            return None
        next_look = state.grad_steps + interval

        def hook() -> None:
            nonlocal next_look
            if callback:
                self.stage = None
                callback()
                self.stage = IN_UPDATE
            if state.grad_steps >= next_look:
                decision = self.coordinator.look()
                if decision.abandon:
                    raise _Abandoned
                next_look = state.grad_steps + decision.steps_between_looks

        return hook

    def _reduced(self, rollouts: list[Rollout], policy: str) -> tuple[Report, int]:
        """One policy's report over all shards, and how many episodes ended."""
        reports = [rollout.report for rollout in rollouts if rollout.policy == policy]
        own = [(merged_report([report]), len(report.episodes)) for report in reports]
        return self.context.world.reduce_shards(own, self.context.config.shards, _merged_reports)

    def _call_envs(self, call: Call) -> None:
        def call_each() -> None:
            for collector in self.task.collectors:
                collector.call(call)

        self.context.world.together(call_each)
        self.context.state.calls.append(call)

    def _note_best(self, row: dict[str, Any]) -> None:
        state = self.context.state
        score = row.get("eval_return", state.settled_return)
        if score is not None and (state.best_return is None or score > state.best_return):
            state.best_return = score
            if self.folder and self.checkpointer.snapshots.is_sound():
                self.task.remember_as_best()


def _merged_reports(shards: list[tuple[Report, int]]) -> tuple[Report, int]:
    reports, finished = zip(*shards, strict=True)
    return merged_report(reports), sum(finished)


def _merged_logs(ranks: list[Any]) -> Any:
    """The lowest rank gives the clock, and the value of a name that several log. Times add up."""
    laps, logs = zip(*ranks, strict=True)
    logged: dict[str, Any] = {}
    for values in logs:
        logged |= values | logged
    return (*laps[0][:2], tuple(map(sum, zip(*(lap[2] for lap in laps), strict=True)))), logged
