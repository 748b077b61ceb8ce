"""Strict JSON, and files that are either whole or absent."""

import codecs
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppo_mpi.errors import UsageError, WriteError

CONFIG, GIVEN, SUMMARY = "config.toml", "given.json", "summary.json"
EPOCHS, METRICS, CHANGES, SAMPLES = (
    "epochs.jsonl",
    "metrics.jsonl",
    "changes.jsonl",
    "samples.jsonl",
)
POLICY, BEST_POLICY = "policy.safetensors", "best_policy.safetensors"
RESTARTS = "restarts.jsonl"
FAILED_EPISODE = "failed_episode.safetensors"
CHECKPOINTS, CONTROL, MODEL = "checkpoints", "control", "model"
BEST_MODEL = "best_model"


def holds_run(path: Path) -> bool:
    # A config.toml alone may be the user's own file.
    if (path / CONFIG).is_file() and ((path / GIVEN).is_file() or (path / SUMMARY).is_file()):
        return True
    return any((path / CHECKPOINTS).glob("[0-9]*/arrays.safetensors"))


# UTF-32's marks come first, since one of them begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The file's text with "\\n" line ends, from UTF-8, UTF-16 or UTF-32."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and _looks_like_utf16(data):
        encoding = "utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _looks_like_utf16(data: bytes) -> bool:
    """Zero bytes abound, or stand beside every line end. A stray one in UTF-8 does neither."""
    beside_line_ends = max(data.count(b"\n\0"), data.count(b"\0\n"))
    return data.count(0) > len(data) / 4 or 1 < beside_line_ends == data.count(b"\n")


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
