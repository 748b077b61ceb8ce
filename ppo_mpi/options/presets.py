"""Tuned options for known environments.

A preset file has `matches`, the ids that it covers, then its options. A table `[for."PATTERN"]`
refines them for the ids that fit the pattern.
"""

import tomllib
from fnmatch import filter as filter_names
from importlib.resources import files
from typing import Any

from ppo_mpi.errors import UsageError, did_you_mean
from ppo_mpi.options.values import read_options


def find_preset(asked: str | None, task: str) -> tuple[str | None, dict[str, Any]]:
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
    return name, read_options(options)


def _spellings(task: str) -> list[str]:
    """An id may come after its module, or without its version. A factory's name is no id, so only
    a pattern that has its module too can fit it.
    """
    module, _, name = task.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")):
        return [task]
    return [name, f"{name}-v0"]
