"""Gradient steps: each shard's sum, the sum over shards, one division, and Adam."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from ppo_mpi.algorithms.interface import Context, EpochData
from ppo_mpi.algorithms.noise_meter import NoiseMeter
from ppo_mpi.algorithms.step_size import StepSize
from ppo_mpi.backends.interface import Objective, Update, Vector
from ppo_mpi.batch.plan import batch_rows, row_samples
from ppo_mpi.errors import TrainingError
from ppo_mpi.functional.streams import derived_seed, stream
from ppo_mpi.functional.trees import Tree
from ppo_mpi.metrics.tally import Entry
from ppo_mpi.minibatch import Source, StepResult, exact_splits, run_epoch
from ppo_mpi.parallel.sums import ShardSum

# After its gradient, a shard's vector carries the figures that decide what the step does: its
# weight, its KL sum, and its estimate of the gradient variance with a 1 if it has one.
TRAILER = 4
MAX_SKIPS_IN_A_ROW = 5


class Trained(NamedTuple):
    row: dict[str, Any]  # of epochs.jsonl
    # Whether the KL limit ended the epoch, and with it the phase.
    kl_stop: bool


class Learner:
    def __init__(self, context: Context, summed: ShardSum) -> None:
        self._context, self._summed = context, summed
        config, generation = context.config, context.state.generation
        self.shuffles = [stream(config.seed, "shuffle", generation, s) for s in context.shards]
        self._keys = [
            derived_seed(config.seed, "model", generation, s) << 31 for s in context.shards
        ]
        self._noise, self.step_size = NoiseMeter(context), StepSize(context)
        # An average or a stale policy is some way off before the first step. Only steps can close
        # that gap, so counting it against target_kl would stop every later iteration at once.
        self._starts_apart = config.has_ewma or config.staleness > 0
        self._first_kl = 0, 0.0  # an iteration, and the KL of its first minibatch
        # Whether max_grad_steps ended an iteration before its last minibatch.
        self.cut_short = False
        # Of the latest epoch's first minibatch.
        self.measured_batch_size: int | None = None

    def may_go_on(self) -> bool:
        """Whether the iteration can have another epoch."""
        self.cut_short |= self._context.state.out_of_grad_steps
        return not self.cut_short

    def train(self, epoch: EpochData, after_step: Callable[[], object] | None) -> Trained:
        """Run one epoch under the present plan."""
        context, config, state = self._context, self._context.config, self._context.state
        size, objective = batch_rows(state.plan.batch_size, config), self._objective(epoch.phase)
        in_policy_phase = epoch.phase == "policy"
        noise_interval = self._noise.interval(size) if in_policy_phase else 0
        norms: list[float] = []
        kl_stop, lr = False, self.step_size.begin_epoch()
        watches_kl = in_policy_phase and (self._starts_apart or state.plan.target_kl is not None)

        def step(shares: Sequence[Tree]) -> StepResult:
            nonlocal kl_stop
            measuring = noise_interval and context.policy.steps % noise_interval == 0
            losses, total = self._add_gradients(shares, objective, bool(measuring))
            count, kl, variances, measured = total[-TRAILER:].tolist()
            if kl_stop := watches_kl and self._exceeds_target(kl / count):
                return losses, True
            norm = self._apply(total[:-TRAILER], count, lr, epoch.phase, objective.ewma)
            if not math.isfinite(norm):
                self._count_skip(losses)
                return [(rows, weight, {}) for rows, weight, _ in losses], False
            norms.append(norm)
            if measured:
                self._noise.record(variances / measured, norm, count)
            if after_step:
                after_step()
            return losses, state.out_of_grad_steps

        sources = list(map(Source, epoch.data, self.shuffles, epoch.rows))
        splits = exact_splits(epoch.counts, context.shards, size)
        gathering = {"prefetch": config.prefetch, "constant": True}
        result = run_epoch(step, sources, splits, context.world, config.shards, **gathering)
        self.cut_short = not kl_stop and sum(result.sizes) < sum(epoch.counts)
        self.measured_batch_size = result.sizes[0] * row_samples(config) if result.sizes else None
        if in_policy_phase:
            self.step_size.end_epoch(result.means.get("approx_kl"), len(norms), kl_stop)
        row = {
            "epoch": state.epoch,
            "iteration": state.iteration,
            "env_steps": state.env_steps,
            **({"phase": epoch.phase} if config.has_auxiliary_phase else {}),
            "batch_size": self.measured_batch_size,
            "minibatches": len(result.sizes),
            "samples": sum(result.sizes) if config.lm else int(result.weight),
            "lr": lr,
            **({"explained_variance": epoch.explained_variance} if in_policy_phase else {}),
            **result.means,
            "grad_norm": sum(norms) / len(norms) if norms else None,
            **({} if state.plan.target_kl is None else {"kl_stop": kl_stop}),
        }
        return Trained(row, kl_stop)

    def _objective(self, phase: str) -> Objective:
        """The epoch's loss. A moving average that it needs starts here, at the present weights."""
        config, plan, policy = self._context.config, self._context.state.plan, self._context.policy
        if config.has_ewma and not policy.ewma_weight:
            policy.backend.load_vectors({"proximal": policy.backend.vectors()["weights"]})
            policy.ewma_weight = 1.0
        return Objective(
            *(plan.clip, plan.value_clip, plan.vf_coef, plan.ent_coef, plan.kl_coef),
            ewma=config.has_ewma and phase == "policy",
            clone_coef=None if phase == "policy" else config.clone_coef,
        )

    def _exceeds_target(self, kl: float) -> bool:
        state, target = self._context.state, self._context.state.plan.target_kl
        if not math.isfinite(kl):
            return False
        if self._starts_apart and self._first_kl[0] != state.iteration:
            self._first_kl = state.iteration, kl
        return target is not None and kl - self._first_kl[1] > target

    def _add_gradients(
        self, shares: Sequence[Tree], objective: Objective, measuring: bool
    ) -> tuple[list[Entry], Vector]:
        step, vectors = self._context.state.grad_steps, list(self._summed.rows())
        sizes = [len(share["target"]) for share in shares]
        keys = [key + step for key in self._keys]
        filled: Any = shares, vectors, keys
        if not all(sizes):
            filled = [list(compress(each, sizes)) for each in filled]
        found = iter(self._context.backend.gradients(filled[0], objective, filled[1], filled[2]))
        losses: list[Entry] = []
        for size, share, vector, key in zip(sizes, shares, vectors, keys, strict=True):
            if size == 0:
                vector[:] = 0
                losses.append((0, 0, {}))
                continue
            (weight, sums), variance = next(found), None
            if measuring:
                variance = self._noise.variance(share, objective, vector[:-TRAILER], weight, key)
            vector[-4], vector[-3] = weight, sums.get("approx_kl", 0.0)
            vector[-2], vector[-1] = (0.0, 0.0) if variance is None else (variance, 1.0)
            losses.append((size, weight, sums))
        return losses, self._summed.total()

    def _apply(self, total: Vector, count: float, lr: float, phase: str, ewma: bool) -> float:
        config, state, policy = self._context.config, self._context.state, self._context.policy
        ewma_weight = 1 + state.plan.ewma_decay * policy.ewma_weight
        update = Update(
            lr=lr,
            step=policy.adam_steps.get(phase, 0) + 1,
            phase=phase,
            epsilon=config.adam_epsilon,
            max_norm=state.plan.max_grad_norm or math.inf,
            weight_decay=state.plan.weight_decay,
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
