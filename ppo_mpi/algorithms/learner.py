"""Gradient steps: each shard's sum, the sum over shards, one division, and Adam."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context, EpochData
from ppo_mpi.backends.interface import ADAM_BETAS, Objective, Update
from ppo_mpi.batch.plan import batch_rows, row_samples
from ppo_mpi.errors import TrainingError
from ppo_mpi.functional.noise import updated_noise, variance_from_halves
from ppo_mpi.functional.streams import derived_seed, stream
from ppo_mpi.functional.trees import Tree, tree_map
from ppo_mpi.metrics.tally import Entry
from ppo_mpi.minibatch import Source, StepResult, exact_splits, run_epoch
from ppo_mpi.parallel.sums import ShardSum

# After its gradient, a shard's vector carries the figures that decide what the step does: its
# weight, its KL sum, and its estimate of the gradient variance with a 1 if it has one.
TRAILER = 4
MAX_SKIPS_IN_A_ROW = 5
# The extra pass that measures the noise takes at most this many of a shard's samples, and comes
# seldom enough to add this share of samples to an epoch.
_NOISE_SAMPLES, _NOISE_SHARE = 64, 1 / 62


class Learner:
    def __init__(self, context: Context, summed: ShardSum) -> None:
        self._context, self._summed = context, summed
        config, generation = context.config, context.state.generation
        self.shuffles = [stream(config.seed, "shuffle", generation, s) for s in context.shards]
        self._keys = [
            derived_seed(config.seed, "model", generation, s) << 31 for s in context.shards
        ]
        self._scratch: Any = None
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

    def train(self, epoch: EpochData, after_step: Callable[[], object] | None) -> dict[str, Any]:
        """Run one epoch under the present plan. Returns its row of epochs.jsonl."""
        config, state, backend = self._context.config, self._context.state, self._context.backend
        plan, size = state.plan, batch_rows(state.plan.batch_size, config)
        state.epoch += 1
        if config.has_ewma and not state.ewma_weight:
            backend.load_vectors({"proximal": backend.vectors()["weights"]})
            state.ewma_weight = 1.0
        in_policy_phase = epoch.phase == "policy"
        objective = Objective(
            *(plan.clip, plan.value_clip, plan.vf_coef, plan.ent_coef, plan.kl_coef),
            ewma=config.has_ewma and in_policy_phase,
            clone_coef=None if in_policy_phase else config.clone_coef,
        )
        noise_interval = self._noise_interval(size) if in_policy_phase else 0
        norms: list[float] = []

        def step(shares: Sequence[Tree]) -> StepResult:
            measuring = noise_interval and state.grad_steps % noise_interval == 0
            losses, total = self._add_gradients(shares, objective, bool(measuring))
            count, kl, variances, measured = total[-TRAILER:].tolist()
            if in_policy_phase and self._exceeds_target(kl / count):
                epoch.kl_stop = True
                return losses, True
            norm = self._apply(total[:-TRAILER], count, epoch.phase, objective.ewma)
            if not math.isfinite(norm):
                self._count_skip(losses)
                return [(rows, weight, {}) for rows, weight, _ in losses], False
            norms.append(norm)
            if measured and math.isfinite(variances):
                state.noise = updated_noise(state.noise, variances / measured, norm**2, count)
            if after_step:
                after_step()
            return losses, state.out_of_grad_steps

        sources = list(map(Source, epoch.data, self.shuffles, epoch.rows))
        splits = exact_splits(epoch.counts, self._context.shards, size)
        world = self._context.world
        result = run_epoch(step, sources, splits, world, prefetch=config.prefetch, constant=True)
        self.cut_short = not epoch.kl_stop and sum(result.sizes) < sum(epoch.counts)
        self.measured_batch_size = result.sizes[0] * row_samples(config) if result.sizes else None
        return {
            "epoch": state.epoch,
            "iteration": state.iteration,
            **({"phase": epoch.phase} if config.has_auxiliary_phase else {}),
            "batch_size": self.measured_batch_size,
            "minibatches": len(result.sizes),
            "samples": sum(result.sizes) if config.lm else int(result.weight),
            "lr": state.lr,
            **result.means,
            "grad_norm": sum(norms) / len(norms) if norms else None,
            **({} if plan.target_kl is None else {"kl_stop": epoch.kl_stop}),
        }

    def _exceeds_target(self, kl: float) -> bool:
        state, target = self._context.state, self._context.state.plan.target_kl
        if not math.isfinite(kl):
            return False
        if self._starts_apart and self._first_kl[0] != state.iteration:
            self._first_kl = state.iteration, kl
        return target is not None and kl - self._first_kl[1] > target

    def _add_gradients(
        self, shares: Sequence[Tree], objective: Objective, measuring: bool
    ) -> tuple[list[Entry], Any]:
        gradient, step = self._context.backend.gradient, self._context.state.grad_steps
        losses: list[Entry] = []
        for position, vector in enumerate(self._summed.rows()):
            share, key = shares[position], self._keys[position] + step
            rows, out = len(share["target"]), vector[:-TRAILER]
            if rows == 0:
                vector[:] = 0
                losses.append((0, 0, {}))
                continue
            weight, sums = gradient(share, objective, out, key)
            variance = self._variance(share, objective, out, weight, key) if measuring else None
            vector[-4], vector[-3] = weight, sums.get("approx_kl", 0.0)
            vector[-2], vector[-1] = (0.0, 0.0) if variance is None else (variance, 1.0)
            losses.append((rows, weight, sums))
        return losses, self._summed.total()

    def _apply(self, total: Any, count: float, phase: str, ewma: bool) -> float:
        state, plan = self._context.state, self._context.state.plan
        steps = state.adam_steps.get(phase, 0) + 1
        spread = math.sqrt(1 - ADAM_BETAS[1] ** steps)
        ewma_weight = 1 + plan.ewma_decay * state.ewma_weight
        update = Update(
            state.lr * spread / (1 - ADAM_BETAS[0] ** steps),
            self._context.config.adam_epsilon * spread,
            plan.max_grad_norm or math.inf,
            1 / ewma_weight if ewma else 0.0,
            phase,
        )
        norm = self._context.backend.apply(total, count, update)
        if math.isfinite(norm):
            state.adam_steps[phase], state.skipped_in_a_row = steps, 0
            state.grad_steps += 1
            if ewma:
                state.ewma_weight = ewma_weight
        return norm

    def _count_skip(self, losses: list[Entry]) -> None:
        state = self._context.state
        state.skipped_steps += 1
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row < MAX_SKIPS_IN_A_ROW:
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

    def _noise_interval(self, size: int) -> int:
        config = self._context.config
        share = max(2, size // config.shards)
        interval = self._first_half(share) / share / _NOISE_SHARE
        # The controller steers by the estimate, so it pays for more of it. The floor is for the
        # fixed cost of a pass, which outweighs its few samples in a large batch.
        return math.ceil(interval / 3 - 1e-9 if config.batch_auto else max(4, interval - 1e-9))

    def _first_half(self, rows: int) -> int:
        return min(rows // 2, max(1, _NOISE_SAMPLES // row_samples(self._context.config)))

    def _variance(
        self, share: Tree, objective: Objective, whole: Any, weight: float, key: int
    ) -> float | None:
        """The per-sample gradient variance. A share is shuffled, so its first rows are random."""
        rows = self._first_half(len(share["target"]))
        if rows == 0:
            return None
        if self._scratch is None:
            self._scratch = whole + 0  # a copy, whether it is an array or a tensor
        first = tree_map(lambda tensor: tensor[:rows], share)
        first_weight, _ = self._context.backend.gradient(first, objective, self._scratch, key)
        with np.errstate(all="ignore"):
            return variance_from_halves(self._scratch, first_weight, whole, weight)
