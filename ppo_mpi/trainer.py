"""The training loop, and the handle that callbacks steer it by."""

import atexit
import os
from collections.abc import Callable, Generator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ppo_mpi.config import LIVE_OPTIONS, OPTIONS, Named
from ppo_mpi.errors import UsageError
from ppo_mpi.job.build import Job
from ppo_mpi.job.requests import PendingRequests
from ppo_mpi.job.start import start_run
from ppo_mpi.launch.caller import Caller, ranks_to_start
from ppo_mpi.metrics.console import Console
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.watchdog import Watchdog, end_job_if_script_fails
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.interface import Task

Row = dict[str, Any]
Callback = Callable[["Trainer", int, int], object]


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
        self._console = Console(world.is_root, world.size)
        with Watchdog(world).guarding():
            options |= {} if env is None else {"env": env}
            self._start = start_run(options, world, self._console, to_start)
        self._config, self._state = self._start.config, self._start.run_state()
        asked = vars(self._config) | self._start.overrides
        self._pending = PendingRequests(
            {name: asked[name] for name in LIVE_OPTIONS}, set(self._config.schedule)
        )
        self._task: Task | None = None
        self._summary: Row | None = None
        self._caller = Caller(self, Trainer, to_start, options) if to_start else None

    def fit(self, callback: Callback | None = None) -> Row:
        """Train to the end, and return the summary.

        `callback(trainer, epoch, total_step)` runs on every rank after each gradient step.
        """
        if self._caller:
            self._caller.in_step = False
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
        state, pending = self._state, self._pending
        after_step = (lambda: callback(self, state.epoch, state.grad_steps)) if callback else None
        with Job(self._start, state, pending, self._world, self._console).running() as run:
            self._config, self._task = run.context.config, run.task
            while run.begin_iteration():
                for row in run.update(run.collect(), after_step):
                    try:
                        if not pending.left:
                            yield state.epoch, row
                    except GeneratorExit:  # the iteration is finished unseen, so all ranks stop
                        if STOP_SIGNALS.insisted:
                            raise
                        pending.left = True
                run.end_iteration()
        self._summary = run.recorder.summary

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
        if self._caller:
            return self._caller.save_policy(Path(path))
        self._begun_task().snapshot().write_for_user(Path(path), self.rank)

    @property
    def model(self) -> Any:
        """The torch.nn.Module, once training has begun. With `ranks`, the caller gets a copy.

        A run with several policies gives a dict of them, by name.
        """
        if self._caller:
            return self._caller.model()
        modules = {name: own.backend.module for name, own in self._begun_task().policies.items()}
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

    def _begun_task(self) -> Task:
        if self._task is None:
            raise UsageError(
                "The model is built when training begins. Use it in a callback, or after fit()."
            )
        return self._task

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
