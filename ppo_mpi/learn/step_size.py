"""One policy's step size for each epoch: the plan's, or the one that its KL has steered."""

import math

from ppo_mpi.base.messages import log
from ppo_mpi.config.options import Config
from ppo_mpi.config.schedule import scheduled_lr
from ppo_mpi.learn.state import AdaptiveLr, Context

# The KL grows at most with the square of the step size, so a power under ½ does not overshoot.
POWER = 0.35
MOST_CHANGE = 2.0
# A policy that is nearly deterministic shows no KL at any step size, and dropout shows some at all.
LOWEST_GAIN, HIGHEST_GAIN = 1 / 100, 30.0
# A short last rollout, or replay's first ones, may have a lone step without harm.
_MOST_UNSTEERED = 8


class StepSize:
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
