"""Train one policy, iteration by iteration and epoch by epoch."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from ppo_mpi.base.moments import merge_moments
from ppo_mpi.base.streams import stream
from ppo_mpi.buffers.metrics import merge_metrics
from ppo_mpi.config.plan import row_samples
from ppo_mpi.learn.adaptive import StepSize
from ppo_mpi.learn.infos import completed, merged_shapes
from ppo_mpi.learn.novelty import add_novelty
from ppo_mpi.learn.ppo import EpochData, Phase, Ppo
from ppo_mpi.learn.reuse import PolicyHistory, Ppg, ReplayPpo
from ppo_mpi.learn.rollout import Report, Rollout
from ppo_mpi.learn.state import Context
from ppo_mpi.learn.steps import AfterStep, Stepper
from ppo_mpi.nets.user_modules import HookObjects
from ppo_mpi.parallel.sums import ShardSum

Row = dict[str, Any]
# Iterations between audits that nothing has called for.
AUDIT_EVERY = 256
# Columns that all policies' rows have alike; and those that are not joined by a mean.
_COMMON = ("epoch", "iteration", "env_steps")
_JOINS: dict[str, Any] = {
    "samples": sum,
    "minibatches": sum,
    "kl_stop": any,
    "batch_size": max,
    "lr": max,
    "phase": max,
}


class Learner:
    """In each iteration: `begin_iteration`, `train` on every `next_epoch`, and `end_iteration`."""

    def __init__(self, context: Context, new_sum: Callable[[], ShardSum]) -> None:
        """Collective. `new_sum` is for vectors of the backend's present size, with the trailer."""
        self._context, self.policy = context, context.policy
        self._steps, self._hook_objects = Stepper(context, new_sum), HookObjects(context.plan)
        plan, seed, generation = context.plan, context.seed, context.state.generation
        kind = Ppg if plan.has_auxiliary_phase else ReplayPpo if plan.replay_iterations > 1 else Ppo
        self._algorithm, self.history = kind(context), PolicyHistory(context)
        self._phases: Iterator[Phase] = iter(())
        self._phase: Phase = iter(())
        self._shuffles = [stream(seed, "shuffle", generation, s) for s in context.shards]
        self._step_size = StepSize(context)
        # Whether the normaliser took in this iteration's observations at its start.
        self._has_merged = False
        # Whether max_grad_steps ended the latest epoch before its last minibatch.
        self.cut_short = False
        # Of the latest epoch's first minibatch.
        self._measured_batch_size: int | None = None

    def follow(self) -> None:
        """Collective. After user code has run: take up what it did to the model."""
        backend = self._context.backend
        self._steps.audit_is_due |= backend.follow()
        if backend.size != self._steps.size:
            self._steps.fit_sum()
            size = backend.vectors()["weights"].size
            self.history.entries = [old for old in self.history.entries if old[0].size == size]

    def begin_iteration(self, rollouts: list[Rollout], report: Report) -> None:
        """Takes a rollout for each of this rank's shards, and the report of all shards."""
        returns = self.policy.returns = merge_moments([self.policy.returns, report.returns])
        if self.policy.has_raw_values and returns.weight and returns.variance > 0:
            self.policy.has_raw_values, factor = False, float(1 / self.policy.reward_unit)
            self.policy.scale_values(factor)
            for steps in (rollout.steps for rollout in rollouts):
                steps |= {name: factor * steps[name] for name in ("value", "next_value")}
        self._has_merged = self.policy.unit_free and not self.policy.observations.weight
        if self._has_merged and report.observations.weight:
            self.policy.set_observations(report.observations)
            for rollout in (r for r in rollouts if r.row_steps is None and r.report.samples):
                rollout.steps["logp"] = rollout.reassess()
        state = self._context.state
        if keys := state.plan.step_info_keys:
            state.info_shapes = merged_shapes([state.info_shapes, report.info_shapes or {}])
            for own in rollouts:
                found = own.steps.get("info", {})
                own.steps["info"] = completed(found, own.size, keys, state.info_shapes)
        add_novelty(rollouts, self._context)
        self._phases = self._algorithm.phases(rollouts)
        self._steps.audit_is_due |= state.iteration % AUDIT_EVERY == 1

    def next_epoch(self) -> EpochData | None:
        """Collective. None once the iteration has no more."""
        while (epoch := next(self._phase, None)) is None:
            if (phase := next(self._phases, None)) is None:
                return None
            self._phase = phase
        return epoch

    def train(self, epoch: EpochData, after_step: AfterStep | None) -> Row:
        """Collective. Run one epoch under the present plan, and return its row of epochs.jsonl."""
        context, state, plan = self._context, self._context.state, self._context.plan
        lr, in_policy_phase = self._step_size.begin_epoch(), epoch.phase == "policy"
        if plan.has_ewma and not self.policy.ewma_weight:  # the moving average starts here
            context.backend.load_vectors({"proximal": context.backend.vectors()["weights"]})
            self.policy.ewma_weight = 1.0
        result = self._steps.run(epoch, self._shuffles, lr, after_step)
        norms, kl_stop = self._steps.norms, self._steps.kl_stop
        means, explained = result.means(), self._algorithm.explained_variance
        self.cut_short = not kl_stop and sum(result.sizes) < sum(epoch.counts)
        self._measured_batch_size = result.sizes[0] * row_samples(plan) if result.sizes else None
        if in_policy_phase:
            self._step_size.end_epoch(means.get("approx_kl"), len(norms), kl_stop)
        if kl_stop:
            self._phase = iter(())
        return {
            "epoch": state.epoch,
            "iteration": state.iteration,
            "env_steps": state.env_steps,
            **({"phase": epoch.phase} if plan.has_auxiliary_phase else {}),
            "batch_size": self._measured_batch_size,
            "minibatches": len(result.sizes),
            "samples": sum(result.sizes) if plan.lm else int(result.weight),
            "lr": lr,
            **({"explained_variance": explained} if in_policy_phase else {}),
            **means,
            "grad_norm": sum(norms) / len(norms) if norms else None,
            **({} if plan.target_kl is None else {"kl_stop": kl_stop}),
        }

    def end_iteration(self, report: Report) -> Row:
        """Returns columns for the metrics row."""
        policy, terms = self.policy, report.reward_terms or {}
        # Only now, so that every epoch scored the data as it was collected.
        if not self._has_merged:
            policy.set_observations(merge_moments([policy.observations, report.observations]))
        self._step_size.end_iteration()
        self._steps.end_iteration()
        return {term: total / max(1, report.samples) for term, total in terms.items()} | {
            "lr": self._step_size.latest,
            "batch_size": self._measured_batch_size,
            "explained_variance": self._algorithm.explained_variance,
            "noise_scale": policy.noise.scale,
            **self._algorithm.field_means,
        }

    def end(self) -> None:
        self._steps.end()

    @property
    def has_left_kernels(self) -> bool:
        return bool(self._steps.audited and not self._steps.audited.is_compiled)

    def buffer_metrics(self) -> Any:
        """Collective. Those of all shards' replay buffers, if there are any."""
        own, context = self._algorithm.report(), self._context
        return context.world.reduce_shards(own, context.plan.shards, merge_metrics) if own else {}

    def state_dict(self) -> Row:
        return self.policy.state_dict() | {
            "history": self.history.entries,
            "hooks": self._hook_objects.state_dict(),
        }

    def load_state_dict(self, saved: Row) -> None:
        self.policy.load_state_dict(saved)
        self.history.entries = saved["history"]
        self._hook_objects.load_state_dict(saved.get("hooks", {}))

    def shard_state(self, position: int) -> Row:
        shuffle = self._shuffles[position].bit_generator.state
        state = {"shuffle": shuffle, "algorithm": self._algorithm.shard_state(position)}
        # A hook's object has seen only its rank's shards. Rank 0's is in `state_dict`.
        is_first_of_rank = position == 0 and not self._context.world.is_root
        return state | ({"hooks": self._hook_objects.state_dict()} if is_first_of_rank else {})

    def load_shard_state(self, position: int, saved: Row) -> None:
        self._shuffles[position].bit_generator.state = saved["shuffle"]
        self._algorithm.load_shard_state(position, saved["algorithm"])
        if position == 0:
            self._hook_objects.load_state_dict(saved.get("hooks", {}))


def over_policies(rows: Mapping[str, Row], weights: Mapping[str, float] | None = None) -> Row:
    """One learner's row as it is; or of several, the figures over all and then each one's own.

    Means are weighted by each policy's samples.
    """
    first, *others = rows.values()
    if not others:
        return first
    weights = weights or {policy: row["samples"] for policy, row in rows.items()}
    joined: Row = {}
    for name in dict.fromkeys(chain(*rows.values())):
        known = {policy: row[name] for policy, row in rows.items() if row.get(name) is not None}
        if name in _COMMON:
            joined[name] = first[name]
        elif name in _JOINS:
            joined[name] = _JOINS[name](known.values()) if known else None
        else:
            total = sum(weights[policy] * value for policy, value in known.items())
            weight = sum(weights[policy] for policy in known)
            joined[name] = total / weight if weight else None
    return joined | by_policy(rows)


def by_policy(rows: Mapping[str, Row]) -> Row:
    """Each one's own figures, as NAME/POLICY."""
    return {
        f"{name}/{policy}": value
        for policy, row in rows.items()
        for name, value in row.items()
        if name not in _COMMON
    }
