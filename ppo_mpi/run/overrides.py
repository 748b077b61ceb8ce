"""Settle a resume's options between the stored run, its live changes and what is given now."""

import json
from dataclasses import replace
from typing import Any

from ppo_mpi.base.encoding import encode
from ppo_mpi.base.messages import log
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.values import flag_of, option_name
from ppo_mpi.errors import UsageError
from ppo_mpi.run.changes import ChangesState, live_values, position_of
from ppo_mpi.run.failures import DIVERGED, IN_ROLLOUT, IN_UPDATE

Row = dict[str, Any]


def split_suspects(lost: list[Row], summary: Row, given: Row) -> tuple[list[Row], list[Row]]:
    """The changes to apply again, and those that the last job failed after."""
    if "suspect_after" not in summary:
        return lost, []
    stage = summary["failed_in"]

    def is_suspect(row: Row, name: str) -> bool:
        if OPTIONS[name].group == "Limits" or given.get(name, ...) == row["values"][name]:
            return False
        if row["source"] == "control" or stage in (IN_UPDATE, DIVERGED):
            return True
        # What a script or a flag asks for is part of the result, which other faults must not alter.
        return stage == IN_ROLLOUT and name in ("num_envs", "rollout_steps")

    # A request is dropped whole, since its values may fit only together.
    late = (row for row in lost if row["iteration"] > summary["suspect_after"])
    suspects = [row for row in late if any(is_suspect(row, name) for name in row["values"])]
    return [row for row in lost if row not in suspects], suspects


def without_suspects(
    suspects: list[dict[str, Any]], stored: Config, steering: ChangesState, epochs_done: int
) -> Config:
    """The checkpoint's config, less the suspect changes of its own boundary."""
    for row in reversed(suspects):
        if position_of(row) == (epochs_done + 1, False):
            stored = replace(stored, **row.get("before", {}))
            steering.unscheduled = [n for n in steering.unscheduled if n not in row["values"]]
    if values := live_values(suspects):
        flags = " ".join(f"{flag_of(name)} {value}" for name, value in values.items())
        log.warning(
            f"The run failed after {', '.join(f'{k}={v}' for k, v in values.items())} was set, so "
            f"it goes on without that change. To make it again, resume with {flags}."
        )
    return stored


def forced_options(given: dict[str, Any]) -> set[str]:
    names = set(map(option_name, given.get("force", ())))
    for name in sorted(names - given.keys()):
        raise UsageError(f"force names {name}, but gives it no value. Pass {flag_of(name)} too.")
    return names


def name_losing_flags(given: dict[str, Any], asked: dict[str, Any], live: dict[str, Any]) -> None:
    for name, value in live.items():
        if name not in asked and given.get(name, value) != value:
            log.warning(
                f"{name}={given[name]} is what this run was given before, so the live change to "
                f"{value} stays. To go back to {given[name]}, add --force {name}."
            )


def not_overruled(changes: list[dict[str, Any]], new: dict[str, Any]) -> list[dict[str, Any]]:
    """Recorded changes, less those that would undo a value that this job was given."""
    rows = (
        row | {"values": {k: v for k, v in row["values"].items() if new.get(k, v) == v}}
        for row in changes
    )
    return [row for row in rows if row["values"]]


def newly_given(given: dict[str, Any], last: dict[str, Any], stored: Config) -> dict[str, Any]:
    """The options that differ from the value last given for them. Unsafe ones are refused."""
    asked = {}
    for name, value in as_stored(given).items():
        current = as_stored({name: getattr(stored, name)})[name]
        if value == last.get(name, ...) or (name, value) == ("shards", 0):
            continue
        if is_placeholder(value) and is_placeholder(current):
            continue
        if OPTIONS[name].change != "never":
            asked[name] = given[name]
        elif value != "auto" and not _may_be_the_same(value, current):
            raise UsageError(
                f"{name} cannot change on resume: the run has {getattr(stored, name)!r}, and "
                f"{given[name]!r} was given. Leave it out, or start a new run."
            )
    return asked


def _may_be_the_same(given: Any, stored: Any) -> bool:
    """A function that has no name to be imported by must be taken on trust when it comes again."""
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_may_be_the_same, given, stored))
    if is_placeholder(given) and isinstance(stored, str) and ":" in stored:
        return bool(given.endswith(f" {stored.partition(':')[2]}>"))  # its module is now the script
    return bool(given == stored) or (is_placeholder(stored) and given is not None)


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """As given.json holds them, so that values from a file, a flag or Python compare equal."""
    plain = json.loads(json.dumps(storable(options)))
    return encode(plain, {})
