"""An epoch's gradient steps: each shard's sum, the sum over shards, one division, and the update.

`Stepper._step` defines a step. The kernels take the ordinary ones without it, with the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import derived_seed
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.plan import batch_rows
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.adaptive import NoiseMeter, variance_from_halves
from ppo_mpi.learn.ppo import EpochData
from ppo_mpi.learn.state import Context
from ppo_mpi.minibatch import (
    Entry,
    Minibatches,
    StepResult,
    Tally,
    Totals,
    exact_shares,
    minibatch_gen,
    run_epoch,
)
from ppo_mpi.nets.backend import TRAILER, Audited, Epochs, Number, Rules, Taken, Update, Vector
from ppo_mpi.nets.devices import as_floats, set_tail
from ppo_mpi.parallel.sums import HostSum, ShardSum

MAX_SKIPS_IN_A_ROW = 5
_all_rows = lru_cache(maxsize=4)(np.arange)


class AfterStep(NamedTuple):
    """What the trainer does between gradient steps."""

    call: Callable[[], object]
    # How many steps may be taken before it has to be called. None if it must see each.
    steps_until_due: Callable[[], int] | None


class _Step(NamedTuple):
    """A step that was taken, unless its norm turns out not to be finite."""

    losses: list[Entry]
    norm: Number
    count: Number
    variances: Number
    measured: Number
    ewma_weight_before: float


class Stepper:
    def __init__(self, context: Context, new_sum: Callable[[], ShardSum]) -> None:
        """Collective. `new_sum` is for vectors of the backend's present size, with the trailer."""
        self._context, self._new_sum, self.policy = context, new_sum, context.policy
        self.audited = context.backend if isinstance(context.backend, Audited) else None
        self.audit_is_due, self._noise = False, NoiseMeter(context)
        # Gives shard 0's latest share in a policy phase, on the rank that has it.
        self._share_to_audit: Callable[[], Tree] | None = None
        plan, seed, generation = context.plan, context.seed, context.state.generation
        self._keys = [derived_seed(seed, "model", generation, s) << 31 for s in context.shards]
        # An average or a stale policy is some way off before the first step. Only steps can close
        # that gap, so counting it against target_kl would stop every later iteration at once.
        self._starts_apart = plan.has_ewma or plan.staleness > 0
        self._first_kl = 0, 0.0  # an iteration, and the KL of its first minibatch
        self.fit_sum()

    def fit_sum(self) -> None:
        """Collective. To the backend's present size."""
        self._summed, self.size = self._new_sum(), self._context.backend.size
        self._epochs: Epochs | None = None
        if self.audited and self.audited.is_compiled and isinstance(self._summed, HostSum):
            self._epochs = self.audited.epochs(self._summed, self._context.world)

    def run(
        self,
        epoch: EpochData,
        shuffles: Sequence[np.random.Generator],
        lr: float,
        after_step: AfterStep | None,
    ) -> Totals:
        """Collective. Afterwards `norms` has those of the sound steps, and `kl_stop` is set."""
        context, plan = self._context, self._context.plan
        size, in_policy_phase = batch_rows(plan.batch_size, plan), epoch.phase == "policy"
        self._phase, self._lr, self._after_step = epoch.phase, lr, after_step
        self._noise_interval = self._noise.interval(size) if in_policy_phase else 0
        # A GPU is waited for only where the host must decide: else once, when the epoch ends.
        self._waits = plan.device == "cpu" or plan.target_kl is not None
        has_kl_limit = self._starts_apart or plan.target_kl is not None
        self._watches_kl = in_policy_phase and self._waits and has_kl_limit
        self.norms: list[float] = []
        self.kl_stop, self._unsettled = False, list[_Step]()
        # The sum over shards for the next step, if the kernels have found it.
        self._found: Vector | None = None

        own = slice(context.shards.start, context.shards.stop)
        sizes = exact_shares(epoch.counts, size)[own]
        gen = partial(minibatch_gen, prefetch=plan.prefetch, constant=True)
        each = zip(epoch.data, sizes.tolist(), epoch.rows, epoch.counts[own], shuffles, strict=True)
        generators = [
            gen(data, sizes=shares, rows=_all_rows(count) if rows is None else rows, rng=rng)
            for data, shares, rows, count, rng in each
        ]
        self._steps_left = sizes.shape[1]
        epochs = None if after_step and not after_step.steps_until_due else self._epochs
        epochs = epochs if self._steps_left else None
        if epochs and self.audit_is_due:
            self._audit_if_due(partial(generators[0].minibatch, 0))
        if not (epochs and self.audited and self.audited.is_compiled):
            return run_epoch(self._step, generators, context.world, plan.shards)
        begun = self._run_compiled(epochs, generators, sizes)
        step = None if self._found is None else self._step
        return run_epoch(step, generators, context.world, plan.shards, begun)

    def end_iteration(self) -> None:
        """Keep only the share to audit, and not the rollout that it comes from."""
        if self._share_to_audit:
            share = self._share_to_audit()
            self._share_to_audit = lambda: share

    def end(self) -> None:
        """However the run ends. No step is left to take in torch, so a difference is only told."""
        if difference := self._audit():
            log.warning(
                f"The last steps may not have followed your code: {difference}, for no reason "
                "that the kernels could see. Train such a model with --backend torch."
            )

    def _step(self, shares: Sequence[Tree]) -> StepResult:
        state, interval = self._context.state, self._noise_interval
        self._context.world.pulse.beats += 1
        self._steps_left -= 1
        measuring = interval and self.policy.steps % interval == 0
        losses, total = self._audited_sum(shares, bool(measuring))
        trailer = total[-TRAILER:]
        count, kl, variances, measured, _ = trailer.tolist() if self._waits else trailer + 0
        if self._watches_kl and self._exceeds_target(kl / count):
            self.kl_stop = True
            return losses if state.plan.device == "cpu" else as_floats(losses), True
        before, update = self.policy.ewma_weight, self._next_update()
        self._count_steps(1, 1 + state.plan.ewma_decay * before)
        norm = self.policy.backend.apply(total[:-TRAILER], count, update)
        self._unsettled.append(_Step(losses, norm, count, variances, measured, before))
        if self._waits or not self._steps_left or state.out_of_grad_steps:
            self._settle()
            if self.policy.skipped_in_a_row:
                return losses, False
        if self._after_step:
            self._after_step.call()
        return losses, state.out_of_grad_steps

    def _run_compiled(
        self, epochs: Epochs, generators: list[Minibatches], sizes: np.ndarray
    ) -> list[Tally]:
        """Up to the first step that is out of the ordinary. Returns each shard's totals."""
        state, plan, policy = self._context.state, self._context.plan, self.policy
        is_first = self._watches_kl and self._starts_apart and self._first_kl[0] != state.iteration
        limit = plan.target_kl if self._watches_kl else None
        rules = Rules(
            self._next_update(),
            noise=(self._noise_interval, policy.steps, self._noise.most_rows),
            kl=(math.nan if is_first else self._first_kl[1], math.inf if limit is None else limit),
            ewma=(plan.ewma_decay, policy.ewma_weight),
        )
        data: list[Any] = [own.data for own in generators]
        epochs.begin(data, [own.order for own in generators], sizes, plan, rules)
        while self._steps_left and self._found is None and not state.out_of_grad_steps:
            count = min(self._steps_left, (plan.max_grad_steps or 2**62) - state.grad_steps)
            if self._after_step and self._after_step.steps_until_due:
                count = min(count, self._after_step.steps_until_due())
            try:
                epochs.take(count)
            finally:
                self._record(taken := epochs.taken())
            if is_first and not math.isnan(taken.kl_base):
                self._first_kl = state.iteration, taken.kl_base
            if len(taken.steps) < count:
                self._found = cast(HostSum, self._summed).result
            elif self._after_step:
                self._after_step.call()
        names, losses = epochs.end()
        if not len(losses):
            return []
        self._audit_if_due(partial(generators[0].minibatch, len(losses) - 1))
        # In the order of the steps, as `run_epoch` adds them.
        sums = losses.cumsum(axis=0, dtype=np.float64)[-1].tolist()
        return [
            (shares, own[-1], names, own[: len(names)] + own[-1:] * len(names))
            for shares, own in zip(sizes[:, : len(losses)].tolist(), sums, strict=True)
        ]

    def _record(self, taken: Taken) -> None:
        if count := len(steps := taken.steps):
            self._steps_left, self.policy.skipped_in_a_row = self._steps_left - count, 0
            self._count_steps(count, taken.ewma_weight)
            for norm, samples, variances, measured in steps.tolist():
                self.norms.append(norm)
                if measured:
                    self._noise.record(variances / measured, norm, samples)

    def _exceeds_target(self, kl: float) -> bool:
        state, target = self._context.state, self._context.state.plan.target_kl
        if not math.isfinite(kl):
            return False
        if self._starts_apart and self._first_kl[0] != state.iteration:
            self._first_kl = state.iteration, kl
        return target is not None and kl - self._first_kl[1] > target

    def _audit(self) -> str | None:
        share = self._share_to_audit
        return self.audited.audit(share(), self._context.plan) if self.audited and share else None

    def _audit_if_due(self, first_share: Callable[[], Tree]) -> None:
        """Only shard 0 is compared, and the trailer tells the others: so any rank count agrees."""
        if self.audited and self._phase == "policy":
            self._share_to_audit = first_share if 0 in self._context.shards else None
            if self.audit_is_due and (difference := self._audit()):
                self.audited.step_aside(difference)
            self.audit_is_due = False

    def _audited_sum(self, shares: Sequence[Tree], measuring: bool) -> tuple[list[Entry], Vector]:
        context, audited = self._context, self.audited
        self._audit_if_due(lambda: shares[0])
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
        kernels = self.audited if self.audited and self.audited.is_compiled else None
        is_compiled = float(bool(kernels))
        compare = kernels.variance_from_halves if kernels else variance_from_halves
        losses: list[Entry] = []
        for size, share, vector, key in zip(sizes, shares, vectors, keys, strict=True):
            if size == 0:
                vector[:] = 0
                set_tail(vector, [is_compiled])
                losses.append((0, 0, {}))
                continue
            (weight, sums), variance = next(found), None
            if measuring:
                variance = self._noise.variance(share, vector[:-TRAILER], weight, key, compare)
            measured = (0.0, 0.0) if variance is None else (variance, 1.0)
            set_tail(vector, (weight, sums.get("approx_kl", 0.0), *measured, is_compiled))
            losses.append((size, weight, sums))
        total, self._found = self._found, None
        return losses, self._summed.total() if total is None else total

    def _next_update(self) -> Update:
        plan, policy = self._context.plan, self.policy
        has_ewma = plan.has_ewma and self._phase == "policy"
        return Update(
            lr=self._lr,
            step=policy.adam_steps.get(self._phase, 0) + 1,
            phase=self._phase,
            epsilon=plan.adam_epsilon,
            max_norm=plan.max_grad_norm or math.inf,
            weight_decay=plan.weight_decay,
            ewma_share=1 / (1 + plan.ewma_decay * policy.ewma_weight) if has_ewma else 0.0,
        )

    def _count_steps(self, count: int, ewma_weight: float) -> None:
        state, policy = self._context.state, self.policy
        policy.adam_steps[self._phase] = policy.adam_steps.get(self._phase, 0) + count
        state.grad_steps += count
        if state.plan.has_ewma and self._phase == "policy":
            policy.ewma_weight = ewma_weight

    def _settle(self) -> None:
        """Empty `_unsettled`, turn its losses into floats, and keep the sound steps' norms."""
        state, policy, steps = self._context.state, self.policy, self._unsettled
        known = steps if state.plan.device == "cpu" else as_floats(steps)
        for step, (losses, norm, count, variances, measured, before) in zip(
            steps, known, strict=True
        ):
            if math.isfinite(norm):
                self.norms.append(norm)
                policy.skipped_in_a_row, step.losses[:] = 0, losses
                if measured:
                    self._noise.record(variances / measured, norm, count)
            else:
                self._count_steps(-1, before)
                self._count_skip(losses)
                step.losses[:] = [(rows, weight, {}) for rows, weight, _ in losses]
        steps.clear()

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
