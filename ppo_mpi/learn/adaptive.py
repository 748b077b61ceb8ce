"""Sizes that follow measurements: the step size by the KL, and the batch size by gradient noise.

The noise scale is that of McCandlish et al., arXiv 1812.06162.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import bounded, row_samples
from ppo_mpi.config.schedule import scheduled_lr
from ppo_mpi.learn.state import AdaptiveLr, Context, NoiseEstimate
from ppo_mpi.nets.backend import Number, Vector

# The KL grows at most with the square of the step size, so a power under ½ does not overshoot.
POWER = 0.35
MOST_CHANGE = 2.0
# A policy that is nearly deterministic shows no KL at any step size, and dropout shows some at all.
LOWEST_GAIN, HIGHEST_GAIN = 1 / 100, 30.0
# A short last rollout, or replay's first ones, may have a lone step without harm.
_MOST_UNSTEERED = 8

# Of the noise estimate's moving averages.
DECAY = 0.97
# The extra pass takes at most this many of a shard's samples, and comes seldom enough to add this
# share of samples to an epoch.
_SAMPLES, _SHARE = 64, 1 / 62
# A doubling overshoots unless the target is √2 away; the rest of the margin is hysteresis.
MARGIN = 1.8
# Fresh noise measurements needed between two moves of the size, since a move shifts the estimate.
PATIENCE = 10


class StepSize:
    """One policy's step size for each epoch: the plan's, or the one that its KL has steered."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Of the latest epoch.
        self.latest: float | None = None
        # Of this iteration's policy epochs: the last one's mean KL, and the steps of all.
        self._kl: float | None = None
        self._steps, self._stopped = 0, False
        self._unsteered = 0

    def begin_epoch(self) -> float:
        state, policy = self._context.state, self._context.policy
        policy.adaptive_lr = under_plan(policy.adaptive_lr, state.plan)
        if state.plan.lr_schedule == "adaptive":
            self.latest = policy.adaptive_lr.step_size(state.plan.batch_size)
        else:
            self.latest = scheduled_lr(state.plan, state.env_steps_before_rollout)
        return self.latest

    def end_epoch(self, kl: float | None, steps: int, kl_stop: bool) -> None:
        """Takes a policy epoch's figures, which are reduced and so the same on every rank."""
        self._steps, self._stopped = self._steps + steps, kl_stop
        # The mean of an epoch that was cut short hides the KL that ended it.
        self._kl = max(kl or 0, self._context.state.plan.target_kl or 0) if kl_stop else kl

    def end_iteration(self) -> None:
        plan, state, policy = self._context.plan, self._context.state, self._context.policy
        kl, steps, self._kl, self._steps = self._kl, self._steps, None, 0
        if not policy.adaptive_lr.batch_size or kl is None or not math.isfinite(kl) or not steps:
            return
        # Replay measures from the policy at the iteration's start, however stale the data is.
        lag: float = plan.staleness if plan.replay_iterations == 1 else 0
        if plan.has_ewma:
            lag = (1 / (1 - plan.ewma_decay) - 1) / steps
        # A KL is taken before its step, so a lone step on fresh data shows none.
        if lag or steps > 1 or self._stopped:
            done = state.env_steps_before_rollout
            policy.adaptive_lr = steered(policy.adaptive_lr, kl, plan, done, lag)
            self._unsteered = 0
            return
        self._unsteered += 1
        if self._unsteered == _MOST_UNSTEERED:
            whose = f" of policy {self._context.name}" if self._context.name else ""
            log.warning(
                f"The adaptive step size{whose} stands still: its iterations have one gradient "
                "step, and the KL shows only after that. Lower --batch-size, or raise --epochs."
            )


def under_plan(old: AdaptiveLr, plan: Config) -> AdaptiveLr:
    """Begin again from the plan's lr if that was set anew, and not only scaled with the batch."""
    if plan.lr_schedule != "adaptive":
        return AdaptiveLr()
    if old.batch_size:
        ratio = plan.batch_size / old.batch_size if plan.batch_scaling == "invariant" else 1
        if math.isclose(plan.lr, old.lr * math.sqrt(ratio)):
            return old
    return AdaptiveLr(plan.lr, plan.batch_size)


def steered(old: AdaptiveLr, kl: float, plan: Config, env_steps: int, lag: float) -> AdaptiveLr:
    """gain × (aim / kl)^POWER. A KL that answers `lag` iterations late gets a smaller move."""
    left = max(0.0, 1 - env_steps / (plan.total_steps or math.inf))
    # target_kl would hide every rise of the step size from an aim above it.
    aim = min(plan.adaptive_kl, (plan.target_kl or math.inf) / 2) * left
    change = (aim / kl) ** POWER if kl > 0 else MOST_CHANGE
    change = min(max(change, 1 / MOST_CHANGE), MOST_CHANGE) ** (1 / (1 + lag))
    return old._replace(gain=max(min(old.gain * change, HIGHEST_GAIN * left), LOWEST_GAIN))


class NoiseMeter:
    """Compares random halves of a shard's share, by a small extra pass at some gradient steps."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def interval(self, batch_rows: int) -> int:
        """Gradient steps from one measurement to the next."""
        plan = self._context.plan
        share = max(2, batch_rows // plan.shards)
        interval = self._first_half(share) / share / _SHARE
        # The controller steers by the estimate, so it pays for more of it. The floor is for the
        # fixed cost of a pass, which outweighs its few samples in a large batch.
        return math.ceil(interval / 3 - 1e-9 if plan.batch_auto else max(4, interval - 1e-9))

    def variance(
        self, share: Tree, whole: Vector, weight: Number, key: int, compare: Callable[..., Number]
    ) -> Number | None:
        """The per-sample gradient variance. A share is shuffled, so its first rows are random."""
        rows, plan = self._first_half(len(share["target"])), self._context.plan
        if rows == 0:
            return None
        scratch = whole + 0  # a copy, whether it is an array or a tensor
        first = tree_map(lambda tensor: tensor[:rows], share)
        [(first_weight, _)] = self._context.backend.gradients([first], plan, [scratch], [key])
        with np.errstate(all="ignore"):
            return compare(scratch, first_weight, whole, weight)

    def record(self, variance: float, norm: float, count: float) -> None:
        """Takes the shards' mean variance, and the norm of the mean over `count` samples."""
        if math.isfinite(variance):
            policy = self._context.policy
            policy.noise = updated_noise(policy.noise, variance, norm**2, count)

    @property
    def most_rows(self) -> int:
        """Of the extra pass."""
        return max(1, _SAMPLES // row_samples(self._context.plan))

    def _first_half(self, rows: int) -> int:
        return min(rows // 2, self.most_rows)


def variance_from_halves(first: Any, first_count: Number, whole: Any, count: Number) -> Number:
    """S = b₁b₂/(b₁+b₂)·|g₁ − g₂|², from the gradient sums of a share's first half and its whole.

    With g the whole share's mean, g₁ − g₂ = (b/b₂)·(g₁ − g), so the second half needs no pass.
    `first` is overwritten, since a copy can take a language model's memory.
    """
    first /= first_count
    first -= whole / count
    first *= first
    square = first.sum()
    square = square if getattr(square, "is_cuda", False) else float(square)
    return first_count * count / (count - first_count) * square


def updated_noise(
    old: NoiseEstimate, variance: float, gradient_square: float, count: float, decay: float = DECAY
) -> NoiseEstimate:
    """Add one minibatch: the shards' mean S, and |g|² of the mean over all `count` samples."""
    signal = gradient_square - variance / count
    return NoiseEstimate(
        decay * old.variance + (1 - decay) * variance,
        decay * old.signal + (1 - decay) * signal,
        old.measurements + 1,
    )


def next_batch_size(config: Config, noise: NoiseEstimate) -> int:
    """Double, or halve as often as needed, toward √(r × noise scale)."""
    size = config.batch_size
    if noise.variance > 0:
        # A gradient that is lost in the noise has no scale to log, but calls for a larger batch.
        target = math.sqrt(config.batch_overhead * noise.scale) if noise.scale else 2 * size
        if not size / MARGIN <= target <= size * MARGIN:
            # A signal near zero makes the scale too large by any factor, so it only ever doubles.
            size = int(size * 2 ** min(1, round(math.log2(max(1, target) / size))))
    return bounded(size, config)
