"""Checkpoints: folders of state.json and arrays.safetensors, numbered in the order written."""

import hashlib
import itertools
import json
import shutil
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open

from ppo_mpi.base.bundles import Layout, file_content, layout_of
from ppo_mpi.base.encoding import Arrays, decode, encode
from ppo_mpi.base.files import (
    CHECKPOINTS,
    FORMAT,
    check_format,
    read_json,
    sync_path,
    write_whole,
    writing,
)
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError

_STATE, _ARRAYS, _PARTIAL = "state.json", "arrays.safetensors", ".partial"


class Outline(NamedTuple):
    """Some shards' states without their arrays, which can be large and so travel apart."""

    trees: list[Any]
    layout: Layout


class StoredShards:
    """A checkpoint's shards, whose arrays stay on disk until they are asked for.

    The file is held open, since a live run that is being copied may remove it within a second.
    """

    def __init__(self, path: Path, trees: list[Any]) -> None:
        self._file, self._trees = safe_open(path / _ARRAYS, "np"), trees

    def __len__(self) -> int:
        return len(self._trees)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._file.get_tensor(name))

    def read(self, shards: range) -> list[Any]:
        return list(decode(self._trees[shards.start : shards.stop], self))


def split_shards(shards: range, states: list[Any]) -> tuple[Outline, Arrays]:
    trees: list[Any] = []
    arrays: Arrays = {}
    for shard, state in zip(shards, states, strict=True):
        own: Arrays = {}
        trees.append(encode(state, own, f"{shard}."))
        arrays |= own
    return Outline(trees, layout_of(arrays)), arrays


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def write_checkpoint(
    run: Path, state: dict[str, Any], outlines: list[Outline], parts: Iterable[Arrays]
) -> Path:
    """The folder gets its name only when it is whole and synced.

    `parts` yields the arrays of each outline in turn, and only one part is held at a time.
    """
    arrays: Arrays = {}
    tree = encode(state, arrays) | {"shards": [t for outline in outlines for t in outline.trees]}
    layout = layout_of(arrays) | {k: v for outline in outlines for k, v in outline.layout.items()}
    partial, digest = run / CHECKPOINTS / f"{_PARTIAL}-{uuid.uuid4().hex}", hashlib.sha256()
    try:
        with writing(partial.parent):
            partial.parent.mkdir(exist_ok=True)
            partial.mkdir()
            with (partial / _ARRAYS).open("wb") as file:
                for piece in file_content(layout, itertools.chain([arrays], parts)):
                    file.write(piece)
                    digest.update(piece)
                    del piece  # it keeps its part alive
            sync_path(partial / _ARRAYS)
            content = {"format": FORMAT, "sha256": _checksum(tree, digest), "state": tree}
            write_whole(partial / _STATE, json.dumps(content, allow_nan=False).encode())
            return _take_place(partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_old(run: Path, keep: int, first_to_go: Collection[str]) -> set[str]:
    """Leave `keep` checkpoints, the newest among them. Those named go before any older one."""
    earlier = sorted(list_checkpoints(run)[:-1], key=lambda path: path.name not in first_to_go)
    removed = earlier[: max(0, len(earlier) + 1 - keep)]
    with writing(run / CHECKPOINTS):
        for path in removed:
            # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
            shutil.rmtree(path.rename(path.with_name(f"{_PARTIAL}-{path.name}")))
    return {path.name for path in removed}


def tidy(run: Path, used: Path | None) -> None:
    """Before a job goes on from `used`. Later ones are damaged, and are kept for inspection."""
    for path in (run / CHECKPOINTS).glob(f"{_PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)
    for path in list_checkpoints(run):
        if used and int(path.name) > int(used.name):
            path.rename(path.with_suffix(".damaged"))


def read_latest(run: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint; None if the run has not written any."""
    checkpoints = list_checkpoints(run)
    for path in reversed(checkpoints):
        content = read_json(path / _STATE)
        check_format(content.get("format"), path)
        try:
            with (path / _ARRAYS).open("rb") as file:
                checksum = _checksum(content["state"], hashlib.file_digest(file, "sha256"))
            if content["sha256"] == checksum and content["format"] in range(1, FORMAT + 1):
                shards = StoredShards(path, content["state"].pop("shards"))
                return path, decode(content["state"], shards) | {"shards": shards}
        except PermissionError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
        except (OSError, KeyError):
            if path not in list_checkpoints(run):  # a live run has replaced it
                return read_latest(run)
        log.warning(
            f"The checkpoint {path} is damaged: it fails its checksum. Trying the one before it."
        )
    if checkpoints:
        raise UsageError(
            f"Every checkpoint in {run / CHECKPOINTS} is damaged. Restore one from a backup, "
            f"or start a new run from its policy with --warm-start."
        )
    return None


def _take_place(partial: Path) -> Path:
    folder = partial.parent
    numbers = (path.name.partition(".")[0] for path in folder.iterdir())
    path = folder / f"{1 + max((int(n) for n in numbers if n.isdecimal()), default=0):06d}"
    partial.rename(path)
    sync_path(folder)
    return path


def _checksum(tree: Any, digest_of_arrays: Any) -> str:
    digest_of_arrays.update(json.dumps(tree).encode())
    return str(digest_of_arrays.hexdigest())
