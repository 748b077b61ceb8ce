"""The points of a sweep: each with its folder, flags and options, checked before any run."""

import hashlib
import itertools
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ppo_mpi.base.files import (
    CHANGES,
    GIVEN,
    SUMMARY,
    holds_run,
    read_json,
    read_rows,
)
from ppo_mpi.base.messages import Console
from ppo_mpi.config.arguments import CALLED_WITH, TABLES, Call, stored_name, with_argument
from ppo_mpi.config.files import incidental_to, read_given, storable
from ppo_mpi.config.options import LIMITS, OPTIONS, Config
from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.sharing import revealed, shareable, with_other_secrets
from ppo_mpi.config.values import (
    as_typed,
    flag_of,
    has_thousands,
    option_name,
    read_argument,
    read_options,
    read_value,
)
from ppo_mpi.errors import UsageError

_MAX_POINTS = 100_000
_LONGEST_NAME = 200
# A value of the grid ends at a comma that is in no quotes and no brackets.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Point:
    folder: Path
    # Its own flags for the train command, beside those that all points share.
    flags: list[str]
    options: dict[str, Any]
    # The options of which the grid varies an argument. Its own flags give those whole.
    whole: Collection[str] = ()

    @property
    def is_finished(self) -> bool:
        """A run that finished under other limits is not."""
        status = read_json(self.folder / SUMMARY).get("status")
        return status == "finished" and not self.changed_limits()

    def changed_limits(self) -> dict[str, Any]:
        """Those that differ from the stored run's. One that is no longer given has its default."""
        if not (plan := read_json(self.folder / SUMMARY).get("plan")):
            return {}
        was_given = dict.fromkeys(read_json(self.folder / GIVEN), True)
        for row, _ in read_rows(self.folder / CHANGES):
            was_given |= dict.fromkeys(row["values"], row["source"] == "resume")
        limits = {name: value for name, value in self.options.items() if name in LIMITS}
        if dropped := [name for name in LIMITS - limits.keys() if was_given.get(name)]:
            with Console(is_root=False):  # the run itself says what there is to say
                defaults = resolve(self.options, 1)
            limits |= {name: getattr(defaults, name) for name in dropped}
        return {name: value for name, value in limits.items() if value != plan.get(name)}


def grid_points(
    grid: Sequence[str], seeds: Sequence[str], shared: dict[str, Any], out: Path
) -> list[Point]:
    """Each seed's settings come before the next seed's, so a sweep that is cut short is even."""
    shared = read_options(shared)
    axes: dict[str, dict[str, str]] = {}
    for word in [*grid, f"seed={','.join(seeds)}"] if seeds else grid:
        name, values = _axis(word)
        if name in axes or name in shared:
            raise UsageError(f"{name} is given twice, in the grid or beside it. Keep one.")
        axes[name] = values
    if not axes:
        raise UsageError("There is nothing to vary. Give --seeds 1 2 3, or --grid lr=1e-3,3e-4.")
    for name in {"resume", "scratch", "overwrite", "out"} & (axes.keys() | shared.keys()):
        raise UsageError(f"A sweep sets {name} itself: run it again with its --out to resume it.")
    if (count := math.prod(map(len, axes.values()))) > _MAX_POINTS:
        raise UsageError(f"The grid has {count:,} points. Keep it to {_MAX_POINTS:,}.")

    names = sorted(axes, key=lambda name: (name == "seed", name))
    points = []
    for labels in itertools.product(*(axes[name] for name in reversed(names))):
        chosen = dict(zip(names, reversed(labels), strict=True))
        typed = {name: axes[name][label] for name, label in chosen.items()}
        arguments = {name: typed.pop(name) for name in names if "." in name}
        folder = out / _folder_name(",".join(f"{name}={label}" for name, label in chosen.items()))
        options = read_given(shared | read_options(typed) | {"resume": str(folder)})
        del options["resume"]
        options |= (whole := _with_arguments(options, arguments))
        _check_same_experiment(folder, options)
        flags = [f"{flag_of(name)}={text}" for name, text in typed.items() if name not in whole]
        for name, value in whole.items():
            texts = value if isinstance(value, tuple) else [value]
            flags += [f"{flag_of(name)}={text}" for text in texts]
        points.append(Point(folder, flags, options, list(whole)))
    _check_arguments(points)
    return _with_control_arms(points, names)


def _with_arguments(options: dict[str, Any], arguments: dict[str, str]) -> dict[str, Any]:
    """The options that these arguments belong to, with them laid over the others given."""
    whole: dict[str, Any] = {}
    for name, typed in arguments.items():
        option, _, key = name.partition(".")
        before = (vars(Config()) | options | whole)[option]
        whole[option] = with_argument(option, before, key, read_argument(name, typed))
    return whole


def _check_arguments(points: list[Point]) -> None:
    """A name that nothing takes would fail in every run. Each environment is made once for that."""
    from ppo_mpi.config.binding import checked_parts

    made = set()
    for point in points:
        for name in point.whole:
            value = point.options[name]
            if name in CALLED_WITH:
                for named in value if isinstance(value, tuple) else [value]:
                    if Call.read(named, name):
                        checked_parts(named, name)
            elif (kind := (name, *map(point.options.get, ("env", "eval_env")))) not in made:
                made.add(kind)
                _try_environment(point.options, name)


def _try_environment(options: dict[str, Any], table: str) -> None:
    from ppo_mpi.tasks.gym.held_out import held_out_config
    from ppo_mpi.tasks.gym.source import EnvSource

    # Any other fault may be one point's alone, and its run will tell.
    try:
        with Console(is_root=False):
            config = resolve(options | {"allow_unused": tuple(OPTIONS)}, 1)
            EnvSource(held_out_config(config) if table == "eval_env_kwargs" else config).close()
    except Exception as error:
        if isinstance(error, UsageError) and isinstance(error.__cause__, TypeError):
            raise UsageError(str(error).replace("--env-kwargs", f"the names in {table}")) from None


def _with_control_arms(points: list[Point], varied: Sequence[str]) -> list[Point]:
    """An option that has an effect at one point of the grid may go without at the others."""
    inert: list[set[str]] = []
    with Console(is_root=False):  # each run gives its own notices and refusals
        for point in points:
            with suppress(UsageError):
                config = resolve(point.options | {"allow_unused": tuple(OPTIONS)}, 1)
                inert.append({*config.inert_options(), *config.schedule})
    nowhere = set(OPTIONS).intersection(*inert)
    # What an option lacks in one environment shows only when that is made.
    varies_env = any(OPTIONS[name.partition(".")[0]].builds == "environment" for name in varied)
    spared = (set(OPTIONS) if varies_env else set().union(*inert)) - nowhere
    for point in points:
        given = {*point.options, *point.options.get("schedule", ())}
        if names := sorted({*(spared & given), *point.options.get("allow_unused", ())}):
            point.flags.append(f"--allow-unused={','.join(names)}")
    return points


def _axis(word: str) -> tuple[str, dict[str, str]]:
    """An option, and its values as typed, under labels that do not depend on their spelling."""
    key, _, text = word.partition("=")
    if not text.strip():
        raise UsageError(f"--grid {word} must be an option and its values, such as lr=1e-3,3e-4.")
    option, dot, argument = key.partition(".")
    option, argument, values = option_name(option), argument.strip(), {}
    name, kind = option + dot + argument, OPTIONS[option].kind
    if dot and not (option in (*CALLED_WITH, *TABLES) and argument.isidentifier()):
        raise UsageError(
            f"The grid's {key} is no argument. Write one like env_kwargs.g, of one of these: "
            f"{', '.join([*TABLES, *CALLED_WITH])}."
        )
    if (dot or kind in ("int", "ints", "float")) and has_thousands(text, OPTIONS[option]):
        raise UsageError(
            f"The grid's {word!r} may have a comma inside a number. Write one like 1536 or 0.5, "
            "and put a space after a comma between two."
        )
    for typed in _split(text):
        if dot:
            shown = shareable({option: {argument: read_argument(name, typed)}})[option][argument]
        else:
            if typed[0] + typed[-1] in ('""', "''", *["[]", "()"] * (kind == "ints")):
                typed = typed[1:-1]
            shown = shareable({name: read_value(name, typed)})[name]
            shown = stored_name(shown) if name in CALLED_WITH and shown else shown
        if (label := as_typed(shown).replace(" ", "+")) in values:
            raise UsageError(f"The grid has {name}={label} twice. Keep one.")
        values[label] = typed
    return name, values


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()] or [text]


def _folder_name(label: str) -> str:
    name = quote(label, safe="=,+:", errors="surrogateescape")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _check_same_experiment(folder: Path, options: dict[str, Any]) -> None:
    """A resume would take a new step size, say, from the middle of the run on."""
    from ppo_mpi.run.start import as_stored

    if not (holds_run(folder) and (folder / GIVEN).is_file()):
        return
    there, here = storable(revealed(read_json(folder / GIVEN))), as_stored(options)
    there |= with_other_secrets(there, here)  # those that this account does not hold
    may_change = incidental_to(here) | LIMITS
    for name in OPTIONS:
        if there.get(name, ...) != here.get(name, ...) and name not in may_change:
            was, now = (f"{name}={o[name]!r}" if name in o else f"no {name}" for o in (there, here))
            raise UsageError(
                f"{folder} was started with {was}, and this sweep gives {now}. "
                "Give the same options, or another --out."
            )
