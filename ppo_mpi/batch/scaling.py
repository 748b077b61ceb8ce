"""Batch-size invariance (Hilton, Cobbe and Schulman, arXiv 2110.00641).

Throughout, `c` is the factor by which the batch is smaller than the reference batch.
"""

import math
from dataclasses import fields, replace

from ppo_mpi.batch.plan import Plan
from ppo_mpi.config import Config


def plan_for(config: Config) -> Plan:
    """The plan of a config. Scaled values always come from the given ones, so they never drift."""
    plan = Plan(**{item.name: getattr(config, item.name) for item in fields(Plan)})
    c = (config.reference_batch_size or config.batch_size) / config.batch_size
    if config.batch_scaling == "none" or c == 1:
        return plan
    num_envs, rollout_steps = scaled_rollout(plan.num_envs, plan.rollout_steps, c, config.shards)
    if plan.num_envs * plan.rollout_steps >= (config.reference_batch_size or 0):
        # Rounding must not leave the rollout just short of the batch that it was scaled with.
        rollout_steps = max(rollout_steps, math.ceil(plan.batch_size / num_envs))
    elif config.epoch_steps >= (config.reference_batch_size or 0):  # nor the replayed ones
        least = math.ceil(plan.batch_size / num_envs / config.replay_iterations)
        rollout_steps = max(rollout_steps, least)
    if config.lm:  # only the number of completions can change, by whole groups
        size = config.completions_a_prompt
        groups = max(math.ceil(max(num_envs, plan.batch_size) / size), config.shards)
        num_envs, rollout_steps = groups * size, plan.rollout_steps
    return replace(
        plan,
        num_envs=num_envs,
        rollout_steps=rollout_steps,
        lr=plan.lr / math.sqrt(c),
        ewma_decay=scaled_ewma_decay(plan.ewma_decay, c),
        advantage_decay=scaled_advantage_decay(plan.advantage_decay, c),
        phase_iterations=max(1, round(plan.phase_iterations * c)),
    )


def scaled_rollout(num_envs: int, rollout_steps: int, c: float, shards: int) -> tuple[int, int]:
    """Divide the rollout by c: through the environments down to one a shard, then the steps."""
    envs = max(shards, round(num_envs / c))
    return envs, max(1, round(num_envs * rollout_steps / c / envs))


def scaled_ewma_decay(decay: float, c: float) -> float:
    """Multiply the centre of mass, 1/(1 − β) − 1, by c."""
    centre = c * (1 / (1 - decay) - 1)
    return centre / (centre + 1)


def scaled_advantage_decay(decay: float, c: float) -> float:
    """Multiply the span, 2/(1 − β) − 1, by c."""
    span = c * (2 / (1 - decay) - 1)
    return max(0.0, 1 - 2 / (span + 1))


def broken_assumptions(config: Config) -> str | None:
    """A warning, if invariant scaling is used outside the setting that its rules assume."""
    broken = []
    if config.epochs != 1:
        broken.append(f"one epoch (epochs={config.epochs})")
    if not config.has_ewma:
        broken.append(f"an EWMA proximal policy (algo={config.algo})")
    if config.batch_scaling != "invariant" or not broken:
        return None
    return f"Invariant scaling assumes {' and '.join(broken)}; learning may vary with the size."
