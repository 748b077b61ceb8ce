"""The plan: the only source of sizes and rates in a running job."""

import math
import re
from dataclasses import dataclass

from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError

MAX_ROLLOUT = 2**31 - 1


@dataclass(frozen=True)
class Plan:
    """Replaced only at an epoch boundary, by rank 0's broadcast. Values are after scaling."""

    batch_size: int
    num_envs: int
    rollout_steps: int
    epochs: int
    lr: float
    lr_schedule: str
    adaptive_kl: float
    weight_decay: float
    gamma: float
    gae_lambda: float
    clip: float
    value_clip: float | None
    vf_coef: float
    ent_coef: float
    kl_coef: float
    max_grad_norm: float | None
    target_kl: float | None
    ewma_decay: float
    advantage_decay: float
    phase_iterations: int
    total_steps: int | None
    max_grad_steps: int | None
    max_minutes: float | None
    target_return: float | None

    def step_size(self, env_steps: int) -> float:
        """The step size of an iteration that starts after `env_steps` global steps."""
        if self.lr_schedule == "linear" and self.total_steps:
            return self.lr * max(0.0, 1 - env_steps / self.total_steps)
        return self.lr

    def steps_to_collect(self, env_steps: int) -> int:
        """The next rollout's length, cut short so that the run never passes `total_steps`."""
        if self.total_steps is None:
            return self.rollout_steps
        return max(0, min(self.rollout_steps, (self.total_steps - env_steps) // self.num_envs))


def row_samples(config: Config) -> int:
    """Samples in one row of a rollout tensordict: a recurrent policy trains on whole chunks."""
    return config.chunk_steps if config.recurrent else 1


def batch_rows(batch_size: int, config: Config) -> int:
    return max(1, round(batch_size / row_samples(config)))


def most_steps_ahead(plan: Plan, config: Config, stored: int) -> int:
    """A bound on the next iteration's gradient steps, with `stored` env steps held for replay."""
    rows = plan.num_envs * math.ceil(plan.rollout_steps / row_samples(config))
    size = batch_rows(plan.batch_size, config)
    steps = plan.epochs * math.ceil((rows + (stored if config.replay_iterations > 1 else 0)) / size)
    if config.has_auxiliary_phase:
        steps += config.aux_epochs * math.ceil(rows * plan.phase_iterations / size)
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


def check_plan(plan: Plan, config: Config, movers: int | None = None) -> None:
    """`movers` is how many agents give a sample in one env step, if the task has found that out."""
    rollout = plan.num_envs * plan.rollout_steps
    sizes = f"num_envs={plan.num_envs} × rollout_steps={plan.rollout_steps} = {rollout}"
    remedy = "--num-envs or --rollout-steps"
    if config.lm:
        sizes, remedy = f"num_envs={plan.num_envs} completions", "--num-envs"
        if plan.rollout_steps != 1:
            raise UsageError("With lm, a rollout is num_envs completions. Leave out rollout_steps.")
    size = config.completions_a_prompt
    if config.has_groups and (plan.num_envs % size or plan.num_envs < size * config.shards):
        raise UsageError(
            f"num_envs={plan.num_envs} must be whole groups of group_size={size}, at least one for "
            f"each of the {config.shards} shards. Make it a multiple of {size}, from "
            f"{size * config.shards} up."
        )
    if movers and movers > 1:
        sizes += f", × {movers} agents"
    if config.replay_iterations > 1:
        sizes += f", × {config.replay_iterations} replayed"
    is_factory = not isinstance(config.env, str) or bool(re.search(r"^<|:[\w.]+$", config.env))
    may_have_agents = is_factory and config.vector in ("auto", "pettingzoo")
    samples_are_known = movers or not may_have_agents
    if plan.batch_size > rollout * config.replay_iterations * (movers or 1) and samples_are_known:
        raise UsageError(
            f"batch_size={plan.batch_size} is larger than the rollout ({sizes}). "
            f"Lower --batch-size, or raise {remedy}."
        )
    if rollout > MAX_ROLLOUT:
        raise UsageError(
            f"The rollout ({sizes}) is above the limit of {MAX_ROLLOUT:,} steps. Lower {remedy}."
        )
    if plan.num_envs < config.shards:
        raise UsageError(
            f"num_envs={plan.num_envs} is fewer than the {config.shards} shards, and each shard "
            f"needs an environment. Keep it at {config.shards} or more."
        )
    if plan.weight_decay and config.optimizer != "adam":
        raise UsageError(
            "weight_decay is Adam's. Pass it to your own optimizer where you make that."
        )
    if plan.lr_schedule == "linear" and plan.total_steps is None:
        raise UsageError(
            "lr_schedule=linear decays over total_steps, which is none. "
            "Set total_steps, or lr_schedule=constant."
        )
    if plan.lr_schedule == "adaptive" and samples_are_known:
        _check_kl_is_seen(plan, config, rollout * (movers or 1))


def _check_kl_is_seen(plan: Plan, config: Config, samples: int) -> None:
    if plan.epochs > 1 or config.has_ewma or config.staleness or config.replay_iterations > 1:
        return
    if 2 * samples < 3 * plan.batch_size:  # a remainder under half a batch is no step of its own
        raise UsageError(
            "lr_schedule=adaptive steers by the KL after a gradient step, and an iteration has "
            f"only one (epochs=1, batch_size={plan.batch_size} of {samples}). "
            "Lower --batch-size, raise --epochs, or choose another --lr-schedule."
        )
