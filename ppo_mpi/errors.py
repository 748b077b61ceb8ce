"""The errors that ppo_mpi raises on purpose, and the wording of their advice.

A message states its cause in the first sentence, and then advises in flags: "Lower --batch-size."
Unless a command is running, the advice is put into keywords: "Lower batch_size."
"""

import difflib
import errno
import importlib
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import ClassVar

from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.options import OPTIONS


class Audience:
    """Who reads this process's messages."""

    types_flags = False
    # What `verbatim` has marked.
    own_text: ClassVar[set[str]] = set()


_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`)"""
_CAUSE = rf"(?s)(?:{_QUOTED}|.)*?(?:[.?]\s|\Z)"
_FLAG = rf"(?<![^\s(])--(?P<name>[a-z][a-z-]*)(?: (?P<next>{_QUOTED}|\w(?:[\w.:|+-]*\w)?))?"
# Of Trainer, load_policy and evaluate_policy, beside the options.
_KEYWORDS = {*OPTIONS, "ranks", "agent", "video", "opponent", "best", "training_env"}


def verbatim(text: str) -> str:
    """Marks text from outside, such as a path, in which no message may take a word for a flag."""
    # Piece by piece, since a path gets normalised and a message is sometimes cut.
    Audience.own_text.update(part for part in re.split(r"[/\n]", text) if re.search(_FLAG, part))
    return text


def worded(message: str) -> str:
    """The message with its advice `spelled`. Its cause, and text from outside, stay as they are."""
    if "--" not in message or Audience.types_flags:
        return message
    cause = re.match(_CAUSE, message)
    kept = [range(cause.end() if cause else 0)]
    for text in tuple(Audience.own_text):
        kept += [range(*found.span()) for found in re.finditer(re.escape(text), message)]

    def reworded(found: re.Match[str]) -> str:
        return found[0] if any(found.start() in span for span in kept) else _as_keyword(found)

    return re.sub(f"{_QUOTED}|{_FLAG}", reworded, message)


def spelled(advice: str) -> str:
    """With flags in the form that the reader types. What is in quotes or backticks stays."""
    return advice if Audience.types_flags else re.sub(f"{_QUOTED}|{_FLAG}", _as_keyword, advice)


def _as_keyword(found: re.Match[str]) -> str:
    name, word = (found["name"] or "").replace("-", "_"), found["next"] or ""
    rest = word and f" {word}"
    if name == "help":
        return f"docs/options.md{rest}"
    if name.removeprefix("no_") not in _KEYWORDS:
        return found[0]
    if name.startswith("no_"):
        return f"{name.removeprefix('no_')}=False{rest}"
    option, comma = OPTIONS.get(name), "," * found.string.startswith(" --", found.end())
    if re.match(r"""[\d'"]|None$""", word):
        return f"{name}={word}{comma}"
    if ":" in word or name == "force" or (option and word.split("|")[0] in option.choices):
        return f"{name}={'|'.join(map(repr, word.split('|')))}{comma}"
    is_number = option and option.kind in ("int", "ints", "float")
    return f"{name}{rest}" if is_number else f"`{name}`{rest}"  # `out` would read as a plain word


class _Advising(Exception):
    def __init__(self, *arguments: object) -> None:
        if (cause := sys.exception()) and not isinstance(cause, _Advising):
            verbatim(str(cause))  # a message often quotes the exception that it replaces
        super().__init__(*(worded(hidden(it)) if isinstance(it, str) else it for it in arguments))


class UsageError(_Advising, ValueError):
    """Bad options or input. Commands print the message alone and exit with status 2."""


class TrainingError(_Advising, RuntimeError):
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
