"""One policy's step size for each epoch: the plan's, or the one that its KL has steered."""

import math

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.batch.adaptive_lr import steered, under_plan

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
        policy.adaptive_lr = under_plan(policy.adaptive_lr, state.plan, self._context.config)
        if state.plan.lr_schedule == "adaptive":
            self.latest = policy.adaptive_lr.step_size(state.plan.batch_size)
        else:
            self.latest = state.plan.step_size(state.env_steps_before_rollout)
        return self.latest

    def end_epoch(self, kl: float | None, steps: int, kl_stop: bool) -> None:
        """Takes a policy epoch's figures, which are reduced and so the same on every rank."""
        self._steps, self._stopped = self._steps + steps, kl_stop
        # The mean of an epoch that was cut short hides the KL that ended it.
        self._kl = max(kl or 0, self._context.state.plan.target_kl or 0) if kl_stop else kl

    def end_iteration(self) -> None:
        config, state, policy = self._context.config, self._context.state, self._context.policy
        kl, steps, self._kl, self._steps = self._kl, self._steps, None, 0
        if not policy.adaptive_lr.batch_size or kl is None or not math.isfinite(kl) or not steps:
            return
        # Replay measures from the policy at the iteration's start, however stale the data is.
        lag: float = config.staleness if config.replay_iterations == 1 else 0
        if config.has_ewma:
            lag = (1 / (1 - state.plan.ewma_decay) - 1) / steps
        # A KL is taken before its step, so a lone step on fresh data shows none.
        if lag or steps > 1 or self._stopped:
            done = state.env_steps_before_rollout
            policy.adaptive_lr = steered(policy.adaptive_lr, kl, state.plan, done, lag)
            self._unsteered = 0
            return
        self._unsteered += 1
        if self._unsteered == _MOST_UNSTEERED:
            whose = f" of policy {self._context.name}" if self._context.name else ""
            self._context.warn(
                f"The adaptive step size{whose} stands still: its iterations have one gradient "
                "step, and the KL shows only after that. Lower --batch-size, or raise --epochs."
            )
