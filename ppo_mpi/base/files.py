"""A run's file names, users' text files, strict JSON, and files that are whole or absent."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, WriteError

CONFIG, GIVEN, SUMMARY = "config.toml", "given.json", "summary.json"
EPOCHS, METRICS, CHANGES, SAMPLES = (
    "epochs.jsonl",
    "metrics.jsonl",
    "changes.jsonl",
    "samples.jsonl",
)
POLICY, BEST_POLICY = "policy.safetensors", "best_policy.safetensors"
KEPT_BEST_POLICY = "best_policy_until_{}.safetensors"
RESTARTS, PROVENANCE, CALLS = "restarts.jsonl", "provenance.jsonl", "calls.jsonl"
# In the folder of a sweep's point that failed before it was a run: the options that it was given.
NOT_STARTED = "not_started.json"
FAILED_EPISODE = "failed_episode.safetensors"
CHECKPOINTS, CONTROL, MODEL = "checkpoints", "control", "model"
BEST_MODEL, TENSORBOARD = "best_model", "tensorboard"
FORMAT = 1

_ENCODER = json.JSONEncoder(allow_nan=False)
# UTF-16 and UTF-32 need their mark: without it, almost any short file can be read as one of them.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
# Almost any bytes can be read as these, so they count only for a file that has their NULs.
_UNMARKED = ["utf_16_le", "utf_16_be"]
# What UTF-8, and a word in another alphabet, look like when they are read as Windows-1252.
_GARBLED = re.compile(r"Ã[¡-¼]|â€|â‚¬|(?=[^\0-\x7f]{0,3}[À-ÿ])[^\0-\x7f\xa0«»“”„‘’…–—€¿¡]{5}")  # noqa: RUF001


def holds_run(path: Path) -> bool:
    # A config.toml alone may be the user's own file.
    if (path / CONFIG).is_file() and ((path / GIVEN).is_file() or (path / SUMMARY).is_file()):
        return True
    return any((path / CHECKPOINTS).glob("[0-9]*/arrays.safetensors"))


def kept_best_policies(run: Path) -> list[str]:
    """The names of the best policies that were picked on earlier evaluation tasks."""
    return sorted(path.name for path in run.glob(KEPT_BEST_POLICY.format("[0-9]*")))


def read_text(path: str | Path) -> str:
    """A user's file, with "\\n" line ends."""
    from charset_normalizer import from_bytes

    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encodings = _ENCODINGS + (_UNMARKED if data.count(0) > 1 else [])
    # With a threshold, or by the library's own ranking, odd but valid UTF-8 loses to Windows-1252.
    readings = from_bytes(
        data, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    )
    reading = min(
        readings,
        key=lambda it: ("\n" not in str(it), "\0" in str(it), it.encoding == "cp1252"),
        default=None,
    )
    if reading is None or (reading.encoding == "cp1252" and _GARBLED.search(str(reading))):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: its encoding cannot be told. Save the file as UTF-8."
        )
    text = str(reading).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: it holds a NUL. Remove that, or save the file as UTF-8."
        )
    if reading.encoding == "cp1252":
        log.warning(f"{path} is read as Windows-1252. If it is not that, save it as UTF-8.")
    return text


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
