"""The errors that ppo_mpi raises on purpose."""

import difflib
import errno
import importlib
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """Bad options or input. Commands print the message alone and exit with status 2."""


class TrainingError(RuntimeError):
    """A run cannot go on. Commands exit with status 1."""


class WriteError(TrainingError, OSError):
    """A run's file cannot be written. That is no fault in the code, so no traceback is shown."""

    @classmethod
    def of(cls, path: object, error: OSError) -> "WriteError":
        if isinstance(error, WriteError):
            return error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Check the folder and its permissions"
        return cls(f"Cannot write {path}: {error.strerror or error}. {remedy}.")


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(
        f"{what} needs the '{extra}' extra. In the ppo_mpi folder, run "
        f'`scripts/setup {extra}` or `pip install ".[{extra}]"`.'
    )


def import_extra(module: str, extra: str, what: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(what, extra) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
