"""Phasic policy gradient: PPO iterations, then an auxiliary phase over all of their rollouts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.learn.ppo import EpochData, Phase, Ppo, training_rows
from ppo_mpi.learn.rollout import Rollout
from ppo_mpi.learn.state import Context

_STORED = ("obs", "target", "first", "memory", "valid")


class Ppg(Ppo):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Each shard's rollouts since the last auxiliary phase.
        self._phase: list[list[Tree]] = [[] for _ in context.shards]
        # The part of the phase that is done. A count of iterations would not survive a rescaling.
        self._progress = 0.0

    def phases(self, rollouts: list[Rollout]) -> Iterator[Phase]:
        yield from super().phases(rollouts)
        for stored, rollout in zip(self._phase, rollouts, strict=True):
            stored.append(_kept_rows(rollout))
        self._progress += 1 / self.context.plan.phase_iterations
        if self._progress > 1 - 1e-9:
            self._progress = 0.0
            yield self._auxiliary_epochs()

    def shard_state(self, position: int) -> Any:
        return {"rollouts": self._phase[position], "progress": self._progress}

    def load_shard_state(self, position: int, state: Any) -> None:
        self._phase[position], self._progress = state["rollouts"], state["progress"]

    def _auxiliary_epochs(self) -> Phase:
        backend = self.context.backend
        data = []
        for stored in self._phase:
            rows = tree_map(lambda *arrays: np.concatenate(arrays), *stored)
            stored.clear()
            rows["old_params"] = backend.infer(rows, "params")["params"]
            data.append(backend.place(rows))
        counts = self.context.world.allgather_shards([len(rows["target"]) for rows in data])
        for _ in range(self.context.plan.aux_epochs):
            yield EpochData(data, [None] * len(data), counts, "auxiliary")
        # The average would otherwise mix networks whose features no longer agree.
        self.context.policy.ewma_weight = 0.0


def _kept_rows(rollout: Rollout) -> Tree:
    rows = {name: part for name, part in training_rows(rollout).items() if name in _STORED}
    valid = rollout.steps.get("valid")
    if rollout.row_steps:
        rows.setdefault("valid", np.ones(rows["target"].shape, bool))
    if valid is None:
        return rows
    real = valid.reshape(len(rows["target"]), -1).any(1)
    return tree_map(lambda array: array[real], rows)
