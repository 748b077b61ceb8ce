"""PPO: advantages for the latest rollouts, then several epochs over them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context, EpochData
from ppo_mpi.backends.interface import Backend
from ppo_mpi.functional.advantages import generalized_advantages
from ppo_mpi.functional.moments import decayed_moments, merge_moments, moments_of
from ppo_mpi.functional.trees import Tree, tree_map
from ppo_mpi.tasks.rollout import Rollout, next_values

# Early on the returns' deviation can be near 0; this bounds a reward that is divided by it.
SCALED_REWARD_CLIP = 10.0
_TRAINED_ON = ("obs", "action", "logp", "value", "advantage", "target", "logp_proximal")


class Ppo:
    def __init__(self, context: Context) -> None:
        self.context = context

    def epochs(self, rollouts: list[Rollout]) -> Iterator[EpochData]:
        """The iteration's epochs. The learner trains on each before the next is asked for."""
        config, state = self.context.config, self.context.state
        earlier = state.advantages
        for epoch in range(state.plan.epochs):
            if config.recompute_advantages if epoch else self._values_are_old(rollouts):
                for rollout in rollouts:
                    reassess(rollout, self.context.backend)
            if epoch == 0 or config.recompute_advantages:
                state.advantages = earlier
                data, rows, counts = self._prepare(rollouts)
            work = self._drawn(EpochData(data, rows, counts), rollouts)
            yield work
            if work.kl_stop:
                return

    def report(self) -> list[Any]:
        """For each of this rank's shards, buffer metrics to merge into the metrics row."""
        return []

    def shard_state(self, position: int) -> Any:
        return None

    def load_shard_state(self, position: int, state: Any) -> None:
        pass

    def _values_are_old(self, rollouts: list[Rollout]) -> bool:
        return bool(self.context.config.staleness) and rollouts[0].row_steps is None

    def _drawn(self, work: EpochData, rollouts: list[Rollout]) -> EpochData:
        return work

    def _prepare(
        self, rollouts: list[Rollout]
    ) -> tuple[list[Tree], list[np.ndarray | None], list[int]]:
        config, state = self.context.config, self.context.state
        rows, facts = [], []
        for rollout in rollouts:
            steps = rollout.steps
            self._add_advantages(steps)
            valid, length = steps.get("valid"), rollout.row_steps or 1
            rows.append(None if valid is None else valid.reshape(-1, length).any(1).nonzero()[0])
            count = len(steps["logp"]) // length if rows[-1] is None else len(rows[-1])
            real = steps["advantage"] if valid is None else steps["advantage"][valid]
            facts.append((count, moments_of(real)))
        counts, moments = zip(*self.context.world.allgather_shards(facts), strict=True)
        decay = state.plan.advantage_decay
        state.advantages = decayed_moments(state.advantages, merge_moments(moments), decay)
        for rollout in rollouts:
            advantage = rollout.steps["advantage"]
            if config.normalize_advantage:
                advantage = (advantage - state.advantages.mean) / state.advantages.deviation
            rollout.steps["advantage"] = advantage.astype(np.float32)
        return [self.context.backend.place(training_rows(r)) for r in rollouts], rows, list(counts)

    def _add_advantages(self, steps: Tree) -> None:
        config, reward = self.context.config, steps["reward"]
        if config.normalize_reward:
            reward = reward / self.context.state.returns.deviation
            reward = reward.clip(-SCALED_REWARD_CLIP, SCALED_REWARD_CLIP)
        steps["advantage"], target = generalized_advantages(
            reward,
            steps["value"],
            steps["next_value"],
            steps["terminated"],
            steps["cut"],
            config.gamma,
            config.gae_lambda,
            steps.get("ratio"),
        )
        steps["target"] = target.astype(np.float32)


def reassess(rollout: Rollout, backend: Backend) -> np.ndarray:
    """Give the steps the present network's values. Returns its log-probabilities."""
    steps = rollout.steps
    assert rollout.tails
    logp, steps["value"] = backend.score(steps["obs"], steps["action"])
    steps["next_value"] = next_values(backend, steps["value"], rollout.tails)
    if "ratio" in steps:
        steps["ratio"] = np.exp(np.minimum(logp - steps["logp"], 0))
    return logp


def training_rows(rollout: Rollout) -> Tree:
    """The rollout tensordict: views with one step, or one sequence, in each row."""
    length = rollout.row_steps
    names = _TRAINED_ON if length is None else (*_TRAINED_ON, "first", "valid")
    rows = {name: rollout.steps[name] for name in names if name in rollout.steps}
    if length is None:
        return rows
    return tree_map(lambda a: a.reshape(-1, length, *a.shape[1:]), rows) | rollout.context
