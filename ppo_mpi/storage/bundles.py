"""One safetensors file that also carries a description: a policy, or a failed episode."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ppo_mpi.errors import UsageError
from ppo_mpi.storage.encoding import Arrays
from ppo_mpi.storage.files import FORMAT, check_format, write_whole
from ppo_mpi.storage.foreign import SB3_MODEL, kind_of_file

# One key only: safetensors writes several in a random order, and equal runs would differ.
_KEY = "ppo_mpi"


def write_bundle(path: Path, arrays: Arrays, description: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT} | description, allow_nan=False)
    contiguous = {name: array.copy(order="C") for name, array in arrays.items()}
    write_whole(path, save(contiguous, {_KEY: text}))


def read_bundle(path: Path, kind: str) -> tuple[Arrays, dict[str, Any]]:
    """`kind` is the key that the description must have."""
    try:
        with safe_open(path, "np") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        check_format(description["format"], path)
        description[kind]
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UsageError(
            f"Expected a ppo_mpi {kind} file, but {path} {_cause(path, error)}."
        ) from None
    return arrays, description


def _cause(path: Path, error: Exception) -> str:
    if not path.is_file():
        return "does not exist"
    if isinstance(error, KeyError):
        return "was not written as one: it is a safetensors file of another kind"
    if (found := kind_of_file(path)) == SB3_MODEL:
        return f"is {found}. Start a run from it with --warm-start, and use that run"
    return f"is {found}" if found else f"is damaged ({error})"
