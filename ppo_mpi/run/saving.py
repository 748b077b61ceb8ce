"""The one way to save a run: a checkpoint between iterations, and then the policy files."""

import hashlib
import io
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from statistics import median_low
from threading import Lock, RLock
from types import FunctionType
from typing import Any, Literal

import numpy as np

from ppo_mpi.base.encoding import Arrays, Unstorable, encode, same_values
from ppo_mpi.base.files import BEST_POLICY, POLICY
from ppo_mpi.base.messages import log
from ppo_mpi.base.objects import packed, saves_itself, unpacked, with_known_classes
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import most_steps_ahead
from ppo_mpi.config.sharing import shareable
from ppo_mpi.config.trust import code_of_models, note_as_own
from ppo_mpi.errors import TrainingError, UsageError, WriteError
from ppo_mpi.learn.learner import Learner
from ppo_mpi.learn.state import WINDOW, Call, RunState, in_force
from ppo_mpi.parallel.world import World
from ppo_mpi.run.changes import Changes
from ppo_mpi.run.checkpoints import remove_old, split_shards, write_checkpoint
from ppo_mpi.run.folder import RunFolder
from ppo_mpi.run.start import RunStart
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.task import Task

Row = dict[str, Any]
# A snapshot is a checkpoint that was saved because that was cheap. Earlier snapshots are removed
# before any kept checkpoint, which the user asked for.
Due = Literal["snapshot", "kept"]
# Snapshots take at most this share of the time, and come at most this often.
SHARE, LEAST_SECONDS = 0.02, 1.0
# Until a save is timed: 16 bytes a weight, at 100 MB a second.
_SECONDS_A_WEIGHT = 16 / 100e6
# Weights that grow by this factor in one iteration have diverged, though they are still finite.
_LEAP = 100.0
# These have no state for a resume to lose.
_HANDLES = io.IOBase, FunctionType, type(Lock()), type(RLock())


class Saver:
    """Every rank has one. Only rank 0's has a folder, and its methods alone say what is due."""

    # On rank 0: the options and the steering that a checkpoint stores.
    changes: Changes

    def __init__(
        self,
        start: RunStart,
        state: RunState,
        world: World,
        task: Task,
        learners: Mapping[str, Learner],
        callback: Any,
    ) -> None:
        self._start, self._state, self._world = start, state, world
        self._task, self._learners = task, learners
        owner = getattr(callback, "__self__", callback)
        self._callback: Any = owner if saves_itself(owner) else None
        self.folder: RunFolder | None = None
        self.checkpoint_iteration = state.iteration if start.checkpoint else None
        self.policy_grad_steps = start.policy_grad_steps
        # The latest iteration that showed no divergence, and the largest weight after the latest.
        self.sound_iteration, self._largest, self._has_leapt = state.iteration, math.inf, False
        self._is_wanted = start.must_save
        self._best: StoredPolicy | None = None
        self._snapshots: set[str] = set()
        self._saved_at = self._kept_at = time.monotonic()
        weights = sum(policy.backend.size for policy in task.policies.values())
        self._costs = deque([weights * _SECONDS_A_WEIGHT], maxlen=3)

    def begin(self) -> None:
        """Collective. Give the task and the learners the state that they start from."""
        if self._start.checkpoint:
            self._restore(self._start.checkpoint)
        else:
            self._task.begin()
            if any(policy.user_modules.modules for policy in self._task.policies.values()):
                first = self._world.broadcast(self._learners_state())  # each rank drew its own
                self._world.together(lambda: self._load_learners(first))
        self._start.checkpoint, self._largest = None, self._largest_weight()

    def due(self, plan: Config) -> Due | None:
        """On rank 0, before a rollout."""
        assert self.folder
        state, now = self._state, time.monotonic()
        if self._is_wanted or self.folder.lacks_checkpoint():
            return "kept"
        if state.iteration == self.checkpoint_iteration or not self.is_sound:
            return None
        is_time = now - self._kept_at >= 60 * (plan.checkpoint_minutes or math.inf)
        if is_time or state.passed_multiple_of(plan.checkpoint_every):
            return "kept"
        if _may_end_inside_iteration(plan, state):
            return "snapshot"
        # The first is for its policy files, which a language model's starting folder already is.
        is_first = self.checkpoint_iteration is None and not state.iteration and not plan.lm
        is_cheap = now - self._saved_at >= max(LEAST_SECONDS, median_low(self._costs) / SHARE)
        return "snapshot" if plan.snapshots and (is_first or is_cheap) else None

    @property
    def on_disk(self) -> Row:
        """On rank 0: the summary's `saved`, by which a resume replaces nothing with less."""
        return {name: getattr(self, name) for name in ("checkpoint_iteration", "policy_grad_steps")}

    @property
    def is_sound(self) -> bool:
        """On rank 0, at any moment: whether the latest steps show no divergence."""
        is_skipping = any(policy.skipped_in_a_row for policy in self._task.policies.values())
        return not (is_skipping or self._has_leapt)

    def task_may_change(self, call: Call) -> None:
        """Scores from before a call of `call_envs` do not compare with those after it."""
        state = self._state
        if same_values(in_force(state.calls), in_force([*state.calls, call])):
            return
        if state.best_is_on is None:  # calls do not reach a held-out task
            state.best_return, self._best = None, None
        state.episodes_before_task = state.episodes.count
        if self.folder and call[0] not in (name for name, _ in state.calls):
            note_as_own({"calls": [call]}, self.folder.path)

    def end_iteration(self, score: float | None) -> None:
        """Judge the weights, and remember them if their score is the best so far."""
        state, plan = self._state, self._state.plan
        # Until the latest episodes are all of the present task, the latest policy is the best.
        since = state.episodes.count - state.episodes_before_task
        score = None if since < min(WINDOW, state.episodes.count) and not plan.eval_every else score
        is_best = score is not None and (state.best_return is None or score > state.best_return)
        if is_best:
            state.best_return = score
        if not self.folder:
            return
        before, self._largest = self._largest, self._largest_weight()
        self._has_leapt = not self._largest < _LEAP * max(before, 1)
        if self.is_sound:
            self.sound_iteration = state.iteration
        # A language model's best training reward would favour the one that has drifted most.
        if is_best and self.is_sound and (plan.eval_every or not plan.lm):
            present = self._task.stored_policy()
            self._best = replace(present, tensors={k: v.copy() for k, v in present.tensors.items()})

    def save(self, due: Due) -> Row:
        """Collective. Returns, on rank 0, the checkpoint's `path`, or why it was `refused`.

        A write that fails is a warning: the run is sound, and a later one may succeed.
        """
        began, answer = time.monotonic(), {}
        try:
            answer = self.checkpoint(due)
        except WriteError as error:
            log.warning(str(error))
            answer = {"refused": str(error)}
        # Exporting a language model can cost far more than a checkpoint of its adapters.
        if self.folder and (due == "kept" or not self._state.plan.lm):
            try:
                self.write_policies()
            except WriteError as error:
                log.warning(str(error))
        self._is_wanted, self._saved_at = False, time.monotonic()
        if due == "kept":
            self._kept_at = self._saved_at
        if due == "snapshot" or not self._state.plan.lm:
            self._costs.append(self._saved_at - began)
        return answer

    def checkpoint(self, due: Due) -> Row:
        """Collective. Raises WriteError on rank 0 alone."""
        self.check_replicas()
        world, shards = self._world, self._world.shards_of(self._state.plan.shards)
        outline, arrays = split_shards(shards, self._shard_states())
        record = self._record() if self.folder else {}
        while True:
            run, failure = self.folder and self.folder.path, None
            with world.gathering(outline) as each:
                outlines = list(each)
            with world.gathering(arrays) as parts:
                try:
                    answer = self._write(due, record, outlines, parts) if self.folder else {}
                except WriteError as error:
                    failure = WriteError(f"A checkpoint could not be written. {error}")
            # The folder may have been moved or deleted meanwhile, and the run goes on in another.
            if not world.broadcast(bool(failure and self.folder and self.folder.path != run)):
                break
        if failure:
            raise failure
        return answer

    def write_policies(self, even_if_earlier: bool = False) -> bool:
        """On rank 0. False if the files stay, since an earlier job left later weights in them."""
        assert self.folder
        state, task = self._state, self._task
        if state.grad_steps < self.policy_grad_steps and not even_if_earlier:
            return False
        try:
            latest = task.stored_policy()
            task.write_policy(latest, self.folder.path / POLICY)
            self.policy_grad_steps = state.grad_steps
            if self._best or (state.best_return is None and not state.plan.lm):
                task.write_policy(self._best or latest, self.folder.path / BEST_POLICY)
        except Exception as error:  # an export can fail in many more ways than a checkpoint
            cause = str(error) if isinstance(error, OSError) else f"{error!r}."
            raise WriteError(
                f"The policy could not be written. {cause} A resume writes it again."
            ) from error
        if state.plan.trust_remote_code:
            note_as_own(storable(state.plan), self.folder.path, code_of_models(self.folder.path))
        self._best = None
        self.folder.hold(BEST_POLICY)
        return True

    def check_replicas(self) -> None:
        """Collective."""
        digest, arrays = hashlib.sha256(), Arrays()
        for policy in self._task.policies.values():
            for _, vector in sorted(policy.backend.vectors().items()):
                digest.update(vector.data)
            digest.update(np.asarray(policy.observations.mean).tobytes())
            digest.update(repr(encode(policy.user_modules.state_dict(), arrays)).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        digests = self._world.allgather(digest.digest())
        if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            raise TrainingError(
                f"The replicas have diverged: the weights or buffers of ranks {differing} differ "
                "from rank 0's. Change the model and hooks alike on every rank or on none, and use "
                "one CPU type and one set of library versions. No checkpoint was saved."
            )
        if not math.isfinite(self._largest_weight()):
            raise TrainingError("The weights are no longer finite, and were not saved. Lower --lr.")

    def _restore(self, saved: Row) -> None:
        world, plan = self._world, self._state.plan
        world.together(lambda: self._load_learners(saved))
        self._task.load_state_dict(saved["task"])
        self._state.user_state |= with_known_classes(self._state.user_state)
        if self._callback is not None and saved.get("callback") is not None:
            self._callback.load_state_dict(unpacked(saved["callback"]))
        self._best = StoredPolicy(**saved["task"]["best"]) if saved["task"].get("best") else None
        if self._start.resharded:
            for collector in self._task.collectors:
                for call in self._state.calls:
                    collector.call(call)
            return
        shards = world.deal(lambda rank: saved["shards"].read(world.shards_of(plan.shards, rank)))
        states = (shard["collector"] for shard in shards)
        for collector in self._task.collectors:
            collector.load_state_dicts([next(states) for _ in collector.shards])
        for position, shard in enumerate(shards):
            for learner, own in zip(self._learners.values(), _by_policy(shard), strict=True):
                learner.load_shard_state(position, own)

    def _learners_state(self) -> Row:
        return _joined({name: learner.state_dict() for name, learner in self._learners.items()})

    def _load_learners(self, saved: Row) -> None:
        for learner, own in zip(self._learners.values(), _by_policy(saved), strict=True):
            learner.load_state_dict(own)

    def _write(self, due: Due, record: Row, outlines: list[Any], parts: Iterable[Arrays]) -> Row:
        assert self.folder
        state, run = self._state, self.folder.path
        self.folder.sync_logs()
        path = write_checkpoint(run, record, outlines, parts)
        self.checkpoint_iteration = state.iteration
        self.folder.note_checkpoint()
        self._snapshots |= {path.name} if due == "snapshot" else set()
        self._snapshots -= remove_old(run, state.plan.keep_checkpoints, self._snapshots)
        return {"path": str(path), "epoch": state.epoch}

    def _record(self) -> Row:
        """All of a checkpoint but its shards."""
        policies, user_state = self._learners_state(), {}
        for key, value in self._state.user_state.items():
            if isinstance(value, _HANDLES) or type(value) is object:
                log.warning(f"user_state[{key!r}] is a handle, which a resume must make again.")
            else:
                user_state[key] = _packed(value, f"user_state[{key!r}]")
        callback = None if self._callback is None else self._callback.state_dict()
        return policies | {
            "config": shareable(storable(self.changes.config)),
            "steering": vars(self.changes.state),
            "given": shareable(self._start.given),
            "config_file": self._start.config_file,
            "callback": _packed(callback, "The callback's state_dict"),
            "run": policies["run"] | self._state.to_dict() | {"user_state": user_state},
            # The policy files are written after the checkpoint, and a kill may come between.
            "task": self._task.state_dict() | {"best": self._best and vars(self._best)},
        }

    def _shard_states(self) -> list[Row]:
        collected = [state for one in self._task.collectors for state in one.state_dicts()]
        return [
            {"collector": collector}
            | _joined({name: own.shard_state(position) for name, own in self._learners.items()})
            for position, collector in enumerate(collected)
        ]

    def _largest_weight(self) -> float:
        """NaN if any weight is."""
        weights = (policy.backend.vectors()["weights"] for policy in self._task.policies.values())
        return float(reduce(np.maximum, (max(own.max(), -own.min()) for own in weights)))


def _packed(value: Any, name: str) -> Any:
    try:
        return packed(value)
    except Unstorable as error:
        raise UsageError(
            f"{name} holds {error}, and would be lost on a resume. Keep that elsewhere, and its "
            "state_dict() or its numbers here."
        ) from None


def _may_end_inside_iteration(plan: Config, state: RunState) -> bool:
    """A run that max_grad_steps ends there goes on from this boundary, whatever the clock says."""
    if not plan.max_grad_steps:
        return False
    steps_ahead = most_steps_ahead(plan, state.metrics.get("num_env_steps", 0))
    # Each agent, which has a column of its own, may bring as many rows and steps again.
    steps_ahead *= max(1, sum(column.startswith("episode_return/") for column in state.metrics))
    return state.grad_steps + steps_ahead > plan.max_grad_steps


def _joined(parts: Mapping[str, Row]) -> Row:
    """Most runs have one policy. Any after the first stand under "policies"."""
    (_, first), *others = parts.items()
    return first | ({"policies": dict(others)} if others else {})


def _by_policy(saved: Row) -> list[Row]:
    return [saved, *saved.get("policies", {}).values()]
