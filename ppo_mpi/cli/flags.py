"""The training command's flags, made from the config."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from ppo_mpi.cli.command import Parser
from ppo_mpi.config import OPTIONS, Config
from ppo_mpi.errors import UsageError
from ppo_mpi.options.synonyms import option_hint
from ppo_mpi.options.values import flag_of

_METAVARS = {
    "int": "N",
    "ints": "N",
    "float": "X",
    "floats": "X",
    "path": "PATH",
    "table": "KEY=VALUE",
    "schedules": "NAME=POINTS",
}
_LISTS = ("ints", "floats", "words", "callables", "table", "schedules", "policies")


def default_text(name: str) -> str:
    value = getattr(Config(), name)
    if isinstance(value, (tuple, dict)):
        return " ".join(map(str, value)) or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """Only the options that the flags give, still as typed."""
    parser = _parser()
    known, unknown = parser.parse_known_args([_canonical(word) for word in words])
    if unknown:
        typed = unknown[0].partition("=")[0]
        hint = option_hint(typed.lstrip("-").replace("-", "_"), flag_of)
        if typed in ("-n", "-np"):
            hint = " Use --ranks 8, or a launcher: mpirun -n 8 python -m ppo_mpi.train."
        raise UsageError(f"Unknown {'option' if typed[:1] == '-' else 'word'} {typed!r}.{hint}")
    return vars(known)


def _canonical(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.lower().replace("_", "-") + equals + value


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "train",
        "Train PPO. Flags beat --config, which beats the environment's preset, which beats the "
        "defaults shown here. 'none' clears an option; --no-NAME turns a switch off.",
        usage="[mpirun -n RANKS] python -m ppo_mpi.train [FLAGS]",
        argument_default=argparse.SUPPRESS,
    )
    # Before Python 3.14, argparse takes -1e3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.add_argument("--ranks", metavar="N", help="start N ranks on this host, as mpirun would")
    groups = {option.group: None for option in OPTIONS.values()}
    sections = {group: parser.add_argument_group(group) for group in groups}
    for name, option in OPTIONS.items():
        add = sections[option.group].add_argument
        text = f"{option.help} [{default_text(name)}]".replace("%", "%%")
        if option.kind == "bool":
            add(flag_of(name), nargs="?", const=True, metavar="BOOL", help=text)
            add(flag_of(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            metavar = "|".join(option.choices) or _METAVARS.get(option.kind, "TEXT")
            metavar += "|MODULE:NAME" if option.choices and option.kind == "callable" else ""
            metavar += "|PATTERN=NAME" if option.kind == "policies" else ""
            nargs = "*" if option.kind in _LISTS or option.several else None
            add(flag_of(name), nargs=nargs, metavar=metavar, help=text)
    return parser
