"""The default recipe: what a run gets where neither the user nor a preset says otherwise.

It reads the budget, the spaces and the user's other options, and never the task's name.
`docs/recipe.md` gives the reason for each part.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppo_mpi.config.options import Config
from ppo_mpi.config.schedule import batch_sizes_passed, points_of
from ppo_mpi.config.values import read_value

# In values.
SMALL_IMAGE = 2048
_FIXED: dict[str, Any] = {
    "total_steps": Config.total_steps,
    "batch_size": 256,
    "optimizer": "soap",
    "lr_schedule": "linear",
    "schedule": {},
    "gamma": 0.99,
    "gae_lambda": 0.8,
    "clip": 0.25,
    "kl_coef": 0.3,
    "ent_coef": 0.01,
    "log_std": -0.3,
    "activation": "silu",
    "layer_norm": True,
    "normalize_obs": True,
    "normalize_reward": True,
    "recompute_advantages": True,
    "unit_free": True,
    "stagger": 1000,
    "novelty": 0.03,
    "bound_coef": 0.2,
    "flat_images": SMALL_IMAGE,
}
# Only a run's own config.toml names all of these.
_OF_A_STORED_RUN = {"shards", "keep_checkpoints", "reduce", "precision", "threads", "tensorboard"}
# The usual settings for Atari. Convolutions cost too much for more passes.
_FOR_IMAGES: dict[str, Any] = {
    "optimizer": "adam",
    "lr": 2.5e-4,
    "epochs": 4,
    "rollout_steps": 64,
    "gae_lambda": 0.95,
    "clip": 0.2,
    "recompute_advantages": False,
    "novelty": 0.0,
}
# A body with many joints: the noise of each adds up, and soon makes it fall.
_FOR_BODIES: dict[str, Any] = {
    "hidden": (128, 128),
    "log_std": -0.7,
    "ent_coef": 0.005,
    "novelty": 0.01,
    "gae_lambda": 0.7,
}
# Rewards there are dense, and a larger budget brings larger batches, not more of them.
_FOR_SIMULATORS: dict[str, Any] = {
    "epochs": 4,
    "gae_lambda": 0.95,
    "ent_coef": 0.005,
    "novelty": 0.0,
    "schedule": {},
}
_SIMULATOR_STEPS, _SIMULATOR_MINIBATCHES, _SIMULATOR_LR = 16, 16, 2e-3
_FEATURES_OF_A_BODY, _LONG_RUN = 10, 750_000


class Spaces(NamedTuple):
    """What the recipe reads of a task, over all of its policies."""

    features: int  # beside the images
    has_images: bool  # but for small ones on the kernels
    has_whole_numbers: bool  # among the vectors, as indices or one-hot
    has_continuous_actions: bool
    has_agents: bool
    is_simulator: bool = False


def recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    """The values of options that are not `given`, as far as they are known before the spaces."""
    if given.keys() >= _OF_A_STORED_RUN:
        return {}  # what it lacks, that run did without
    asked = Config(**given)
    budget = asked.total_steps or math.inf
    # Many environments make a short rollout varied, but each needs some whole episodes.
    num_envs = given.get("num_envs", 32 if budget >= 150_000 else 16 if budget >= 50_000 else 8)
    rollout = max(1024 if budget < 3_000_000 else 2048, 2 * _batch_to_hold(asked, given))
    # A long run is limited by the noise of its steps, and a short one by their number.
    lr = round(2e-3 * min(1, max(0.25, math.sqrt(400_000 / budget))), 5)
    options: dict[str, Any] = _FIXED | {"num_envs": num_envs, "hidden": (64, 64), "lr": lr}
    options["epochs"] = 8 if budget < _LONG_RUN else 6
    options["rollout_steps"] = max(8, math.ceil(rollout / num_envs))
    if asked.recurrent:  # what is remembered pays later
        chunks = max(2, math.ceil(options["rollout_steps"] / asked.chunk_steps))
        options |= {"rollout_steps": chunks * asked.chunk_steps, "gae_lambda": 0.9}
        options["recompute_advantages"] = False
    options["lr"] *= _lr_factor(given.get("optimizer", "soap"))
    if asked.has_rollout_hook or asked.warm_start or not given.get("normalize_obs", True):
        options["novelty"] = 0.0
    if asked.model or asked.small_images or asked.is_set("encoder"):
        options["flat_images"] = 0
    return {name: value for name, value in options.items() if name not in given}


def fitted_to(spaces: Spaces, config: Config, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """New values for some of those that the recipe has `chosen`, now that the spaces are known."""
    options: dict[str, Any] = {}
    if spaces.has_images:
        options |= _FOR_IMAGES
        options["rollout_steps"] = max(options["rollout_steps"], config.rollout_steps)
    elif not spaces.has_continuous_actions:
        options |= {"epochs": max(1, config.epochs - 2), "ent_coef": 0.03}
    elif spaces.features >= _FEATURES_OF_A_BODY:
        options |= _FOR_BODIES
        options["novelty"] = min(options["novelty"], config.novelty)
        if "gamma" in chosen and (budget := config.total_steps or 0) >= _LONG_RUN:
            # A short horizon learns sooner, but in the end it prefers haste to staying upright.
            curve = {0: config.gamma, round(0.3 * budget): config.gamma, round(0.8 * budget): 0.997}
            options["schedule"] = read_value("schedule", {"gamma": curve})
    if spaces.is_simulator:
        lr = options.get("lr", _SIMULATOR_LR * _lr_factor(config.optimizer))
        options |= _for_simulators(config, chosen) | {"lr": lr}
    if config.recurrent:
        options.pop("gae_lambda", None)
    if spaces.has_agents:
        options |= {"stagger": 0, "novelty": 0.0}
    if config.model and spaces.has_whole_numbers:  # it may look them up
        options |= {"normalize_obs": False, "novelty": 0.0}
    # Replay, a schedule and the like may have set their own since.
    free = {name for name, value in chosen.items() if value == getattr(config, name)}
    return {name: v for name, v in options.items() if name in free and name not in config.schedule}


def envs_in_simulators(config: Config, chosen: Mapping[str, Any]) -> int:
    """A step costs a simulator about the same until it has this many. Each needs whole episodes."""
    budget = math.inf if "total_steps" in chosen else config.total_steps or math.inf
    most = 256 if config.device == "cpu" else 4096
    return max(config.num_envs, 2 ** int(math.log2(min(most, max(1, budget / 1000)))))


def _for_simulators(config: Config, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Short rollouts, in as many minibatches however many environments there are."""
    chunk, steps = config.chunk_steps if config.recurrent else 1, config.rollout_steps
    if "rollout_steps" in chosen:
        least = math.ceil(chosen.get("num_envs", config.num_envs) * steps / config.num_envs)
        steps = -(-max(_SIMULATOR_STEPS, least) // chunk) * chunk
    batch = max(
        config.batch_size, config.num_envs * steps // _SIMULATOR_MINIBATCHES // chunk * chunk
    )
    budget = max(Config.total_steps or 0, 6000 * config.num_envs)
    options = {"rollout_steps": steps, "batch_size": batch, "total_steps": budget}
    return _FOR_SIMULATORS | options


def _lr_factor(optimizer: object) -> float:
    return 1.0 if optimizer == "soap" else 0.5


def _batch_to_hold(asked: Config, given: Mapping[str, Any]) -> float:
    """Under invariant scaling the rollout is that of the reference size, and grows by itself."""
    if asked.batch_scaling != "invariant" and not asked.reference_batch_size:
        return largest_batch(given)
    return asked.reference_batch_size or (*batch_sizes_passed(asked, 0), asked.batch_size)[0]


def largest_batch(given: Mapping[str, Any]) -> float:
    curves = given.get("batch_schedule"), given.get("schedule", {}).get("batch_size")
    return max([given.get("batch_size", 0), *(size for c in curves for _, size in points_of(c))])
