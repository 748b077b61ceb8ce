"""PPO: advantages for the latest rollouts, then several epochs over them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import (
    Figures,
    Moments,
    columns_of,
    decayed_moments,
    explained_variance,
    merged_figures,
    moments_of_parts,
)
from ppo_mpi.base.trees import Tree, spans_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.advantages import ESTIMATORS, generalized_advantages
from ppo_mpi.learn.hooks import UNLIKE_RESULTS, RolloutHooks
from ppo_mpi.learn.rollout import Rollout, deal, in_rows_of, joined, real_steps, revaluing
from ppo_mpi.learn.state import Context
from ppo_mpi.nets.backend import EVERY_TARGET, OWN_FIELDS

# Early on the returns' deviation can be near 0; this bounds a reward that is divided by it.
SCALED_REWARD_CLIP = 10.0
# Every field of a rollout reaches the loss, but for these, which only the advantages read.
_FOR_ADVANTAGES = {
    "reward",
    "next_value",
    "next_values",
    "terminated",
    "done",
    "cut",
    "ratio",
    "info",
}


@dataclass(frozen=True)
class EpochData:
    """One epoch. `data` and `rows` have an entry for each of this rank's shards."""

    data: list[Tree]
    # The rows to train on; None takes all.
    rows: list[np.ndarray | None]
    # How many rows each shard of the run brings.
    counts: list[int]
    phase: str = "policy"


# Epochs of one kind. The learner trains on each before it asks for the next, and may leave early.
Phase = Iterator[EpochData]
# Of consecutive shards: the rows of each; the user's fields that are logged; and the moments of
# advantages, targets, errors and those fields.
_Facts = tuple[list[int], list[str], list[Figures]]


class Ppo:
    def __init__(self, context: Context) -> None:
        self.context = context
        config = replace(context.plan, seed=context.seed)
        self._hooks = RolloutHooks(config, context.state, context.policy)
        # How much of the latest targets' variance the values that they began from account for.
        self.explained_variance: float | None = None
        # Of those of the user's fields that have one number a step, for the metrics row.
        self.field_means: dict[str, float] = {}

    def phases(self, rollouts: list[Rollout]) -> Iterator[Phase]:
        """What an iteration trains on."""
        if self.context.plan.staleness and rollouts[0].row_steps is None:
            for rollout in rollouts:  # an older network gave their values
                rollout.reassess()
        yield self._epochs(rollouts)

    def report(self) -> list[Any]:
        """For each of this rank's shards, buffer metrics to merge into the metrics row."""
        return []

    def shard_state(self, position: int) -> Any:
        return None

    def load_shard_state(self, position: int, state: Any) -> None:
        pass

    def _epochs(self, rollouts: list[Rollout]) -> Phase:
        plan, policy = self.context.plan, self.context.policy
        earlier = policy.advantages
        revalue = revaluing(rollouts, self.context.backend, plan.value_outputs)
        if plan.value_outputs > 1:
            revalue()
        prepared = self._prepare(rollouts)
        for epoch in range(plan.epochs):
            if epoch and plan.recompute_advantages:
                revalue()
                policy.advantages = earlier
                prepared = self._prepare(rollouts)
            yield prepared

    def _prepare(self, rollouts: list[Rollout]) -> EpochData:
        """All shards' steps are worked on end to end, and each gets the bits that it has alone."""
        plan, policy = self.context.plan, self.context.policy
        lengths, value = [own.size for own in rollouts], joined(rollouts, "value")
        advantage, target = self._estimates(rollouts, spans_of(lengths), value)
        target, length = target.astype(np.float32), rollouts[0].row_steps or 1
        fields = [rollout.steps.get(OWN_FIELDS, {}) for rollout in rollouts]
        names = [name for name, field in fields[0].items() if field.ndim == 1]
        logged = (np.concatenate([own[name] for own in fields]) for name in names)
        figures = np.array([advantage, target, target - value, *logged]).T
        masks = [rollout.steps.get("valid") for rollout in rollouts]
        rows = [None if m is None else m.reshape(-1, length).any(1).nonzero()[0] for m in masks]
        each = zip(
            rows, lengths, moments_of_parts(figures, lengths, real_steps(rollouts)), strict=True
        )
        facts = [
            (
                [n // length if own is None else len(own)],
                names,
                columns_of(moments, figures.shape[1]),
            )
            for own, n, moments in each
        ]
        counts, _, moments = self.context.world.reduce_shards(facts, plan.shards, _merged_facts)
        advantages, targets, errors, *own = map(Moments._make, moments)
        self.field_means = {f"mean_{n}": its.mean for n, its in zip(names, own, strict=True)}
        policy.advantages = decayed_moments(policy.advantages, advantages, plan.advantage_decay)
        # Under a loss of the user's, as for a categorical critic, no output need be the value.
        has_all_targets = plan.value_outputs == 1 or EVERY_TARGET in rollouts[0].steps
        if has_all_targets or not plan.value_loss:
            self.explained_variance = explained_variance(targets, errors)
        if not (has_all_targets or plan.has_loss_hook):
            log.warning(
                f"Only the first of the critic's {plan.value_outputs} outputs learns. Return a "
                "target for each from --advantages, or give a --value-loss."
            )
        if plan.normalize_advantage:
            advantage = (advantage - policy.advantages.mean) / policy.advantages.deviation
        deal(rollouts, advantage=advantage.astype(np.float32), target=target)
        data = [self.context.backend.place(training_rows(rollout)) for rollout in rollouts]
        return EpochData(data, rows, counts)

    def _estimates(
        self, rollouts: list[Rollout], spans: list[slice], value: np.ndarray
    ) -> Iterable[np.ndarray]:
        """The advantages and the value targets."""
        plan, reward = self.context.plan, joined(rollouts, "reward")
        if plan.normalize_reward:
            reward = reward / self.context.policy.reward_unit
            reward = reward.clip(-SCALED_REWARD_CLIP, SCALED_REWARD_CLIP)
        each = zip(rollouts, spans, self.context.shards, strict=True)
        if plan.advantages is not None:
            pairs = [self._hooks.advantages(own, reward[span], shard) for own, span, shard in each]
        elif plan.has_groups:
            pairs = [_group_estimates(own, reward[span], plan) for own, span, _ in each]
        else:  # a shard's last step is cut, so nothing flows from one to another
            following, ended, cut = (
                joined(rollouts, k) for k in ("next_value", "terminated", "cut")
            )
            ratio = joined(rollouts, "ratio") if "ratio" in rollouts[0].steps else None
            return generalized_advantages(
                reward, value, following, ended, cut, plan.gamma, plan.gae_lambda, ratio
            )
        return map(np.concatenate, zip(*pairs, strict=True))


def _group_estimates(
    rollout: Rollout, reward: np.ndarray, plan: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Each token gets its completion's advantage. There is no value to learn, so no target."""
    totals = np.where(rollout.context["unscored"], np.nan, reward.reshape(rollout.shape).sum(1))
    each = ESTIMATORS[plan.algo](totals.reshape(-1, plan.group_size))
    return each.repeat(rollout.shape[1]) * rollout.steps["valid"], np.zeros_like(reward)


def training_rows(rollout: Rollout) -> Tree:
    """The rollout tensordict: views with one step, or one sequence, in each row."""
    length = rollout.row_steps
    unread = _FOR_ADVANTAGES if length else _FOR_ADVANTAGES | {"first", "valid"}
    rows = {name: field for name, field in rollout.steps.items() if name not in unread}
    if length is None:
        return rows
    return in_rows_of(length, rows) | rollout.context


def _merged_facts(pair: list[_Facts]) -> _Facts:
    (counts, names, figures), (more_counts, more_names, more_figures) = pair
    if names != more_names:
        raise UsageError(UNLIKE_RESULTS)
    merged = list(map(merged_figures, zip(figures, more_figures, strict=True)))
    return counts + more_counts, names, merged
