"""What every command shares: flag errors, messages printed once, and exit statuses."""

import argparse
import io
import os
import select
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from ppo_mpi.errors import UsageError, WriteError
from ppo_mpi.parallel.launcher import launcher_rank
from ppo_mpi.parallel.printing import discard_output, show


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


def _show_exception(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """As the interpreter does; but a message can hold anything that an environment read."""
    show("".join(traceback.format_exception(kind, error, trace)).rstrip("\n"), sys.stderr)


def _reader_has_left() -> bool:
    """As `head` does when it has read enough."""
    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
