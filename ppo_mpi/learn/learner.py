"""Train one policy: each shard's gradient sum, the sum over shards, one division, and Adam."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import merge_moments
from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.base.trees import Tree
from ppo_mpi.buffers.metrics import merge_metrics
from ppo_mpi.config.plan import batch_rows, row_samples
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.adaptive import NoiseMeter, StepSize
from ppo_mpi.learn.novelty import add_novelty
from ppo_mpi.learn.ppo import EpochData, Phase, Ppo
from ppo_mpi.learn.reuse import PolicyHistory, Ppg, ReplayPpo
from ppo_mpi.learn.rollout import Report, Rollout
from ppo_mpi.learn.state import Context
from ppo_mpi.minibatch import Entry, StepResult, exact_shares, minibatch_gen, run_epoch
from ppo_mpi.nets.backend import Audited, Number, Update, Vector
from ppo_mpi.nets.devices import as_floats, set_tail
from ppo_mpi.nets.user_modules import HookObjects
from ppo_mpi.parallel.sums import ShardSum

Row = dict[str, Any]
# After its gradient, a shard's vector carries the figures that decide what the step does: its
# weight, its KL sum, its estimate of the gradient variance with a 1 if it has one, and a 1 if
# it comes from the kernels.
TRAILER = 5
# Iterations between audits that nothing has called for.
AUDIT_EVERY = 256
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


class _Step(NamedTuple):
    """A step that was taken, unless its norm turns out not to be finite."""

    losses: list[Entry]
    norm: Number
    count: Number
    variances: Number
    measured: Number
    ewma_weight_before: float


class Learner:
    """In each iteration: `begin_iteration`, `train` on every `next_epoch`, and `end_iteration`."""

    def __init__(self, context: Context, new_sum: Callable[[], ShardSum]) -> None:
        """Collective. `new_sum` is for vectors of the backend's present size, with the trailer."""
        self._context, self._new_sum, self.policy = context, new_sum, context.policy
        self._summed, self._size = new_sum(), context.backend.size
        self._audited = context.backend if isinstance(context.backend, Audited) else None
        self._audit_is_due, self._hook_objects = False, HookObjects(context.plan)
        # Shard 0's latest in a policy phase, on the rank that has it.
        self._share_to_audit: Tree | None = None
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
        # Whether the normaliser took in this iteration's observations at its start.
        self._has_merged = False
        # Whether max_grad_steps ended the latest epoch before its last minibatch.
        self.cut_short = False
        # Of the latest epoch's first minibatch.
        self._measured_batch_size: int | None = None

    def follow(self) -> None:
        """Collective. After user code has run: take up what it did to the model."""
        backend = self._context.backend
        self._audit_is_due |= backend.follow()
        if backend.size != self._size:
            self._summed, self._size = self._new_sum(), backend.size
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
        add_novelty(rollouts, self._context)
        self._phases = self._algorithm.phases(rollouts)
        self._audit_is_due |= self._context.state.iteration % AUDIT_EVERY == 1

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
        # A GPU is waited for only where the host must decide: else once, when the epoch ends.
        waits = plan.device == "cpu" or plan.target_kl is not None
        has_kl_limit = self._starts_apart or plan.target_kl is not None
        watches_kl = in_policy_phase and waits and has_kl_limit
        if plan.has_ewma and not self.policy.ewma_weight:  # the moving average starts here
            context.backend.load_vectors({"proximal": context.backend.vectors()["weights"]})
            self.policy.ewma_weight = 1.0

        sizes, unsettled = exact_shares(epoch.counts, size), list[_Step]()
        steps_left = len(sizes[0])

        def step(shares: Sequence[Tree]) -> StepResult:
            nonlocal kl_stop, steps_left
            steps_left -= 1
            measuring = noise_interval and self.policy.steps % noise_interval == 0
            losses, total = self._audited_sum(shares, bool(measuring), in_policy_phase)
            trailer = total[-TRAILER:]
            count, kl, variances, measured, _ = trailer.tolist() if waits else trailer + 0
            if kl_stop := watches_kl and self._exceeds_target(kl / count):
                return losses if plan.device == "cpu" else as_floats(losses), True
            before = self.policy.ewma_weight
            norm = self._apply(total[:-TRAILER], count, lr, epoch.phase)
            unsettled.append(_Step(losses, norm, count, variances, measured, before))
            if waits or not steps_left or state.out_of_grad_steps:
                norms.extend(self._settle(unsettled, epoch.phase))
                if self.policy.skipped_in_a_row:
                    return losses, False
            if after_step:
                after_step()
            return losses, state.out_of_grad_steps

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
        if not self._has_merged:
            policy.set_observations(merge_moments([policy.observations, report.observations]))
        self._step_size.end_iteration()
        return {term: total / max(1, report.samples) for term, total in terms.items()} | {
            "lr": self._step_size.latest,
            "batch_size": self._measured_batch_size,
            "explained_variance": self._algorithm.explained_variance,
            "noise_scale": policy.noise.scale,
        }

    def end(self) -> None:
        """However the run ends. No step is left to take in torch, so a difference is only told."""
        if difference := self._audit():
            log.warning(
                f"The last steps may not have followed your code: {difference}, for no reason "
                "that the kernels could see. Train such a model with --backend torch."
            )

    @property
    def has_left_kernels(self) -> bool:
        return bool(self._audited and not self._audited.is_compiled)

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

    def _exceeds_target(self, kl: float) -> bool:
        state, target = self._context.state, self._context.state.plan.target_kl
        if not math.isfinite(kl):
            return False
        if self._starts_apart and self._first_kl[0] != state.iteration:
            self._first_kl = state.iteration, kl
        return target is not None and kl - self._first_kl[1] > target

    def _audit(self) -> str | None:
        share = self._share_to_audit
        return self._audited.audit(share, self._context.plan) if self._audited and share else None

    def _audited_sum(
        self, shares: Sequence[Tree], measuring: bool, in_policy_phase: bool
    ) -> tuple[list[Entry], Vector]:
        """Only shard 0 is compared, and the trailer tells the others: so any rank count agrees."""
        context, audited = self._context, self._audited
        if audited and in_policy_phase and 0 in context.shards:
            self._share_to_audit = shares[0]
            if self._audit_is_due and (difference := self._audit()):
                audited.step_aside(difference)
            self._audit_is_due = False
        losses, total = self._add_gradients(shares, measuring)
        if audited and 0 < total[-1] < context.plan.shards:
            audited.step_aside("they differ from the plain code on another rank")
            return self._add_gradients(shares, measuring)
        return losses, total

    def _add_gradients(self, shares: Sequence[Tree], measuring: bool) -> tuple[list[Entry], Vector]:
        plan, step = self._context.plan, self._context.state.grad_steps
        vectors = list(self._summed.rows())
        sizes = [len(share["target"]) for share in shares]
        keys = [key + step for key in self._keys]
        filled: Any = shares, vectors, keys
        if not all(sizes):
            filled = [list(compress(each, sizes)) for each in filled]
        found = iter(self._context.backend.gradients(filled[0], plan, filled[1], filled[2]))
        is_compiled = float(bool(self._audited and self._audited.is_compiled))
        losses: list[Entry] = []
        for size, share, vector, key in zip(sizes, shares, vectors, keys, strict=True):
            if size == 0:
                vector[:] = 0
                set_tail(vector, [is_compiled])
                losses.append((0, 0, {}))
                continue
            (weight, sums), variance = next(found), None
            if measuring:
                variance = self._noise.variance(share, plan, vector[:-TRAILER], weight, key)
            measured = (0.0, 0.0) if variance is None else (variance, 1.0)
            set_tail(vector, (weight, sums.get("approx_kl", 0.0), *measured, is_compiled))
            losses.append((size, weight, sums))
        return losses, self._summed.total()

    def _apply(self, total: Vector, count: Number, lr: float, phase: str) -> Number:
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
        policy.adam_steps[phase], state.grad_steps = update.step, state.grad_steps + 1
        policy.ewma_weight = ewma_weight if ewma else policy.ewma_weight
        return policy.backend.apply(total, count, update)

    def _settle(self, steps: list[_Step], phase: str) -> list[float]:
        """Empty `steps`, and turn their losses into floats. Returns the norms of the sound ones."""
        state, policy, norms = self._context.state, self.policy, []
        known = steps if state.plan.device == "cpu" else as_floats(steps)
        for step, (losses, norm, count, variances, measured, before) in zip(
            steps, known, strict=True
        ):
            if math.isfinite(norm):
                norms.append(norm)
                policy.skipped_in_a_row, step.losses[:] = 0, losses
                if measured:
                    self._noise.record(variances / measured, norm, count)
            else:
                policy.adam_steps[phase] -= 1
                state.grad_steps, policy.ewma_weight = state.grad_steps - 1, before
                self._count_skip(losses)
                step.losses[:] = [(rows, weight, {}) for rows, weight, _ in losses]
        steps.clear()
        return norms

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
