"""The training loop, top to bottom; and then the `Trainer` that users hold."""

import atexit
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from time import perf_counter
from typing import Any

from ppo_mpi.base.messages import Console, log
from ppo_mpi.buffers.metrics import merge_reports
from ppo_mpi.config.options import LIVE_OPTIONS, OPTIONS, Named
from ppo_mpi.config.plan import batch_rows, steps_to_collect
from ppo_mpi.errors import UsageError
from ppo_mpi.launch.caller import Caller, ranks_to_start
from ppo_mpi.learn.learner import by_policy, over_policies
from ppo_mpi.learn.rollout import Report, Rollout, reduced_report
from ppo_mpi.learn.steps import AfterStep
from ppo_mpi.parallel.process import launcher_size
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.watchdog import Watchdog, end_job_if_script_fails
from ppo_mpi.parallel.world import World
from ppo_mpi.run.failures import IN_ROLLOUT, IN_UPDATE
from ppo_mpi.run.handover import Handover
from ppo_mpi.run.preview import Preview
from ppo_mpi.run.run import Run
from ppo_mpi.run.start import start_run
from ppo_mpi.run.steering import Abandoned, PendingRequests
from ppo_mpi.tasks.task import Task

Row = dict[str, Any]
Callback = Callable[["Trainer", int, int], object]
StepCallback = Callable[[], object] | None


def train(run: Run, callback: StepCallback) -> Iterator[Row]:
    """Every rank runs this, and takes the same turns. It yields the row of each epoch."""
    while True:
        decision = run.steering.agree(before_rollout=True)
        for call in decision.calls:
            run.call_envs(call)
        if decision.limit or run.steering.stop:
            return run.end(decision.limit, decision.checkpoint)
        if decision.checkpoint:
            run.save(decision.checkpoint)

        steps = steps_to_collect(run.state.plan, run.state.env_steps)
        reports = _collect(run, steps)
        try:
            is_whole = yield from _learn(run, callback)
        except Abandoned:
            return run.end(None, at_boundary=False)
        _end_iteration(run, reports, steps)
        if not is_whole:
            return run.end("max_grad_steps", at_boundary=False)


def _collect(run: Run, steps: int) -> dict[str, Report]:
    """Hand each policy's learner a rollout from each of this rank's shards.

    Returns each policy's report, which is over all shards. Most runs have one policy.
    """
    state, world, began = run.state, run.world, perf_counter()
    waited = world.pulse.seconds_waited
    state.iteration, world.pulse.stage = state.iteration + 1, IN_ROLLOUT
    run.follow()
    rollouts: list[Rollout] = []
    with ExitStack() as stale:
        for learner in run.learners.values() if state.plan.staleness else ():
            stale.enter_context(learner.history.behaviour_policy())
        for collector in run.task.collectors:
            rollouts += collector.collect(state.plan.num_envs, steps)
    run.logs.seconds_collecting = perf_counter() - began - (world.pulse.seconds_waited - waited)
    run.logs.seconds_in_env = sum(rollout.seconds_in_env for rollout in rollouts)

    run.follow()
    reports: dict[str, Report] = {}
    for name, learner in run.learners.items():
        own = [rollout for rollout in rollouts if rollout.policy == name]
        report, episodes = reduced_report(own, world, state.plan.shards)
        if not reports:  # the first policy's counts for the run
            state.env_steps_before_rollout = state.env_steps
            state.env_steps += report.env_steps
            state.episodes.add(report.episodes, episodes)
        reports[name] = report
        learner.begin_iteration(own, report)
    return reports


def _learn(run: Run, callback: StepCallback) -> Generator[Row, None, bool]:
    """Train epoch by epoch, each under its own plan. False if max_grad_steps cut that short."""
    state, learners, pulse = run.state, run.learners, run.world.pulse

    def after_step() -> None:
        if callback:
            pulse.stage = None
            callback()
            pulse.stage = IN_UPDATE
            run.follow()
        if is_long:
            run.steering.look()

    between = AfterStep(after_step, None if callback else run.steering.steps_until_look)
    pulse.stage, is_whole, is_long = IN_UPDATE, True, False
    while due := {name: data for name, own in learners.items() if (data := own.next_epoch())}:
        run.steering.agree(before_rollout=False)
        if state.out_of_grad_steps or not is_whole:
            return False
        state.epoch += 1
        rows = sum(sum(data.counts) for data in due.values())
        is_long = run.steering.looks_within(rows / batch_rows(state.plan.batch_size, state.plan))
        trained = {
            name: learners[name].train(data, between if callback or is_long else None)
            for name, data in due.items()
            if not state.out_of_grad_steps
        }
        is_whole = all(name in trained and not learners[name].cut_short for name in due)
        pulse.stage = None
        yield run.logs.end_epoch(over_policies(trained))
        pulse.stage = IN_UPDATE
    return is_whole


def _end_iteration(run: Run, reports: dict[str, Report], steps: int) -> None:
    """Move the normalisers, evaluate if that is due, and log the row of metrics.jsonl."""
    state, plan, task, learners = run.state, run.state.plan, run.task, run.learners
    run.world.pulse.stage = None
    learned = {name: learner.end_iteration(reports[name]) for name, learner in learners.items()}
    buffers = {name: learner.buffer_metrics() for name, learner in learners.items()}
    scores = dict.fromkeys(task.score_names if plan.eval_every else ())
    if state.passed_multiple_of(plan.eval_every):
        scores = task.evaluate()
    row = {
        "iteration": state.iteration,
        "epoch": state.epoch,
        "env_steps": state.env_steps,
        "grad_steps": state.grad_steps,
        "skipped_steps": state.skipped_steps,
        **state.episodes.figures(plan.info_keys),
        **task.end_iteration(next(iter(reports.values()))),
        **{f"eval_{name}": score for name, score in scores.items()},
        **{name: getattr(plan, name) for name in plan.schedule},
        "num_envs": plan.num_envs,
        "rollout_steps": steps,
        **over_policies(learned, {name: report.samples for name, report in reports.items()}),
    }
    if plan.replay_iterations > 1:
        row |= merge_reports(list(buffers.values()))
        each = {name: merge_reports([own]) for name, own in buffers.items()}
        row |= by_policy(each) if len(each) > 1 else {}
    if doubt := state.doubt_about_info(row):
        log.warning(doubt)
    if cause := task.diagnose(next(iter(reports.values())), run.logs.latest_epoch):
        log.warning(cause)
    logged, run.pending.logged = run.pending.logged, {}
    row = run.logs.end_iteration(row, logged, task.log_rows())
    run.saver.end_iteration(row.get("eval_return", state.settled_return))


class Trainer:
    """Trains once. Make it, and call `fit` or `fitter`, on every rank of `comm`.

    With `ranks`, one process does so, and the trainer starts that many ranks itself.
    Every option is a keyword, and reads as an attribute. Live ones can also be assigned.
    """

    def __init__(
        self,
        env: Named | None = None,
        *,
        comm: Any = None,
        ranks: int | None = None,
        **options: Any,
    ) -> None:
        self._world = world = World(comm)
        end_job_if_script_fails(world)
        to_start = ranks_to_start(ranks, comm, world)
        # Open MPI gives its ranks a terminal even when the job's own output is a file.
        self._console = Console(world.is_root, may_draw=world.size == 1 and not launcher_size())
        with self._console, Watchdog(world).guarding():
            options |= {} if env is None else {"env": env}
            self._start = start_run(options, world, self._console, to_start)
        self._config, self._state = self._start.config, self._start.run_state()
        asked = vars(self._config) | self._start.overrides
        moving = {*self._config.schedule, *self._start.chosen.keys() & LIVE_OPTIONS}
        self._pending = PendingRequests({name: asked[name] for name in LIVE_OPTIONS}, moving)
        self._task: Task | None = None
        # The model before training, once it is asked for; or on a rank, what its caller did to it.
        self._preview: Preview | None = None
        self._from_caller = Handover()
        self._summary: Row | None = None
        self._yields_to_user, self._has_started = True, False
        self._caller = Caller(self, Trainer, to_start, options) if to_start else None

    def fit(self, callback: Callback | None = None) -> Row:
        """Train to the end, and return the summary.

        `callback(trainer, epoch, total_step)` runs on every rank after each gradient step.
        """
        if self._caller:
            self._caller.in_step = False
        self._yields_to_user = False
        for _ in self.fitter(callback):
            pass
        return self._summary or {}

    def fitter(self, callback: Callback | None = None) -> Generator[tuple[int, Row], None, None]:
        """Train, and yield each epoch with its row. Leaving the loop on any rank stops the run."""
        if self._summary is not None:
            raise UsageError("This Trainer has run. Continue with Trainer(resume=trainer.out).")
        self._summary = {}
        return _closed_at_exit((self._caller.train if self._caller else self._train)(callback))

    def _train(self, callback: Callback | None) -> Generator[tuple[int, Row], None, None]:
        state, pending, self._has_started = self._state, self._pending, True
        after_step = (lambda: callback(self, state.epoch, state.grad_steps)) if callback else None
        parts = self._start, state, pending, self._world, self._console, self._handover()
        with Run(*parts, callback).opened() as run:
            self._config, self._task, self._preview = run.task.config, run.task, None
            for row in train(run, after_step):
                try:
                    if not pending.left:
                        yield state.epoch, row
                except GeneratorExit:  # the iteration is finished unseen, so all ranks stop
                    if STOP_SIGNALS.insisted:
                        raise
                    pending.left = True
                if self._yields_to_user:
                    run.follow()
        self._summary = run.logs.summary

    def set_params(self, **values: Any) -> None:
        """Ask for new values of live options, from the next boundary. Rank 0's request counts."""
        self._pending.set_params(values)

    def stop(self) -> None:
        """On any rank: stop all ranks, with a checkpoint, when this iteration ends."""
        self._pending.stop = True

    def call_envs(self, name: str, *arguments: Any) -> None:
        """Call a method of every environment before the next rollout. Rank 0's calls count."""
        self._pending.call_envs(name, arguments)

    def log(self, **values: Any) -> None:
        """Add columns to this iteration's row of metrics.jsonl."""
        self._pending.log(values)

    def save_policy(self, path: str | os.PathLike[str]) -> None:
        """Write the present weights as a policy file, for `load_policy` and `warm_start`."""
        if self._caller and self._caller.has_begun:
            return self._caller.save_policy(Path(path))
        self._present_task().stored_policy().write_for_user(Path(path), self.rank)

    @property
    def model(self) -> Any:
        """The torch.nn.Module; with several policies, a dict of them by name.

        Before `fit`, any rank may ask for it alone, and training starts from what rank 0 does to
        it. With `ranks`, the caller gets a copy once training has begun.
        """
        if self._caller and self._caller.has_begun:
            return self._caller.model()
        modules = {name: own.backend.module for name, own in self._present_task().policies.items()}
        return modules if len(modules) > 1 else modules.popitem()[1]

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def out(self) -> Path | None:
        """The run folder; without the `out` option, None until training begins."""
        return self._start.out

    metrics: Row  # the latest row of metrics.jsonl
    env_steps: int
    grad_steps: int
    user_state: Row  # rank 0's is checkpointed

    def _present_task(self) -> Task:
        if self._task:
            return self._task
        if self._preview is None:
            if self._has_started:
                raise UsageError("There is no model while fit starts, or after it failed to.")
            ranks = self._caller.ranks if self._caller else self._world.size
            with self._console:
                self._preview = Preview(self._start, self._state, ranks, self.rank)
        return self._preview.task

    def _handover(self) -> Handover:
        with self._console:
            return self._preview.handover() if self._preview else self._from_caller

    def __getattr__(self, name: str) -> Any:
        if name in ("metrics", "env_steps", "grad_steps", "user_state"):
            return getattr(self._state, name)
        if name in OPTIONS:
            return self._pending.asked.get(name, getattr(self._config, name))
        raise AttributeError(f"'Trainer' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            self.set_params(**{name: value})
        elif name == "user_state":
            self._state.user_state = dict(value)
        elif name in ("metrics", "env_steps", "grad_steps"):
            raise AttributeError(f"Trainer.{name} cannot be set.")
        elif name[0] != "_" and (near := get_close_matches(name, LIVE_OPTIONS, 1, 0.85)):
            raise UsageError(f"Trainer has no option {name!r}. Did you mean {near[0]}?")
        else:
            super().__setattr__(name, value)


def _closed_at_exit(epochs: Generator[Any, None, None]) -> Generator[Any, None, None]:
    # A rank that exits with the loop suspended must still finish it, before MPI shuts down.
    atexit.register(epochs.close)
    try:
        yield from epochs
    finally:
        atexit.unregister(epochs.close)
