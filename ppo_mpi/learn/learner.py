"""Train one policy: each shard's gradient sum, the sum over shards, one division, and Adam."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

from ppo_mpi.base.moments import merge_moments
from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.base.trees import Tree
from ppo_mpi.buffers.metrics import merge_metrics
from ppo_mpi.config.plan import batch_rows, row_samples
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.adaptive import NoiseMeter, StepSize
from ppo_mpi.learn.ppo import EpochData, Phase, Ppo
from ppo_mpi.learn.reuse import PolicyHistory, Ppg, ReplayPpo
from ppo_mpi.learn.rollout import Report, Rollout
from ppo_mpi.learn.state import Context
from ppo_mpi.minibatch import Entry, StepResult, exact_shares, minibatch_gen, run_epoch
from ppo_mpi.nets.backend import Update, Vector
from ppo_mpi.parallel.sums import ShardSum

Row = dict[str, Any]
# After its gradient, a shard's vector carries the figures that decide what the step does: its
# weight, its KL sum, and its estimate of the gradient variance with a 1 if it has one.
TRAILER = 4
MAX_SKIPS_IN_A_ROW = 5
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

    def __init__(self, context: Context, summed: ShardSum) -> None:
        self._context, self._summed, self.policy = context, summed, context.policy
        plan, seed, generation = context.plan, context.seed, context.state.generation
        kind = Ppg if plan.has_auxiliary_phase else ReplayPpo if plan.replay_iterations > 1 else Ppo
        self._algorithm, self.history = kind(context), PolicyHistory(context)
        self._phases: Iterator[Phase] = iter(())
        self._phase: Phase = iter(())
        self._shuffles = [stream(seed, "shuffle", generation, s) for s in context.shards]
        self._keys = [derived_seed(seed, "model", generation, s) << 31 for s in context.shards]
        self._noise, self._step_size = NoiseMeter(context), StepSize(context)
        # An average or a stale policy is some way off before the first step. Only steps can close
        # that gap, so counting it against target_kl would stop every later iteration at once.
        self._starts_apart = plan.has_ewma or plan.staleness > 0
        self._first_kl = 0, 0.0  # an iteration, and the KL of its first minibatch
        # Whether max_grad_steps ended the latest epoch before its last minibatch.
        self.cut_short = False
        # Of the latest epoch's first minibatch.
        self._measured_batch_size: int | None = None

    def begin_iteration(self, rollouts: list[Rollout], report: Report) -> None:
        """Takes a rollout for each of this rank's shards, and the report of all shards."""
        returns = self.policy.returns = merge_moments([self.policy.returns, report.returns])
        if self.policy.has_raw_values and returns.weight and returns.variance > 0:
            self.policy.has_raw_values, factor = False, float(1 / returns.deviation)
            self.policy.scale_values(factor)
            for steps in (rollout.steps for rollout in rollouts):
                steps |= {name: factor * steps[name] for name in ("value", "next_value")}
        self._phases = self._algorithm.phases(rollouts)

    def next_epoch(self) -> EpochData | None:
        """Collective. None once the iteration has no more."""
        while (epoch := next(self._phase, None)) is None:
            if (phase := next(self._phases, None)) is None:
                return None
            self._phase = phase
        return epoch

    def train(self, epoch: EpochData, after_step: Callable[[], object] | None) -> Row:
        """Collective. Run one epoch under the present plan, and return its row of epochs.jsonl."""
        context, state, plan = self._context, self._context.state, self._context.plan
        size, in_policy_phase = batch_rows(plan.batch_size, plan), epoch.phase == "policy"
        noise_interval = self._noise.interval(size) if in_policy_phase else 0
        norms: list[float] = []
        kl_stop, lr = False, self._step_size.begin_epoch()
        watches_kl = in_policy_phase and (self._starts_apart or plan.target_kl is not None)
        if plan.has_ewma and not self.policy.ewma_weight:  # the moving average starts here
            context.backend.load_vectors({"proximal": context.backend.vectors()["weights"]})
            self.policy.ewma_weight = 1.0

        def step(shares: Sequence[Tree]) -> StepResult:
            nonlocal kl_stop
            measuring = noise_interval and self.policy.steps % noise_interval == 0
            losses, total = self._add_gradients(shares, bool(measuring))
            count, kl, variances, measured = total[-TRAILER:].tolist()
            if kl_stop := watches_kl and self._exceeds_target(kl / count):
                return losses, True
            norm = self._apply(total[:-TRAILER], count, lr, epoch.phase)
            if not math.isfinite(norm):
                self._count_skip(losses)
                return [(rows, weight, {}) for rows, weight, _ in losses], False
            norms.append(norm)
            if measured:
                self._noise.record(variances / measured, norm, count)
            if after_step:
                after_step()
            return losses, state.out_of_grad_steps

        sizes = exact_shares(epoch.counts, size)
        gen = partial(minibatch_gen, prefetch=plan.prefetch, constant=True)
        each = zip(context.shards, epoch.data, epoch.rows, self._shuffles, strict=True)
        generators = [
            gen(data, sizes=sizes[shard].tolist(), rows=rows, rng=rng)
            for shard, data, rows, rng in each
        ]
        result = run_epoch(step, generators, context.world, plan.shards)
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
        policy.set_observations(merge_moments([policy.observations, report.observations]))
        self._step_size.end_iteration()
        return {term: total / max(1, report.samples) for term, total in terms.items()} | {
            "lr": self._step_size.latest,
            "batch_size": self._measured_batch_size,
            "explained_variance": self._algorithm.explained_variance,
            "noise_scale": policy.noise.scale,
        }

    def buffer_metrics(self) -> Any:
        """Collective. Those of all shards' replay buffers, if there are any."""
        own, context = self._algorithm.report(), self._context
        return context.world.reduce_shards(own, context.plan.shards, merge_metrics) if own else {}

    def state_dict(self) -> Row:
        return self.policy.state_dict() | {"history": self.history.entries}

    def load_state_dict(self, saved: Row) -> None:
        self.policy.load_state_dict(saved)
        self.history.entries = saved["history"]

    def shard_state(self, position: int) -> Row:
        shuffle = self._shuffles[position].bit_generator.state
        return {"shuffle": shuffle, "algorithm": self._algorithm.shard_state(position)}

    def load_shard_state(self, position: int, saved: Row) -> None:
        self._shuffles[position].bit_generator.state = saved["shuffle"]
        self._algorithm.load_shard_state(position, saved["algorithm"])

    def _exceeds_target(self, kl: float) -> bool:
        state, target = self._context.state, self._context.state.plan.target_kl
        if not math.isfinite(kl):
            return False
        if self._starts_apart and self._first_kl[0] != state.iteration:
            self._first_kl = state.iteration, kl
        return target is not None and kl - self._first_kl[1] > target

    def _add_gradients(self, shares: Sequence[Tree], measuring: bool) -> tuple[list[Entry], Vector]:
        plan, step = self._context.plan, self._context.state.grad_steps
        vectors = list(self._summed.rows())
        sizes = [len(share["target"]) for share in shares]
        keys = [key + step for key in self._keys]
        filled: Any = shares, vectors, keys
        if not all(sizes):
            filled = [list(compress(each, sizes)) for each in filled]
        found = iter(self._context.backend.gradients(filled[0], plan, filled[1], filled[2]))
        losses: list[Entry] = []
        for size, share, vector, key in zip(sizes, shares, vectors, keys, strict=True):
            if size == 0:
                vector[:] = 0
                losses.append((0, 0, {}))
                continue
            (weight, sums), variance = next(found), None
            if measuring:
                variance = self._noise.variance(share, plan, vector[:-TRAILER], weight, key)
            vector[-4], vector[-3] = weight, sums.get("approx_kl", 0.0)
            vector[-2], vector[-1] = (0.0, 0.0) if variance is None else (variance, 1.0)
            losses.append((size, weight, sums))
        return losses, self._summed.total()

    def _apply(self, total: Vector, count: float, lr: float, phase: str) -> float:
        plan, state, policy = self._context.plan, self._context.state, self.policy
        ewma = plan.has_ewma and phase == "policy"
        ewma_weight = 1 + plan.ewma_decay * policy.ewma_weight
        update = Update(
            lr=lr,
            step=policy.adam_steps.get(phase, 0) + 1,
            phase=phase,
            epsilon=plan.adam_epsilon,
            max_norm=plan.max_grad_norm or math.inf,
            weight_decay=plan.weight_decay,
            ewma_share=1 / ewma_weight if ewma else 0.0,
        )
        norm = policy.backend.apply(total, count, update)
        if math.isfinite(norm):
            policy.adam_steps[phase], policy.skipped_in_a_row = update.step, 0
            state.grad_steps += 1
            if ewma:
                policy.ewma_weight = ewma_weight
        return norm

    def _count_skip(self, losses: list[Entry]) -> None:
        state, policy = self._context.state, self._context.policy
        state.skipped_steps += 1
        policy.skipped_in_a_row += 1
        if policy.skipped_in_a_row < MAX_SKIPS_IN_A_ROW:
            return
        own = [[name for name, v in sums.items() if not math.isfinite(v)] for *_, sums in losses]
        shards = self._context.world.allgather_shards(own)
        found = [f"{', '.join(names)} in shard {s}" for s, names in enumerate(shards) if names]
        where = "; ".join(found[:8]) or "the gradient alone, with every loss finite"
        raise TrainingError(
            f"{MAX_SKIPS_IN_A_ROW} gradient steps in a row were not finite, and were skipped, at "
            f"epoch {state.epoch}. Not finite: {where}. Lower --lr; if rewards or observations are "
            "large, pass --normalize-reward and --normalize-obs; check your own model or loss."
        )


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
