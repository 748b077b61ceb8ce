"""lr_schedule=adaptive: steer a policy's step size so that its KL follows an aim."""

import math
from typing import NamedTuple

from ppo_mpi.batch.plan import Plan
from ppo_mpi.config import Config

# The KL grows at most with the square of the step size, so a power under ½ does not overshoot.
POWER = 0.35
MOST_CHANGE = 2.0
# A policy that is nearly deterministic shows no KL at any step size, and dropout shows some at all.
LOWEST_GAIN, HIGHEST_GAIN = 1 / 100, 30.0


class AdaptiveLr(NamedTuple):
    """The plan's values when the steering began, and the factor that it has found since."""

    lr: float = 0.0
    batch_size: int = 0  # 0 until it begins
    gain: float = 1.0

    def step_size(self, batch_size: int) -> float:
        """Adam's square-root rule answers a resize before any KL is measured at the new size."""
        return self.lr * self.gain * math.sqrt(batch_size / self.batch_size)


def under_plan(old: AdaptiveLr, plan: Plan, config: Config) -> AdaptiveLr:
    """Begin again from the plan's lr if that was set anew, and not only scaled with the batch."""
    if plan.lr_schedule != "adaptive":
        return AdaptiveLr()
    if old.batch_size:
        ratio = plan.batch_size / old.batch_size if config.batch_scaling == "invariant" else 1
        if math.isclose(plan.lr, old.lr * math.sqrt(ratio)):
            return old
    return AdaptiveLr(plan.lr, plan.batch_size)


def steered(old: AdaptiveLr, kl: float, plan: Plan, env_steps: int, lag: float) -> AdaptiveLr:
    """gain × (aim / kl)^POWER. A KL that answers `lag` iterations late gets a smaller move."""
    left = max(0.0, 1 - env_steps / (plan.total_steps or math.inf))
    # target_kl would hide every rise of the step size from an aim above it.
    aim = min(plan.adaptive_kl, (plan.target_kl or math.inf) / 2) * left
    change = (aim / kl) ** POWER if kl > 0 else MOST_CHANGE
    change = min(max(change, 1 / MOST_CHANGE), MOST_CHANGE) ** (1 / (1 + lag))
    return old._replace(gain=max(min(old.gain * change, HIGHEST_GAIN * left), LOWEST_GAIN))
