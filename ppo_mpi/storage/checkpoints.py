"""Checkpoints: folders of state.json and arrays.safetensors, numbered in the order written."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ppo_mpi.errors import UsageError
from ppo_mpi.storage.encoding import Arrays, decode, encode
from ppo_mpi.storage.files import FORMAT, check_format, read_json, sync_path, write_whole
from ppo_mpi.storage.names import CHECKPOINTS

_STATE, _ARRAYS = "state.json", "arrays.safetensors"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def write_checkpoint(run: Path, state: dict[str, Any], keep: int) -> Path:
    """The folder gets its name only when it is whole and synced; older ones go after that."""
    partial = run / CHECKPOINTS / ".partial"
    numbers = [path.name.partition(".")[0] for path in (run / CHECKPOINTS).glob("*")]
    path = (
        run / CHECKPOINTS / f"{1 + max((int(n) for n in numbers if n.isdecimal()), default=0):06d}"
    )
    arrays: Arrays = {}
    tree = encode(state, arrays)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        try:
            save_file(arrays, partial / _ARRAYS)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        sync_path(partial / _ARRAYS)
        content = {"format": FORMAT, "sha256": _checksum(tree, partial / _ARRAYS), "state": tree}
        write_whole(partial / _STATE, json.dumps(content, allow_nan=False).encode())
        shutil.copymode(partial / _STATE, partial / _ARRAYS)
        partial.rename(path)
        sync_path(path.parent)
        for old in list_checkpoints(run)[:-keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
            shutil.rmtree(old.rename(partial))
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return path


def read_latest(run: Path, warn: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint; None if the run has not written any."""
    checkpoints = list_checkpoints(run)
    for path in reversed(checkpoints):
        content = read_json(path / _STATE)
        check_format(content.get("format"), path)
        try:
            whole = content["sha256"] == _checksum(content["state"], path / _ARRAYS)
            if whole and content["format"] in range(1, FORMAT + 1):
                return path, decode(content["state"], load_file(path / _ARRAYS))
        except PermissionError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
        except (OSError, KeyError):
            pass
        warn(f"The checkpoint {path} is damaged: it fails its checksum. Trying the one before it.")
    if checkpoints:
        raise UsageError(
            f"Every checkpoint in {run / CHECKPOINTS} is damaged. Restore one from a backup, "
            f"or start a new run from its policy with --warm-start."
        )
    return None


def set_aside_later(run: Path, used: Path) -> None:
    """Damaged checkpoints are kept for inspection, under names that no longer count."""
    for path in list_checkpoints(run):
        if int(path.name) > int(used.name):
            path.rename(path.with_suffix(".damaged"))


def _checksum(tree: Any, arrays: Path) -> str:
    with arrays.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(tree).encode())
    return digest.hexdigest()
