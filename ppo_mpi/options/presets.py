"""Tuned options for known environments.

A preset file has `matches`, the ids that it covers, then its options. A table `[for."PATTERN"]`
refines them for the ids that fit the pattern. `rollout_steps_for_large_batch` takes the place of
`rollout_steps` in a run that is given a batch of over half the rollout.
"""

import tomllib
from collections.abc import Mapping
from fnmatch import filter as filter_names
from importlib.resources import files
from typing import Any

from ppo_mpi.errors import UsageError, did_you_mean
from ppo_mpi.options.schedule import points_of
from ppo_mpi.options.values import read_options, schedule_points


def find_preset(
    asked: str | None, task: str, given: Mapping[str, Any] = {}
) -> tuple[str | None, dict[str, Any]]:
    """The preset's name and its options for `task`: an environment id, or "lm" for text."""
    if asked is None:
        return None, {}
    presets = {
        path.name.removesuffix(".toml"): tomllib.loads(path.read_text(encoding="utf-8"))
        for path in sorted(files("ppo_mpi").joinpath("presets").iterdir(), key=lambda p: p.name)
        if path.name.endswith(".toml")
    }
    name, ids = asked.strip().lower(), _spellings(task)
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
        if 2 * _largest_batch(given) > rollout:
            options["rollout_steps"] = longer
    return name, read_options(options)


def _largest_batch(given: Mapping[str, Any]) -> float:
    points: list[Any] = [(0, given.get("batch_size", 0))]
    if given.get("batch_schedule"):
        points += schedule_points(given["batch_schedule"])
    if curve := given.get("schedule", {}).get("batch_size"):
        points += points_of(curve)
    return max(size for _, size in points)


def _spellings(task: str) -> list[str]:
    """An id may come after its module, or without its version. A factory's name is no id, so only
    a pattern that has its module too can fit it.
    """
    module, _, name = task.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")):
        return [task]
    return [name, f"{name}-v0"]
