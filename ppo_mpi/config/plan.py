"""The plan: the config in force, and so the only source of sizes and rates in a running job.

It differs from the options as given only under batch-size invariance (Hilton, Cobbe and Schulman,
arXiv 2110.00641). There, `c` is the factor by which the batch is smaller than the reference batch.
"""

import math
import re
from dataclasses import replace
from typing import Any

from ppo_mpi.config.options import LIVE_OPTIONS, Config
from ppo_mpi.config.schedule import points_of
from ppo_mpi.errors import UsageError

MAX_ROLLOUT = 2**31 - 1
_SCALED = "ewma_decay", "advantage_decay", "phase_iterations"


def plan_for(config: Config) -> Config:
    """The plan of a config. Scaled values always come from the given ones, so they never drift."""
    c = (config.reference_batch_size or config.batch_size) / config.batch_size
    if config.batch_scaling == "none" or c == 1:
        return config
    num_envs, rollout_steps = scaled_rollout(
        config.num_envs, config.rollout_steps, c, config.shards
    )
    if config.num_envs * config.rollout_steps >= (config.reference_batch_size or 0):
        # Rounding must not leave the rollout just short of the batch that it was scaled with.
        rollout_steps = max(rollout_steps, math.ceil(config.batch_size / num_envs))
    elif config.epoch_steps >= (config.reference_batch_size or 0):  # nor the replayed ones
        least = math.ceil(config.batch_size / num_envs / config.replay_iterations)
        rollout_steps = max(rollout_steps, least)
    if config.lm:  # only the number of completions can change, by whole groups
        size = config.completions_a_prompt
        groups = max(math.ceil(max(num_envs, config.batch_size) / size), config.shards)
        num_envs, rollout_steps = groups * size, config.rollout_steps
    return replace(
        config,
        num_envs=num_envs,
        rollout_steps=rollout_steps,
        lr=config.lr / math.sqrt(c),
        ewma_decay=scaled_ewma_decay(config.ewma_decay, c),
        advantage_decay=scaled_advantage_decay(config.advantage_decay, c),
        phase_iterations=max(1, round(config.phase_iterations * c)),
    )


def is_held_out(config: Config) -> bool:
    """Whether evaluations play another task than training does."""
    return config.eval_env is not None or bool(config.eval_env_kwargs)


def for_evaluation(config: Config) -> Config:
    """With the task that evaluations play as its env; `config` itself, if that is training's.

    env_kwargs belong to env's signature, so an eval_env gets none of them.
    """
    if not is_held_out(config):
        return config
    env, kwargs = config.eval_env, config.eval_env_kwargs
    if env is None:
        env, kwargs = config.env, config.env_kwargs | kwargs
    return replace(config, env=env, env_kwargs=kwargs, eval_env=None, eval_env_kwargs={})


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


def plan_values(plan: Config) -> dict[str, Any]:
    """All in which one plan of a job can differ from the next."""
    return {name: getattr(plan, name) for name in (*LIVE_OPTIONS, *_SCALED)}


def steps_to_collect(plan: Config, env_steps: int) -> int:
    """The next rollout's length, cut short so that the run never passes `total_steps`."""
    if plan.total_steps is None:
        return plan.rollout_steps
    return max(0, min(plan.rollout_steps, (plan.total_steps - env_steps) // plan.num_envs))


def row_samples(config: Config) -> int:
    """Samples in one row of a rollout tensordict: a recurrent policy trains on whole chunks."""
    return config.chunk_steps if config.recurrent else 1


def batch_rows(batch_size: int, config: Config) -> int:
    return max(1, round(batch_size / row_samples(config)))


def most_steps_ahead(plan: Config, stored: int) -> int:
    """A bound on the next iteration's gradient steps, with `stored` env steps held for replay."""
    rows = plan.num_envs * math.ceil(plan.rollout_steps / row_samples(plan))
    scheduled = (int(size) for _, size in points_of(plan.batch_schedule))  # from any epoch on
    size = batch_rows(min([plan.batch_size, *scheduled]), plan)
    steps = plan.epochs * math.ceil((rows + (stored if plan.replay_iterations > 1 else 0)) / size)
    if plan.has_auxiliary_phase:
        steps += plan.aux_epochs * math.ceil(rows * plan.phase_iterations / size)
    return steps


def rounding_notice(batch_size: int, config: Config) -> str | None:
    rounded = batch_rows(batch_size, config) * row_samples(config)
    if rounded == batch_size:
        return None
    return (
        f"batch_size={batch_size} is rounded to {rounded}, "
        f"a whole number of chunks of {config.chunk_steps} steps."
    )


def padding_notice(rollout_steps: int, config: Config) -> str | None:
    if rollout_steps % row_samples(config) == 0:
        return None
    return (
        f"rollout_steps={rollout_steps} is not a multiple of chunk_steps={config.chunk_steps}, so "
        "each environment's last chunk is padded, and minibatches hold fewer than batch_size steps."
    )


def with_decay_ended(changes: dict[str, Any], config: Config) -> dict[str, Any]:
    """A step size cannot fall over a budget that these `changes` lift."""
    is_lifted = config.lr_schedule == "linear" and changes.get("total_steps", 0) is None
    return {"lr_schedule": "constant"} | changes if is_lifted else changes


def check_plan(plan: Config, movers: int | None = None) -> None:
    """`movers` is how many agents give a sample in one env step, if the task has found that out."""
    rollout = plan.num_envs * plan.rollout_steps
    sizes = f"num_envs={plan.num_envs} × rollout_steps={plan.rollout_steps} = {rollout}"
    remedy = "--num-envs or --rollout-steps"
    if plan.lm:
        sizes, remedy = f"num_envs={plan.num_envs} completions", "--num-envs"
        if plan.rollout_steps != 1:
            raise UsageError("With lm, a rollout is num_envs completions. Leave out rollout_steps.")
    size = plan.completions_a_prompt
    if plan.has_groups and (plan.num_envs % size or plan.num_envs < size * plan.shards):
        raise UsageError(
            f"num_envs={plan.num_envs} must be whole groups of group_size={size}, at least one for "
            f"each of the {plan.shards} shards. Make it a multiple of {size}, from "
            f"{size * plan.shards} up."
        )
    if movers and movers > 1:
        sizes += f", × {movers} agents"
    if plan.replay_iterations > 1:
        sizes += f", × {plan.replay_iterations} replayed"
    is_factory = not isinstance(plan.env, str) or bool(re.search(r"^<|:[\w.]+$", plan.env))
    may_have_agents = is_factory and plan.vector in ("auto", "pettingzoo")
    samples_are_known = movers or not may_have_agents
    if plan.batch_size > rollout * plan.replay_iterations * (movers or 1) and samples_are_known:
        raise UsageError(
            f"batch_size={plan.batch_size} is larger than the rollout ({sizes}). "
            f"Lower --batch-size, or raise {remedy}."
        )
    if rollout > MAX_ROLLOUT:
        raise UsageError(
            f"The rollout ({sizes}) is above the limit of {MAX_ROLLOUT:,} steps. Lower {remedy}."
        )
    if plan.num_envs < plan.shards:
        raise UsageError(
            f"num_envs={plan.num_envs} is fewer than the {plan.shards} shards, and each shard "
            f"needs an environment. Keep it at {plan.shards} or more, or use fewer --shards."
        )
    if plan.lr_schedule == "linear" and plan.total_steps is None:
        raise UsageError(
            "lr_schedule=linear decays over total_steps, which is none. "
            "Set total_steps, or lr_schedule=constant."
        )
    if plan.lr_schedule == "adaptive" and samples_are_known:
        _check_kl_is_seen(plan, rollout * (movers or 1))


def _check_kl_is_seen(plan: Config, samples: int) -> None:
    if plan.epochs > 1 or plan.has_ewma or plan.staleness or plan.replay_iterations > 1:
        return
    if 2 * samples < 3 * plan.batch_size:  # a remainder under half a batch is no step of its own
        raise UsageError(
            "lr_schedule=adaptive steers by the KL after a gradient step, and an iteration has "
            f"only one (epochs=1, batch_size={plan.batch_size} of {samples}). "
            "Lower --batch-size, raise --epochs, or choose another --lr-schedule."
        )


# The gradient steps that batch_auto leaves an iteration: a longer step does not make up for fewer.
FEWEST_STEPS = 16
# A run whose first iterations had only that many stays behind one that reached the same size later.
FEWEST_FIRST_STEPS = 128


def bounded(size: int, config: Config, steps: int = FEWEST_STEPS) -> int:
    """Invariant scaling resizes the rollout too, so there the size sets no count of steps."""
    largest = config.batch_max
    if config.batch_scaling == "none":
        rollout = config.epoch_steps
        largest = min(largest, max(config.batch_min, rollout * config.epochs // steps))
        largest = min(largest, max(1, rollout // (2 if config.epochs == 1 else 1)))
    return min(max(size, config.batch_min), largest)
