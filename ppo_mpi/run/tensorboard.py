"""TensorBoard event files.

The few protobuf fields are written by hand: TensorBoard's own writer takes seconds to import, and
longer over a row of scalars than a small run takes over an iteration.
"""

import heapq
import struct
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c

from ppo_mpi.base.files import EPOCHS, METRICS, read_rows

_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_FLOAT32_MAX = 3.4e38


class IterationSink:
    """What a tracker gets of an iteration: its metrics, and the losses of its last epoch."""

    def __init__(self) -> None:
        self._epochs: dict[str, Any] = {}

    def write(self, kind: str, row: dict[str, Any]) -> None:
        if kind == "epoch":
            self._epochs |= row
            return
        row, self._epochs = self._epochs | row, {}
        self.write_figures({k: v for k, v in row.items() if isinstance(v, (int, float))})

    def write_figures(self, figures: dict[str, float]) -> None:
        raise NotImplementedError

    def catch_up(self, folder: Path) -> None:
        """Write what the run has logged so far."""
        logs = _rows(folder / EPOCHS, "epoch"), _rows(folder / METRICS, "metrics")
        for kind, row in heapq.merge(*logs, key=lambda item: item[1]["iteration"]):
            self.write(kind, row)


def _rows(path: Path, kind: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((kind, row) for row, _ in read_rows(path))


class TensorBoardSink(IterationSink):
    """One event an iteration, by env step."""

    def __init__(self, folder: Path, env_steps: int) -> None:
        super().__init__()
        (folder / "tensorboard").mkdir(exist_ok=True)
        is_first = not any((folder / "tensorboard").iterdir())
        name = f"events.out.tfevents.{time.time():.6f}.ppo_mpi"
        self._file = (folder / "tensorboard" / name).open("ab")
        self._event(0, _field(_FILE_VERSION, b"brain.Event:2"))
        if is_first and env_steps:  # a copy of a run, or one that wrote no events until now
            self.catch_up(folder)
        # A start event hides what earlier files hold from this step on, which a resume repeats.
        self._event(env_steps + 1, _field(_SESSION_LOG, b"\x08\x01"))

    def write_figures(self, figures: dict[str, float]) -> None:
        values = [
            _scalar_prefix(name) + struct.pack("<f", value)
            for name, value in figures.items()
            if abs(value) < _FLOAT32_MAX
        ]
        self._event(int(figures["env_steps"]), _field(_SUMMARY, b"".join(values)))

    def close(self) -> None:
        self._file.close()

    def _event(self, step: int, content: bytes) -> None:
        event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))
        self._file.flush()


@lru_cache(maxsize=1024)
def _scalar_prefix(name: str) -> bytes:
    """A Summary.Value with this tag, up to the four bytes of its simple_value."""
    return _field(1, _field(1, name.encode(errors="replace")) + b"\x15" + bytes(4))[:-4]


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
