"""Learning from older rollouts: replay, PPG's auxiliary phase, and a behaviour policy that lags."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ppo_mpi.base.moments import Moments
from ppo_mpi.base.streams import derived_seed
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.buffers import ReplayBuffer
from ppo_mpi.learn.infos import Numbers, completed
from ppo_mpi.learn.ppo import EpochData, Phase, Ppo, training_rows
from ppo_mpi.learn.rollout import Rollout, Tails
from ppo_mpi.learn.state import Context

# Values are computed anew in each iteration, and only real steps of a policy with no memory stay.
_NOT_REPLAYED = ("value", "next_value", "first", "valid", "info")
# Keeps a step whose advantage is 0 within reach of a prioritised draw.
_LEAST_PRIORITY = 1e-3
_FOR_AUXILIARY = ("obs", "target", "first", "memory", "valid")


class ReplayPpo(Ppo):
    """PPO on the last K rollouts, under the decoupled objective, with V-trace advantages."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        plan, generation = context.plan, context.state.generation
        seeds = [
            derived_seed(context.seed, "replay", generation, shard) for shard in context.shards
        ]
        self._buffers = [ReplayBuffer(1, prioritized=plan.prioritized, seed=s) for s in seeds]
        # The rows of each rollout in each buffer; live resizes make them differ.
        self._lengths: list[list[int]] = [[] for _ in seeds]
        # Each one's info lies beside the buffer, since its keys may change on a resume.
        self._infos: list[list[Numbers]] = [[] for _ in seeds]
        if 0 in context.shards:  # re-sharding drops the rows; other resumes load over this
            self._buffers[0].continue_totals(_of_policy(context.state.metrics, context.name))

    def phases(self, rollouts: list[Rollout]) -> Iterator[Phase]:
        pools = [self._pooled(*pair) for pair in enumerate(rollouts)]
        epochs = (self._drawn(epoch, pools) for epoch in self._epochs(pools))
        return iter([epochs])

    def report(self) -> list[Any]:
        return [buffer.report() for buffer in self._buffers]

    def shard_state(self, position: int) -> Any:
        own = {"lengths": self._lengths[position], "infos": self._infos[position]}
        return {"buffer": self._buffers[position].state_dict(), **own}

    def load_shard_state(self, position: int, state: Any) -> None:
        self._buffers[position].load_state_dict(state["buffer"])
        self._lengths[position] = state["lengths"]
        self._infos[position] = state.get("infos", [{} for _ in state["lengths"]])

    def _pooled(self, position: int, rollout: Rollout) -> Rollout:
        """Store the rollout, and return all that the shard's buffer now holds."""
        buffer, window = self._buffers[position], self.context.plan.replay_iterations
        steps = {name: field for name, field in rollout.steps.items() if name not in _NOT_REPLAYED}
        steps["next_obs"] = rollout.next_obs()
        keys, shapes = self.context.plan.step_info_keys, self.context.state.info_shapes
        info = {key: rollout.steps["info"][key] for key in keys if key in shapes}
        if "valid" in rollout.steps:
            steps, info = tree_map(lambda array: array[rollout.steps["valid"]], (steps, info))
        infos = self._infos[position] = [*self._infos[position], info][-window:]
        lengths = self._lengths[position] = [*self._lengths[position], len(steps["cut"])][-window:]
        buffer.resize(max(1, sum(lengths) + (window - len(lengths)) * lengths[-1]))
        buffer.add(steps)

        each = (completed(*pair, keys, shapes) for pair in zip(infos, lengths, strict=True))
        steps = buffer.contents() | {"info": tree_map(lambda *parts: np.concatenate(parts), *each)}
        rows = (steps["cut"] & ~steps["terminated"]).nonzero()[0]
        after = {name: obs[rows] for name, obs in steps["next_obs"].items()}
        if not self.context.plan.has_rollout_hook:
            del steps["next_obs"]
        tails, shape = Tails(rollout.tails.actor, rows, after), (1, len(steps["cut"]))
        pool = Rollout(steps | {"ratio": None}, rollout.report, shape, codec=rollout.codec)
        pool.tails = tails
        logp = pool.reassess()
        if not self.context.plan.has_ewma:
            pool.steps["logp_proximal"] = logp
        return pool

    def _drawn(self, epoch: EpochData, pools: list[Rollout]) -> EpochData:
        if not self.context.plan.prioritized:
            for buffer in self._buffers:
                buffer.count_sampled(buffer.ids())
            return epoch
        drawn = replace(epoch, data=[], rows=[])
        for buffer, pool, data in zip(self._buffers, pools, epoch.data, strict=True):
            if not len(ids := buffer.ids()):  # none of the policy's agents has moved in this shard
                nothing = {"importance": np.zeros(0, np.float32)}
                drawn.data.append(data | self.context.backend.place(nothing))
                drawn.rows.append(ids)
                continue
            buffer.update_priorities(ids, np.abs(pool.steps["advantage"]) + _LEAST_PRIORITY)
            picked, weights = buffer.draw(len(ids))
            importance = np.zeros(len(ids), np.float32)
            importance[picked - ids[0]] = weights
            drawn.data.append(data | self.context.backend.place({"importance": importance}))
            drawn.rows.append(picked - ids[0])
        return drawn


def _of_policy(metrics: dict[str, Any], policy: str) -> dict[str, Any]:
    """The row with this policy's own figures in place of those over all."""
    suffix = f"/{policy}"
    return metrics | {k.removesuffix(suffix): v for k, v in metrics.items() if k.endswith(suffix)}


class Ppg(Ppo):
    """Phasic policy gradient: PPO iterations, then an auxiliary phase over all their rollouts."""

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
    rows = {name: part for name, part in training_rows(rollout).items() if name in _FOR_AUXILIARY}
    valid = rollout.steps.get("valid")
    if rollout.row_steps:
        rows.setdefault("valid", np.ones(rows["target"].shape, bool))
    if valid is None:
        return rows
    real = valid.reshape(len(rows["target"]), -1).any(1)
    return tree_map(lambda array: array[real], rows)


class PolicyHistory:
    """Collects with the policy of `staleness` iterations ago."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Weights and observation moments, oldest first.
        self.entries: list[tuple[np.ndarray, Any]] = []

    @contextmanager
    def behaviour_policy(self) -> Iterator[None]:
        """Within this, the backend is the old policy. Until one is that old, it is the first."""
        policy, staleness = self._context.policy, self._context.plan.staleness
        present = policy.backend.vectors()["weights"].copy(), policy.observations
        self.entries.append(present)
        self._become(*self.entries[0])
        self.entries = self.entries[-staleness:]
        try:
            yield
        finally:
            self._become(*present)

    def _become(self, weights: np.ndarray, observations: Any) -> None:
        self._context.backend.load_vectors({"weights": weights})
        self._context.policy.set_observations(Moments(*observations))
