"""The options as flags; and what every command shares: its parser, errors and exit statuses."""

import argparse
import io
import os
import re
import select
import sys
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from ppo_mpi.base.messages import discard_output, show
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.values import as_typed, flag_of, option_hint
from ppo_mpi.errors import Audience, UsageError, WriteError
from ppo_mpi.parallel.process import launcher_rank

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
    return f"{value:.4g}" if isinstance(value, float) else as_typed(value)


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


def without_flags(words: Sequence[str], names: Collection[str]) -> list[str]:
    """The words, less the flags of these options and their values."""
    kept, is_dropped = [], False
    for word in words:
        if word.startswith("--"):
            is_dropped = _canonical(word).partition("=")[0] in map(flag_of, names)
        kept += [word] * (not is_dropped)
    return kept


def _canonical(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.lower().replace("_", "-") + equals + value


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "train",
        "Train PPO. Flags beat --config, which beats the environment's preset, which beats the "
        "default recipe. The defaults shown here are plain PPO's, as with --preset textbook; a "
        "run's config.toml shows what the recipe chose. 'none' clears an option; "
        "--no-NAME turns a switch off.",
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
            # Given twice, a number or the widths are replaced, and names or pairs add up.
            action = "extend" if nargs and option.kind not in ("ints", "floats") else "store"
            add(flag_of(name), action=action, nargs=nargs, metavar=metavar, help=text)
    return parser


class Parser(argparse.ArgumentParser):
    """Speaks on the first rank only, and raises UsageError."""

    def __init__(self, command: str, description: str, **settings: Any) -> None:
        prog = f"python -m ppo_mpi.{command}"
        super().__init__(prog=prog, description=description, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")

    def print_help(self, file: Any = None) -> None:
        if launcher_rank() == 0:
            super().print_help(file)


def run_command(main: Callable[[Sequence[str]], int], words: Sequence[str] | None = None) -> int:
    """The exit status of `main`. Other exceptions pass through, so that a debugger meets them."""
    # `python -m` finds a user's modules in the working folder; `ppo-mpi` must find them too.
    if os.getcwd() not in sys.path and not sys.flags.safe_path:
        sys.path.append(os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.excepthook is sys.__excepthook__ and words is None:
        sys.excepthook = _show_exception
    Audience.types_flags = True
    try:
        status = main(sys.argv[1:] if words is None else words)
        with suppress(AttributeError):  # it is None when the command is started without one
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        if not _reader_has_left():
            raise  # an environment's own pipe
        discard_output(sys.stdout)
        return 0
    except WriteError as error:
        show(f"error: {error}", sys.stderr)
        return 1
    except UsageError as error:
        if launcher_rank() == 0:
            show(f"error: {error}", sys.stderr)
        else:
            # Some launchers end the job at the first non-zero exit, before rank 0 has printed.
            time.sleep(1)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        Audience.types_flags = False


def _show_exception(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """As the interpreter does; but a message can hold anything that an environment read."""
    show(hidden("".join(traceback.format_exception(kind, error, trace))).rstrip("\n"), sys.stderr)


def _reader_has_left() -> bool:
    """As `head` does when it has read enough."""
    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
