"""What this user's runs have left in a folder of the user's own, which no shared file can touch."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from ppo_mpi.base.files import read_json

_DIGITS_OF_SALT = 4


def private_folder() -> Path:
    return user_state_path("ppo_mpi")


def user_id() -> str:
    return _digest([os.path.expanduser("~"), str(private_folder())])[:16]


def remember(key: Any, content: dict[str, Any]) -> bool:
    """False if the folder cannot be written. Any number of processes may at once."""
    if recall(key) == content:
        return True
    try:
        descriptor, partial = tempfile.mkstemp(dir=_made(private_folder()))
        with open(descriptor, "w") as file:
            json.dump(content, file)
        os.replace(partial, private_folder() / _digest(key))
    except OSError:
        return False
    return True


def recall(key: Any) -> dict[str, Any]:
    return read_json(private_folder() / _digest(key))


def can_remember() -> bool:
    return remember("notes can be taken", {"yes": True})


def label_of(secret: Any) -> str:
    """The same for one user's equal secrets, and of no help to anyone who guesses at them."""
    salt = _salt(private_folder())
    return _digest(salt)[:_DIGITS_OF_SALT] + _digest([salt, secret])[:8]


def are_unequal(label: str, other: str) -> bool:
    """Whether their secrets are known to be. Labels from two private folders do not tell."""
    return label != other and label[:_DIGITS_OF_SALT] == other[:_DIGITS_OF_SALT]


@cache
def _salt(folder: Path) -> str:
    salt = os.urandom(16).hex()
    with suppress(OSError):
        with suppress(FileExistsError):  # a link is made whole or not at all, and only once
            os.symlink(salt, _made(folder) / "salt")
        return os.readlink(folder / "salt")
    return salt


def _made(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
