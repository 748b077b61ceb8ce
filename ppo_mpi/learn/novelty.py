"""A small reward for unusual observations, which gets a run going where rewards are rare.

An observation's novelty is the root mean square of its standardised features. It needs no model
of its own: for a pendulum it grows with the swing, and for a one-hot state seen with frequency p
it goes as 1/√p, as a count-based bonus does.
"""

import numpy as np

from ppo_mpi.base.moments import merge_moments, moments_of_parts
from ppo_mpi.learn.rollout import Rollout, deal, joined, real_steps
from ppo_mpi.learn.state import Context

# It falls to 0 over this share of the run, so that the rest learns the task's reward alone.
SHARE_OF_RUN, STEPS_WITHOUT_BUDGET = 0.25, 250_000
_LARGEST, _ALIKE = 5.0, 0.05


def add_novelty(rollouts: list[Rollout], context: Context) -> None:
    """Collective. The bonus has mean 0, or it would pay for ending episodes, or for not."""
    plan, policy = context.plan, context.policy
    span = SHARE_OF_RUN * plan.total_steps if plan.total_steps else STEPS_WITHOUT_BUDGET
    weight = plan.novelty * (1 - context.state.env_steps_before_rollout / span)
    if weight <= 0 or "vector" not in rollouts[0].steps["obs"]:
        return
    real, lengths = real_steps(rollouts), [rollout.size for rollout in rollouts]
    reward, goes_on = joined(rollouts, "reward"), ~joined(rollouts, "done")
    paid = moments_of_parts(reward, lengths, goes_on if real is None else goes_on & real)
    rewards = context.world.reduce_shards(paid, plan.shards, merge_moments)
    # Where all steps pay about alike, the task is to survive, and the unusual is how it fails.
    if rewards.variance**0.5 < _ALIKE * rewards.mean:
        return
    mean, scale = (part.astype(np.float64) for part in policy.normalizer)
    vectors = np.concatenate([rollout.steps["obs"]["vector"] for rollout in rollouts])
    novelty = np.minimum(np.sqrt(np.square((vectors - mean) * scale).mean(axis=1)), _LARGEST)
    moments = moments_of_parts(novelty, lengths, real)
    usual = context.world.reduce_shards(moments, plan.shards, merge_moments).mean
    bonus = weight * policy.reward_unit * (novelty - usual)
    deal(rollouts, reward=reward + (bonus if real is None else bonus * real))
