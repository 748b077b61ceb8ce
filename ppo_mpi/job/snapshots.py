"""A copy in memory of the run at its last boundary, for whatever ends it before the next."""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.algorithms.training import Training
from ppo_mpi.job.steering import Steering
from ppo_mpi.storage.encoding import Unstorable, storable_copy
from ppo_mpi.tasks.interface import Task
from ppo_mpi.tasks.ram import available_bytes

# Weights that grow by this factor in one iteration have diverged, though they are still finite.
_LEAP = 100.0
_COSTLY_SECONDS, _COSTLY_SHARE = 10.0, 0.2
# Two snapshots at a time, of the weights, Adam's two moments and a moving average.
_BYTES_A_WEIGHT = 2 * 4 * 4
_PLAIN = frozenset({int, float, bool, str, tuple, type(None)})


@dataclass(frozen=True)
class Snapshot:
    # The same on every rank.
    number: int
    # The state of each of this rank's shards.
    shards: list[dict[str, Any]]
    # On rank 0, the rest of a checkpoint.
    shared: dict[str, Any]


class Snapshots:
    """Made on all ranks together. Taking one needs no communication, and touches no file."""

    def __init__(
        self,
        context: Context,
        task: Task,
        training: Training,
        warn: Callable[[str], None],
    ) -> None:
        self._context, self._task, self._training, self._warn = context, task, training, warn
        world = context.world
        self.enabled = context.config.snapshots and world.broadcast(world.is_root and self._fit())
        # Replaced, never changed: the watchdog's thread reads it.
        self.held: dict[int, Snapshot] = {}
        # The latest boundary's number; and on rank 0, the latest that showed no divergence.
        self.latest = self.sound = 0
        # The latest iteration, the largest weight after it, and whether that was sound.
        self._judged = -1, math.inf, True
        self._began, self._seconds = perf_counter(), 0.0

    def mark_boundary(self, steering: Steering | None) -> None:
        self.latest += 1
        if not self.enabled:
            return
        began = perf_counter()
        snapshot = self.of_now(steering, copied)
        self.held = self.held | {self.latest: snapshot}
        if steering and self.is_sound():
            self.sound = self.latest
        self._count(perf_counter() - began)

    def is_sound(self) -> bool:
        """On rank 0: whether the iteration that has just ended showed no divergence."""
        iteration = self._context.state.iteration
        judged, before, _ = self._judged
        if self.enabled and iteration != judged:
            weights = (
                policy.backend.vectors()["weights"] for policy in self._task.policies.values()
            )
            largest = float(np.max([max(own.max(), -own.min()) for own in weights]))
            sound = largest < _LEAP * max(before, 1) and not self._is_skipping
            self._judged = iteration, largest, sound or judged < 0
        return self._judged[2]

    @property
    def has_diverged(self) -> bool:
        """On rank 0, at any moment."""
        return not self._judged[2] or self._is_skipping

    def keep_only(self, number: int) -> None:
        """Once all ranks have passed the boundary. Until then a failure may need the one before."""
        if len(self.held) > (number in self.held):
            self.held = {n: snapshot for n, snapshot in self.held.items() if n == number}

    def of_now(
        self, steering: Steering | None, keep: Callable[[Any], Any] = lambda state: state
    ) -> Snapshot:
        """Without `keep` it views the live run, and must be used before that goes on."""
        collected = [state for one in self._task.collectors for state in one.state_dicts()]
        shards = [
            # Stored experience is large, and its arrays are not written to again.
            {"collector": keep(collector)}
            | copied(self._training.shard_state(position), arrays=False)
            for position, collector in enumerate(collected)
        ]
        if not steering:
            return Snapshot(self.latest, shards, {})
        policy = keep(self._training.state_dict())
        run = copied(self._context.state.to_dict() | {"user_state": None})
        shared = policy | {
            "config": steering.config,
            "steering": {name: copy.copy(value) for name, value in vars(steering.state).items()},
            "run": policy["run"] | run | {"user_state": self._storable_user_state()},
            "task": self._task.state_dict(),
        }
        return Snapshot(self.latest, shards, shared)

    def load_shards(self, shards: list[dict[str, Any]]) -> None:
        states = (shard["collector"] for shard in shards)
        for collector in self._task.collectors:
            collector.load_state_dicts([next(states) for _ in collector.shards])
        for position, shard in enumerate(shards):
            self._training.load_shard_state(position, shard)

    @property
    def _is_skipping(self) -> bool:
        return any(policy.skipped_in_a_row for policy in self._task.policies.values())

    def _fit(self) -> bool:
        needed = _BYTES_A_WEIGHT * sum(own.backend.size for own in self._task.policies.values())
        if not (fits := needed < available_bytes() / 4):
            self._warn(
                f"Snapshots of this network would take {needed / 2**30:,.1f} GiB, so none is "
                "taken, and a failure loses the work since the last checkpoint. Lower "
                "--checkpoint-minutes if that is too much."
            )
        return fits

    def _count(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds > max(_COSTLY_SECONDS, _COSTLY_SHARE * (perf_counter() - self._began)):
            self._warn(
                f"Over {_COSTLY_SHARE:.0%} of the time goes into copying the run's state after "
                "each iteration. Make the environment's state_dict or user_state lighter, raise "
                "--rollout-steps, or pass --no-snapshots."
            )

    def _storable_user_state(self) -> dict[str, Any]:
        kept = {}
        for key, value in self._context.state.user_state.items():
            try:
                kept[key] = storable_copy(value)
            except Unstorable as error:
                self._warn(f"user_state[{key!r}] holds {error}, so it is not checkpointed.")
        return kept


def copied(state: Any, arrays: bool = True) -> Any:
    """A quick `deepcopy` of a state_dict. Tuples are taken to be constant, with all they hold."""
    if type(state) is dict:
        return {k: v if type(v) in _PLAIN else copied(v, arrays) for k, v in state.items()}
    if type(state) is list:
        # Records, such as episodes and calls, can be many.
        constant = state and type(state[0]) is tuple
        return state.copy() if constant else [copied(item, arrays) for item in state]
    if isinstance(state, np.ndarray):
        return state.copy() if arrays else state
    if isinstance(state, (tuple, int, float, str, np.generic)) or state is None:
        return state
    if (torch := sys.modules.get("torch")) and isinstance(state, torch.Tensor):
        return state.detach().to("cpu", copy=True) if arrays else state
    return copy.deepcopy(state)
