"""Strict JSON, and files that are either whole or absent."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppo_mpi.errors import UsageError, WriteError

FORMAT = 1
_ENCODER = json.JSONEncoder(allow_nan=False)


def check_format(found: Any, what: Any) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(
            f"{what} has format {found}, and this version of ppo_mpi reads up to format {FORMAT}. "
            "Upgrade ppo_mpi."
        )


def finite_or_none(row: dict[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def json_line(row: dict[str, Any]) -> bytes:
    return (_ENCODER.encode(row) + "\n").encode()


def write_json(path: Path, content: Any, sync: bool = True) -> None:
    write_whole(path, (json.dumps(content, allow_nan=False, indent=1) + "\n").encode(), sync)


def read_json(path: Path) -> dict[str, Any]:
    """An empty dict if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole row of a JSON Lines file, and the offset of its end. Torn lines are left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict):
                yield row, end


def write_whole(path: Path, data: bytes, sync: bool = True) -> None:
    with writing(path), replacing(path, sync) as partial:
        partial.write_bytes(data)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError.of(path, error) from None


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        if sync:
            sync_path(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
