"""Lay the given options over the preset and the recipe, and refuse what cannot work."""

import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import filter as filter_names
from functools import cache
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.config.effects import check_effects, check_kind, with_allowances
from ppo_mpi.config.naming import EPOCH_COLUMNS, METRIC_COLUMNS
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.plan import FEWEST_FIRST_STEPS, bounded, check_plan, is_held_out, plan_for
from ppo_mpi.config.recipe import largest_batch, recipe
from ppo_mpi.config.schedule import batch_sizes_passed, points_of, scheduled_values
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import UsageError, did_you_mean

# Enough for a laptop's or a small server's cores, and few enough to cost little on one.
DEFAULT_SHARDS = 8


def find_preset(
    asked: str | None, task: str, given: Mapping[str, Any] = {}
) -> tuple[str | None, dict[str, Any]]:
    """The preset's name and its options for `task`: an environment id, or "lm" for text.

    With `recipe = false` among them, they lie over plain PPO's and not over the recipe.
    """
    if asked is None:
        return None, {}
    presets, name, ids = _presets(), asked.strip().lower(), _spellings(task)
    if name == "auto":
        fits = (n for n, p in presets.items() if any(filter_names(ids, m) for m in p["matches"]))
        name = next(fits, "")
        if not name:
            return None, {}
    if name not in presets:
        raise UsageError(
            f"Unknown preset {asked!r}.{did_you_mean(name, presets)} "
            f"Choose from: auto, none, {', '.join(presets)}."
        )
    options = {key: v for key, v in presets[name].items() if key not in ("matches", "for")}
    for pattern, refined in presets[name].get("for", {}).items():
        if filter_names(ids, pattern):
            options |= refined
    if longer := options.pop("rollout_steps_for_large_batch", None):
        rollout = given.get("num_envs", options["num_envs"]) * options["rollout_steps"]
        if 2 * largest_batch(given) > rollout:
            options["rollout_steps"] = longer
    own = {"recipe": options.pop("recipe")} if "recipe" in options else {}
    return name, read_options(options) | own


@cache
def _presets() -> dict[str, Any]:
    paths = sorted(Path(__file__).with_name("presets").glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}


def _spellings(task: str) -> list[str]:
    """An id may come after its module, or without its version. A factory's name is no id, so only
    a pattern that has its module too can fit it.
    """
    module, _, name = task.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")):
        return [task]
    return [name, f"{name}-v0"]


def defaults_for(given: Mapping[str, Any]) -> tuple[str | None, dict[str, Any], dict[str, Any]]:
    """The preset's name, its options, and those that the recipe chooses."""
    task = given.get("env", Config.env)
    if given.get("lm"):
        task = "lm-lora" if given.get("lora_rank") else "lm"
    task = task if isinstance(task, str) else ""
    name, preset = find_preset(given.get("preset", "auto"), task, given)
    takes_recipe = preset.pop("recipe", True) and not given.get("lm")
    return name, preset, recipe({**preset, **given}) if takes_recipe else {}


def resolve(given: dict[str, Any], ranks: int) -> Config:
    """The config of a new run. The task may still fit the recipe's choices to its spaces."""
    name, preset, chosen = defaults_for(given)
    config = replace(Config(**(chosen | preset | given)), preset=name)
    if config.lm:
        config = replace(config, rollout_steps=given.get("rollout_steps", 1))
        config = replace(config, text_rules=given.get("text_rules", 2))
    if config.has_groups:
        config = _for_groups(config, given, ranks)
    if config.replay_iterations > 1 and not config.lm:
        config = _for_replay(config, given)
    if config.recurrent and "recompute_advantages" not in given:
        config = replace(config, recompute_advantages=False)  # a preset's choice gives way
    if config.opponent is not None and "self_play" not in given:
        config = replace(config, self_play=0.0)  # a preset's choice gives way
    if given.get("encoder", "auto") != "auto" and not (config.lm or config.model):
        config = replace(config, small_images=given.get("small_images", True))
    if config.batch_auto and "lr_schedule" not in given:
        config = replace(config, lr_schedule="adaptive")
    config = _at_start_of_schedule(config, given)
    typed, given = given, given | scheduled_values(config.schedule, 0)
    config = fit_shards(
        replace(config, shards=config.shards or _default_shards(config, given, ranks)), given, ranks
    )

    if at_start := batch_sizes_passed(config, 0):
        (first,) = at_start
        if given.get("batch_size", first) != first:
            log.info(f"batch_size starts at {first}, the schedule's size for step 0.")
        config = replace(config, batch_size=first)
    elif "batch_size" not in given and config.batch_size > config.epoch_steps:
        config = replace(config, batch_size=config.epoch_steps)
        log.info(f"batch_size is lowered to {config.batch_size}, the size of the rollout.")
    if config.batch_auto:
        config = _for_batch_auto(config, given)
    if config.batch_scaling == "invariant":
        config = replace(
            config, reference_batch_size=config.reference_batch_size or config.batch_size
        )
    config = replace(config, **implied_evaluations(config, given))
    if config.total_steps is None and config.lr_schedule == "linear" and "lr_schedule" not in given:
        config = replace(config, lr_schedule="constant")

    config = with_allowances(config, given)
    check_config(config)
    check_schedule(config)
    _check_not_overruled(config, typed)
    _check_budget(config)
    return config


def _check_budget(config: Config) -> None:
    first_size = plan_for(config).num_envs
    if config.total_steps is not None and config.total_steps < first_size:
        raise UsageError(
            f"total_steps={config.total_steps} is less than one step of each environment "
            f"(num_envs={first_size}). Raise --total-steps or lower --num-envs."
        )


def implied_evaluations(config: Config, given: Collection[str]) -> dict[str, Any]:
    """The `eval_every` that a held-out task brings: ten evaluations in a run with a budget."""
    if "eval_every" in given or not (config.eval_prompts or is_held_out(config)):
        return {}
    steps = (config.total_steps or 0) // 10
    if config.total_steps is None and not config.lm:
        steps = 10 * config.num_envs * config.rollout_steps
    return {"eval_every": max(config.num_envs, steps)}


def _for_groups(config: Config, given: dict[str, Any], ranks: int) -> Config:
    """Whole groups, at least one a shard, and one step on them all, with nothing added."""
    if not config.lm:
        raise UsageError(f"algo={config.algo} compares completions of a prompt. Pass --lm.")
    groups = max(-(-config.num_envs // config.group_size), config.shards or ranks)
    num_envs = given.get("num_envs", groups * config.group_size)
    defaults = {"num_envs": num_envs, "batch_size": num_envs}
    defaults |= {"normalize_advantage": False, "reference_kl_coef": 0.0}
    return replace(config, **{name: v for name, v in defaults.items() if name not in given})


def _for_replay(config: Config, given: dict[str, Any]) -> Config:
    """Replay pays by more updates of the policy, each from a smaller rollout and each shorter."""
    chosen = {*given, *config.schedule}
    if "rollout_steps" in chosen:
        log.info("rollout_steps is given, so replay leaves epochs and clip as they are.")
        return config
    defaults: dict[str, Any] = {
        "rollout_steps": math.ceil(config.rollout_steps / 2),
        "epochs": math.ceil(config.epochs / config.replay_iterations),
        "clip": round(0.75 * config.clip, 4),
    }
    defaults = {name: value for name, value in defaults.items() if name not in chosen}
    log.info(f"For replay, {', '.join(f'{name} is {value}' for name, value in defaults.items())}.")
    return replace(config, **defaults)


def _for_batch_auto(config: Config, given: dict[str, Any]) -> Config:
    if config.reference_batch_size and "batch_scaling" not in given:
        config = replace(config, batch_scaling="invariant")
    size = bounded(config.batch_size, config, FEWEST_FIRST_STEPS)
    if config.batch_scaling == "none" and size != config.batch_size:
        why = "at batch_min or above" if size > config.batch_size else "with many small steps"
        log.info(f"batch_size starts at {size}, not {config.batch_size}: batch_auto begins {why}.")
        config = replace(config, batch_size=size)
    if bounded(1, config) == bounded(config.batch_max, config):
        log.info(
            f"batch_auto has no room: both of its bounds are {size}. Lower --batch-min, or raise "
            "--epochs or --num-envs."
        )
    return config


def _at_start_of_schedule(config: Config, given: dict[str, Any]) -> Config:
    first: dict[str, Any] = scheduled_values(config.schedule, 0)
    if "lr" in first and "lr_schedule" not in given:
        first["lr_schedule"] = "constant"  # a preset's choice gives way
    return replace(config, **first)


def _check_not_overruled(config: Config, given: dict[str, Any]) -> None:
    """A size is fitted to the run in other ways too, so a given one only gives way."""
    for name, value in scheduled_values(config.schedule, 0).items():
        if given.get(name, value) != value:
            if OPTIONS[name].kind == "float" and name not in config.allow_unused:
                raise UsageError(
                    f"{name}={given[name]} has no effect beside its schedule, which starts at "
                    f"{value:g}. Leave it out, or start the schedule with it."
                )
            log.info(f"{name} starts at {value:g}, the schedule's value for step 0.")


def _default_shards(config: Config, given: dict[str, Any], ranks: int) -> int:
    """From the options alone, so that the rank count does not change the result."""
    if config.lm or config.device != "cpu":  # each shard would be a pass of its own, and a slow one
        return ranks
    scheduled = (int(size) for _, size in points_of(config.schedule.get("num_envs")))
    shards = min(DEFAULT_SHARDS, config.num_envs, *scheduled)
    if ranks > shards and (ranks <= config.num_envs or "num_envs" not in given):
        log.warning(
            f"{ranks} ranks need more shards than the default {shards}, which changes the result. "
            f"To repeat this run on fewer ranks, give --shards {ranks}."
        )
    return max(shards, ranks)


def fit_shards(config: Config, given: dict[str, Any], ranks: int) -> Config:
    """Hold to ranks ≤ shards ≤ num_envs."""
    if config.shards < ranks:
        raise UsageError(
            f"shards={config.shards} is fewer than the {ranks} ranks, and each rank needs a shard. "
            "Raise --shards or start fewer ranks."
        )
    if config.num_envs >= config.shards:
        return config
    if "num_envs" in given:
        raise UsageError(
            f"num_envs={config.num_envs} is fewer than the {config.shards} shards, and each shard "
            "needs an environment. Raise --num-envs, or use fewer shards and ranks."
        )
    log.info(f"num_envs rises from {config.num_envs} to {config.shards}, one for each shard.")
    return replace(config, num_envs=config.shards)


def check_sizes(config: Config, plan: Config, movers: int, is_new: bool) -> None:
    """The checks that had to wait until the environment was made."""
    check_plan(plan, movers)
    if is_new:  # a resumed run may have passed points that no longer fit
        check_schedule(config, movers)
        _check_budget(config)


def check_schedule(config: Config, movers: int | None = None) -> None:
    for option, curves in (
        ("batch_schedule", {"batch_size": config.batch_schedule or ""}),
        ("schedule", config.schedule),
    ):
        for step in sorted({step for curve in curves.values() for step, _ in points_of(curve)}):
            values: dict[str, Any] = scheduled_values(curves, step)
            try:
                check_plan(plan_for(replace(config, **values)), movers)
            except UsageError as error:
                raise UsageError(f"{option} at step {step}: {error}") from None


def check_config(config: Config) -> None:
    check_plan(plan_for(config))
    if config.batch_min > config.batch_max:
        raise UsageError(
            f"batch_min={config.batch_min} is above batch_max={config.batch_max}. Change either."
        )
    for key in sorted(set(config.info_keys) & (METRIC_COLUMNS | EPOCH_COLUMNS)):
        raise UsageError(f"info_keys: the trainer logs {key} itself. Rename it in the environment.")
    check_kind(config, "text" if config.lm else "gym")
    for (first, has_first), (second, has_second) in _exclusive_pairs(config):
        if has_first and has_second:
            raise UsageError(f"{first} cannot be combined with {second}. Leave out one of them.")
    check_effects(config)


def _exclusive_pairs(config: Config) -> list[tuple[tuple[str, Any], tuple[str, Any]]]:
    def used(name: str) -> tuple[str, Any]:
        return name, config.is_set(name)

    ppg = (f"algo={config.algo}", config.has_auxiliary_phase)
    one_torso = (f"networks={config.networks}", config.networks in ("shared", "detached"))

    def scheduled(name: str) -> tuple[str, Any]:
        return f"a schedule for {name}", name in config.schedule

    return [
        (scheduled("batch_size"), used("batch_auto")),
        (scheduled("batch_size"), used("batch_schedule")),
        (scheduled("lr"), used("lr_schedule")),
        (used("critic_keys"), one_torso),
        (used("central_critic"), one_torso),
        (used("batch_auto"), used("batch_schedule")),
        (used("replay_iterations"), used("recurrent")),
        (used("replay_iterations"), ppg),
        (used("recompute_advantages"), used("recurrent")),
        (used("lm"), ppg),
        (used("value_loss"), ppg),
        (used("value_outputs"), ppg),
        (used("prompt_column"), used("prompt_format")),
    ]
