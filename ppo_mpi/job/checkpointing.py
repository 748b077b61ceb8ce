"""Save a boundary's state through rank 0, one rank's share at a time; and deal one out again."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.algorithms.training import Training
from ppo_mpi.errors import TrainingError, UsageError, WriteError
from ppo_mpi.job.boundary import Leader
from ppo_mpi.job.snapshots import Snapshot, Snapshots, copied
from ppo_mpi.job.start import RunStart
from ppo_mpi.metrics.console import Console
from ppo_mpi.options.files import storable
from ppo_mpi.parallel.questions import Ask, Questions
from ppo_mpi.storage.checkpoints import split_shards, write_checkpoint
from ppo_mpi.storage.encoding import Arrays, encode
from ppo_mpi.storage.folder import RunFolder
from ppo_mpi.storage.names import BEST_POLICY
from ppo_mpi.tasks.interface import Task

# The policy files are refreshed this often, or less if that would take more of the time.
_POLICY_SECONDS, _POLICY_SHARE = 10.0, 0.005


class Checkpointer:
    """Methods are collective, unless they say that they are rank 0's."""

    def __init__(
        self,
        context: Context,
        task: Task,
        training: Training,
        snapshots: Snapshots,
        questions: Questions,
        console: Console,
    ) -> None:
        self._context, self._task, self.snapshots = context, task, snapshots
        self._training, self._questions, self._console = training, questions, console
        self._folder: RunFolder | None = None
        self._leader: Leader | None = None
        self._given: dict[str, Any] = {}
        self._resumed = False
        # On rank 0: the number and the iteration of the boundary that is on disk.
        self._saved = 0
        self.saved_iteration: int | None = None
        # The gradient steps behind the policy files that an earlier job left.
        self._policy_to_beat = 0
        self._policy_due, self._writing_policy = 0.0, Lock()

    def attach(self, folder: RunFolder, leader: Leader, given: dict[str, Any]) -> None:
        """On rank 0."""
        self._folder, self._leader, self._given = folder, leader, given
        leader.has_snapshots = self.snapshots.enabled
        self._policy_to_beat = folder.saved.policy_grad_steps

    def mark_boundary(self) -> None:
        self.snapshots.mark_boundary(self._leader.steering if self._leader else None)
        if self._leader:
            self._leader.sound_boundary = self.snapshots.sound

    def save(self, last: bool = False) -> None:
        """Save the present boundary. Unless it is the `last`, a failed write is only a warning."""
        self.check_replicas()
        now = self.snapshots.held.get(self.snapshots.latest)
        now = now or self.snapshots.of_now(self._leader.steering if self._leader else None)
        self._save(now, last)

    def save_at_end(self, inside_iteration: bool, at_limit: bool, due: bool) -> None:
        """Save the last boundary. At a limit the policy is the present one, however early."""
        snapshot, snapshots = None, self.snapshots
        if inside_iteration:
            self.check_replicas()
            snapshot = next(iter(snapshots.held.values()), None)
            if snapshot and not self._context.world.broadcast(
                self._folder and self._is_on_disk(snapshot)
            ):
                self._save(snapshot, last=True)
        elif due or not (self._resumed and snapshots.latest == 1):
            self.save(last=True)
        snapshots.keep_only(0)
        if at_limit:
            self._policy_to_beat = 0
        self._report_policy(None if at_limit else snapshot, last=True)

    def rescue(self, ask: Ask, held: dict[int, Snapshot], common: set[int]) -> None:
        """On rank 0, after a failure, from any thread. All ranks have the `common` snapshots."""
        sound = [number for number in sorted(held) if number <= self.snapshots.sound]
        shared = [number for number in sound if number in common]
        try:
            if shared and not self._is_on_disk(held[shared[-1]]):
                self._write(held[shared[-1]], ask)
        finally:
            if sound:
                self._write_policy(held[(shared or sound)[-1]])

    def share(self, snapshot: Snapshot, part: int) -> Any:
        """On any rank: the outline (0) or the arrays (1) of its shards."""
        return split_shards(self._context.shards, snapshot.shards)[part]

    def refresh_policy(self) -> None:
        """On rank 0. It keeps the policy files fresh, for those who evaluate a live run."""
        if self._context.config.lm or perf_counter() < self._policy_due:
            return
        if self.snapshots.is_sound() and self._weights_are_finite():
            with suppress(Exception):  # the next checkpoint reports it
                self._write_policy(None)

    def restore(self, start: RunStart) -> None:
        saved, world, config = start.checkpoint, self._context.world, self._context.config
        assert saved
        world.together(lambda: self._check_sizes(saved))
        world.together(lambda: self._training.load_state_dict(saved))
        self._task.load_state_dict(saved["task"])
        self._resumed, self._saved, self.saved_iteration = True, 1, self._context.state.iteration
        if start.resharded:
            for collector in self._task.collectors:
                for call in self._context.state.calls:
                    collector.call(call)
            return

        def deal(ask: Ask) -> None:
            for rank in reversed(range(world.size)):
                ask([rank], saved["shards"].read(world.shards_of(config.shards, rank)))

        own: list[dict[str, Any]] = []
        world.together(lambda: self._questions.session(own.extend, deal))
        self.snapshots.load_shards(own)

    def check_replicas(self) -> None:
        digest, arrays = hashlib.sha256(), Arrays()
        for policy in self._task.policies.values():
            for _, vector in sorted(policy.backend.vectors().items()):
                digest.update(vector.data)
            digest.update(np.asarray(policy.observations.mean).tobytes())
            digest.update(repr(encode(policy.user_modules.state_dict(), arrays)).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        digests = self._context.world.allgather(digest.digest())
        if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            self.snapshots.keep_only(0)  # nobody knows since when they differ
            raise TrainingError(
                f"The replicas have diverged: the weights or buffers of ranks {differing} differ "
                "from rank 0's. Change the model and hooks alike on every rank or on none, and use "
                "one CPU type and one set of library versions. No checkpoint was saved."
            )
        if not self._weights_are_finite():
            raise TrainingError("The weights are no longer finite, and were not saved. Lower --lr.")

    def _save(self, snapshot: Snapshot, last: bool) -> None:
        def conduct(ask: Ask) -> None:
            assert self._leader
            try:
                path = self._write(snapshot, ask)
                answer = {"path": str(path), "epoch": snapshot.shared["run"]["epoch"]}
            except WriteError as error:
                problem = f"A checkpoint could not be written. {error}"
                answer = {"refused": problem}
                if last:
                    self.snapshots.keep_only(0)  # a second try would fare no better
                    self._report_policy(None, last=False)  # it is smaller, and may still fit
                    raise WriteError(problem) from None
                self._console.warn(problem)
            if not last:
                self._report_policy(None, last)
            self._leader.checkpointed(answer)

        self._questions.session(lambda question: self.share(snapshot, question[1]), conduct)

    def _write(self, snapshot: Snapshot, ask: Ask) -> Path:
        folder, ranks, number = self._folder, range(self._context.world.size), snapshot.number
        assert folder
        record = snapshot.shared | {"config": storable(snapshot.shared["config"])}
        record["given"], keep = self._given, self._context.config.keep_checkpoints
        outlines = ask(ranks, (number, 0))
        while True:
            run, parts = folder.path, (ask([rank], (number, 1))[0] for rank in ranks)
            try:
                folder.sync_logs()
                path = write_checkpoint(run, record, outlines, parts, keep)
                break
            except WriteError:
                if folder.path == run:  # or else it has been moved or deleted meanwhile
                    raise
        self._saved, self.saved_iteration = number, record["run"]["iteration"]
        folder.note_checkpoint()
        return path

    def _is_on_disk(self, snapshot: Snapshot) -> bool:
        assert self._folder
        return snapshot.number == self._saved and not self._folder.lacks_checkpoint()

    def _report_policy(self, snapshot: Snapshot | None, last: bool) -> None:
        """After the checkpoint, which holds all the work: an export can fail in many more ways."""
        try:
            written = not self._folder or self._write_policy(snapshot)
        except Exception as error:
            cause = str(error) if isinstance(error, OSError) else f"{error!r}."
            problem = f"The policy could not be written. {cause} A resume writes it again."
            if last:
                raise WriteError(problem) from error
            self._console.warn(problem)
        else:
            if last and not written:
                self._console.say(
                    "The policy files keep the later weights that an earlier job saved, at "
                    f"gradient step {self._policy_to_beat:,}."
                )

    def _write_policy(self, snapshot: Snapshot | None) -> bool:
        """The snapshot's, or the present one. False if the files hold a later one."""
        folder, began = self._folder, perf_counter()
        assert folder
        run = snapshot.shared["run"] if snapshot else vars(self._context.state)
        if run["grad_steps"] < self._policy_to_beat:
            return False
        try:
            with self._writing_policy, self._policy_of(snapshot):
                folder.note(policy_grad_steps=run["grad_steps"])
                self._task.save_policy(folder.path)
                folder.hold(BEST_POLICY)
        finally:
            seconds = perf_counter() - began
            self._policy_due = began + max(_POLICY_SECONDS, seconds / _POLICY_SHARE)
        return True

    @contextmanager
    def _policy_of(self, snapshot: Snapshot | None) -> Iterator[None]:
        if not snapshot:
            yield
            return
        training = self._training
        present = copied(training.state_dict())  # a debugger must find the weights that failed
        training.load_state_dict(snapshot.shared)
        try:
            yield
        finally:
            training.load_state_dict(present)

    def _weights_are_finite(self) -> bool:
        backends = (policy.backend for policy in self._task.policies.values())
        return all(np.isfinite(backend.vectors()["weights"]).all() for backend in backends)

    def _check_sizes(self, saved: dict[str, Any]) -> None:
        parts = [saved, *saved.get("policies", {}).values()]
        then = ", ".join(f"{part['vectors']['weights'].size:,}" for part in parts)
        now = ", ".join(f"{policy.backend.size:,}" for policy in self._task.policies.values())
        if then != now:
            raise UsageError(
                f"The checkpoint has {then} weights, but the network now has {now}. "
                "Resume with the run's own model, hooks and environment."
            )
