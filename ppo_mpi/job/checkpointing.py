"""Gather a run's whole state to rank 0 and save it; and deal a saved one out again."""

import hashlib
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.algorithms.learner import Learner
from ppo_mpi.algorithms.ppo import Ppo
from ppo_mpi.algorithms.staleness import PolicyHistory
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.job.boundary import Leader
from ppo_mpi.job.start import RunStart
from ppo_mpi.metrics.console import Console
from ppo_mpi.options.files import storable
from ppo_mpi.storage.checkpoints import write_checkpoint
from ppo_mpi.storage.encoding import Arrays, Unstorable, encode, storable_copy
from ppo_mpi.storage.folder import RunFolder
from ppo_mpi.tasks.interface import Task

_POLICY_SECONDS = 10.0


class Checkpointer:
    """Its methods are collective, except `refresh_policy`."""

    def __init__(
        self,
        context: Context,
        task: Task,
        algorithm: Ppo,
        history: PolicyHistory,
        learner: Learner,
        console: Console,
    ) -> None:
        self._context, self._task, self._algorithm = context, task, algorithm
        self._history, self._learner, self._console = history, learner, console
        self._policy_due = 0.0

    def save(
        self, folder: RunFolder | None, leader: Leader | None, given: dict[str, Any], last: bool
    ) -> None:
        """A failed write ends the run only if it is the `last`; otherwise the next may succeed."""
        self.check_replicas()
        own = [state for collector in self._task.collectors for state in collector.state_dicts()]
        ranks = self._context.world.gather([self._shard(*pair) for pair in enumerate(own)])
        if not (folder and leader):
            return
        state = self._context.state
        policy = self._context.policy.state_dict()
        record = policy | {
            "config": storable(leader.steering.config),
            "given": given,
            "steering": vars(leader.steering.state),
            "run": policy["run"] | state.to_dict() | {"user_state": self._storable_user_state()},
            "history": self._history.entries,
            "task": self._task.state_dict(),
            "shards": [shard for shards in ranks for shard in shards],
        }
        try:
            folder.sync_logs()
            self._write_policy(folder.path)
            path = write_checkpoint(folder.path, record, self._context.config.keep_checkpoints)
        except OSError as error:
            problem = f"A checkpoint could not be written ({error}). The one before it stands."
            leader.checkpointed({"refused": problem})
            if last:
                raise TrainingError(f"{problem} Free some space, then resume.") from error
            self._console.warn(problem)
        else:
            leader.checkpointed({"path": str(path), "epoch": state.epoch})

    def save_policy(self, folder: Path | None) -> None:
        self.check_replicas()
        if folder:
            self._write_policy(folder)

    def refresh_policy(self, folder: Path) -> None:
        """Keep the policy file fresh between checkpoints, for those who evaluate a live run."""
        if self._context.config.lm or perf_counter() < self._policy_due:
            return
        if np.isfinite(self._context.backend.vectors()["weights"]).all():
            with suppress(OSError):  # the next checkpoint reports a full disk
                self._write_policy(folder)

    def restore(self, start: RunStart) -> None:
        saved, world, config = start.checkpoint, self._context.world, self._context.config
        assert saved
        world.together(lambda: self._check_size(saved["vectors"]["weights"].size))
        world.together(lambda: self._context.policy.load_state_dict(saved))
        self._history.entries = saved["history"]
        self._task.load_state_dict(saved["task"])
        if start.resharded:
            for collector in self._task.collectors:
                for call in self._context.state.calls:
                    collector.call(call)
            return
        owned = (world.shards_of(config.shards, rank) for rank in range(world.size))
        dealt = [saved["shards"][r.start : r.stop] for r in owned] if world.is_root else None
        own = world.scatter(dealt)
        states = (shard["collector"] for shard in own)
        for collector in self._task.collectors:
            collector.load_state_dicts([next(states) for _ in collector.shards])
        for position, shard in enumerate(own):
            self._learner.shuffles[position].bit_generator.state = shard["shuffle"]
            self._algorithm.load_shard_state(position, shard["algorithm"])

    def check_replicas(self) -> None:
        vectors, digest = self._context.backend.vectors(), hashlib.sha256()
        for name in sorted(vectors):
            digest.update(vectors[name].data)
        digest.update(np.asarray(self._context.policy.observations.mean).tobytes())
        arrays: Arrays = {}
        digest.update(repr(encode(self._context.policy.user_modules.state_dict(), arrays)).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        digests = self._context.world.allgather(digest.digest())
        if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            raise TrainingError(
                f"The replicas have diverged: the weights or buffers of ranks {differing} differ "
                "from rank 0's. Change the model and hooks alike on every rank or on none, and use "
                "one CPU type and one set of library versions. No checkpoint was saved."
            )
        if not np.isfinite(vectors["weights"]).all():
            raise TrainingError("The weights are no longer finite, and were not saved. Lower --lr.")

    def _write_policy(self, folder: Path) -> None:
        start = perf_counter()
        try:
            self._task.save_policy(folder)
        finally:
            self._policy_due = start + max(_POLICY_SECONDS, 200 * (perf_counter() - start))

    def _shard(self, position: int, collector: dict[str, Any]) -> dict[str, Any]:
        return {
            "collector": collector,
            "shuffle": self._learner.shuffles[position].bit_generator.state,
            "algorithm": self._algorithm.shard_state(position),
        }

    def _check_size(self, size: int) -> None:
        if size != self._context.backend.size:
            raise UsageError(
                f"The checkpoint has {size:,} weights, but the network now has "
                f"{self._context.backend.size:,}. Resume with the run's own model, hooks and "
                "environment."
            )

    def _storable_user_state(self) -> dict[str, Any]:
        kept = {}
        for key, value in self._context.state.user_state.items():
            try:
                kept[key] = storable_copy(value)
            except Unstorable as error:
                self._console.warn(f"user_state[{key!r}] holds {error}, so it is not checkpointed.")
        return kept
