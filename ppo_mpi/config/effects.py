"""Refuse an option that has no effect in this run.

An option declares what it needs of the others. A task adds what only its environment can tell.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.errors import UsageError

Kind = Literal["gym", "one agent", "agents", "text"]
_NEEDS_LM = "{} has no effect without lm. Name a model with --lm."
_NOT_WITH_LM = "lm cannot be combined with {}. Leave out one of them."
# By the run's kind, and then by the kind that an option is for.
_MISFITS: dict[Kind, dict[Kind | None, str]] = {
    "gym": {"text": _NEEDS_LM},
    "one agent": {"agents": "{} is for a PettingZoo environment. Leave it out."},
    "agents": {"one agent": "{} is not for a PettingZoo environment. Leave it out."},
    "text": {"gym": _NOT_WITH_LM, "one agent": _NOT_WITH_LM, "agents": _NOT_WITH_LM},
}


def check_kind(config: Config, kind: Kind) -> None:
    """An option for another kind of task cannot be allowed: parts of this one would read it."""
    # pool_size, say, is read by nothing while self_play is off.
    idle = config.inert_options() if kind == "one agent" else {}
    for name, option in OPTIONS.items():
        message = _MISFITS[kind].get(option.task)
        if message and config.is_set(name) and name not in idle:
            raise UsageError(message.format(name))


def check_effects(config: Config, **needs: tuple[str, object]) -> None:
    """Each of `needs` is what an option needs of the task, and whether the task has it."""
    lacking = {name: what for name, (what, is_met) in needs.items() if not is_met}
    for name, what in (lacking | config.inert_options()).items():
        if _is_in_force(config, name) and name not in config.allow_unused:
            raise UsageError(
                f"{name} has no effect without {what}. Leave it out; or, to start a control run "
                "with it, name it in --allow-unused."
            )


def with_allowances(config: Config, given: Mapping[str, Any]) -> Config:
    """What the user did not give may go unused: a preset serves many environments."""
    chosen = {*given, *config.schedule}
    filled_in = {n for n, o in OPTIONS.items() if o.needs or o.builds or o.task} - chosen
    allowed = sorted(filled_in | (OPTIONS.keys() & config.allow_unused))
    return replace(config, allow_unused=tuple(n for n in allowed if _is_in_force(config, n)))


def changing(config: Config, changed: Mapping[str, Any], allowed: Iterable[str] = ()) -> Config:
    """A run goes on with the options that it has, so only the `changed` ones need an effect."""
    kept = OPTIONS.keys() - {*changed, *changed.get("schedule", ())}
    return replace(config, allow_unused=tuple(sorted({*kept, *allowed})))


def _is_in_force(config: Config, name: str) -> bool:
    return config.is_set(name) or name in config.schedule
