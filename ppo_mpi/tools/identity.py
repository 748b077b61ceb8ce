"""All that shaped a stored run's result but its seed. Runs are pooled only where that is equal."""

import json
import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mpi.base.files import CALLS, CHANGES, PROVENANCE, read_rows
from ppo_mpi.base.private import are_unequal
from ppo_mpi.config.files import incidental_to, storable
from ppo_mpi.config.options import LIMITS, LOCATION_OPTIONS, Config
from ppo_mpi.run.changes import DERIVED_SOURCES

Options = dict[str, Any]
_OF_REPEATS = {"seed", *LOCATION_OPTIONS}
_LABEL = re.compile(r"(?<=<secret-)[0-9a-f]+")
_OF_EVALUATION = {"eval_episodes", "eval_max_steps", "eval_env", "eval_env_kwargs"}
# With another value of one of these, a return measures something else.
_OF_THE_TASK = {
    *("env", "env_kwargs", "wrappers", "atari_preprocessing", "call_envs", "self_play"),
    *("eval_env", "eval_env_kwargs", "opponent"),
    *("lm", "prompts", "eval_prompts", "prompt_column", "max_new_tokens"),
    *("reward", "reward_weights", "reward_label"),
}


class Change(NamedTuple):
    """One that was asked for, and so not made by the run's own schedule or controller."""

    iteration: int
    epoch: int | None
    values: Options


@dataclass(frozen=True)
class Identity:
    # As the run began, but for its limits, which are the last.
    settings: Options
    # By option; see run/fingerprint.py. None for a run that is older than those.
    fingerprints: dict[str, str] | None
    changes: list[Change]

    @classmethod
    def read(cls, run: Path, options: Options, iterations: int, evaluated: bool) -> "Identity":
        """`evaluated` if runs are scored by their evaluations, whose options then matter."""
        ignored = (_OF_REPEATS | incidental_to(options)) - (_OF_EVALUATION if evaluated else set())
        # A run that is older than an option has its default.
        settings = {k: v for k, v in storable(vars(Config()) | options).items() if k not in ignored}
        # When a limit moved matters only to a step size that decays towards it.
        ends = LIMITS - ({"total_steps"} if settings["lr_schedule"] != "constant" else set())
        changes = []
        for row, _ in read_rows(run / CHANGES):
            values = row.get("values")
            if isinstance(values, dict) and row.get("source") not in DERIVED_SOURCES:
                settings |= {name: values.pop(name) for name in ends & values.keys()}
                changes.append(Change(row.get("iteration", 0), row.get("epoch"), values))
        for row, _ in read_rows(run / CALLS):
            changes.append(Change(row["iteration"], None, {"call_envs": row["call"]}))
        first, by_resumes = _jobs(run, iterations, ignored)
        changes = [change for change in changes + by_resumes if change.values]
        once = {repr(change): change for change in changes}  # a job that starts over repeats some
        return cls(settings, first, sorted(once.values(), key=lambda change: change.iteration))

    def difference(self, other: "Identity", is_cut_short: bool) -> str | None:
        """From a run with equal settings. One that `is_cut_short` lacks its later changes."""
        if any(map(are_unequal, _LABEL.findall(self._text), _LABEL.findall(other._text))):
            return "a secret"
        own, others = self.fingerprints, other.fingerprints
        if own is None or others is None:
            if unknown := [name for name, v in self.settings.items() if "<python " in repr(v)]:
                return f"their {unknown[0]}, for all that an older version's files can tell"
        else:
            for name in sorted(own | others):
                if not _are_alike(own.get(name, ""), others.get(name, "")):
                    return f"the code or the data of their {name}"
        theirs = other.changes[: len(self.changes)] if is_cut_short else other.changes
        return None if self.changes == theirs else "what was changed as they ran"

    def has_task_of(self, other: "Identity") -> bool:
        ours, theirs = self._of_task(), other._of_task()
        return ours.key == theirs.key and not ours.difference(theirs, False)

    @property
    def key(self) -> str:
        """Equal for settings that are equal but for their secrets."""
        return _LABEL.sub("", self._text)

    @property
    def _text(self) -> str:
        return json.dumps(self.settings, sort_keys=True, default=str)

    def _of_task(self) -> "Identity":
        def part(table: Options) -> Options:
            return {name: value for name, value in table.items() if name in _OF_THE_TASK}

        changes = [c._replace(values=part(c.values)) for c in self.changes if part(c.values)]
        return Identity(part(self.settings), self.fingerprints and part(self.fingerprints), changes)


def is_repeat(given: Options, other: Options) -> bool:
    """By the options that two runs were given."""
    names = {*given, *other} - _OF_REPEATS - incidental_to(given) - LIMITS
    return all(given.get(name) == other.get(name) for name in names)


def _are_alike(fingerprint: str, other: str) -> bool:
    pairs = zip_longest(fingerprint.split(), other.split(), fillvalue="-")
    return all(a.rstrip("*") == b.rstrip("*") or a[-1] == b[-1] == "*" for a, b in pairs)


def _jobs(run: Path, iterations: int, ignored: set[str]) -> tuple[Options | None, list[Change]]:
    """The first job's fingerprints, and what each later one changed."""
    rows = [row for row, _ in read_rows(run / PROVENANCE)]
    first: Options | None = None
    known: Options = {}
    changes = []
    for place, row in enumerate(rows):
        began, found = row.get("iteration", 0), row.get("fingerprints")
        values = {k: v for k, v in row.get("changed", {}).items() if k not in ignored}
        # Code counts only if some of what its job trained is still in the run.
        if began < min([max(iterations, 1), *(r.get("iteration", 0) for r in rows[place + 1 :])]):
            if began == 0:
                first = found
            elif first is not None:
                values = {k: v for k, v in (found or {}).items() if v != known.get(k)} | values
            known |= found or {}
        changes += [Change(began, None, values)] if began < iterations else []
    return first, changes
