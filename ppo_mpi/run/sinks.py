"""Where rows go beside the logs: what a sink is, and TensorBoard's."""

import heapq
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import google_crc32c

from ppo_mpi.base.files import EPOCHS, METRICS, TENSORBOARD, read_rows
from ppo_mpi.base.messages import log
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config

# The numbers of fields in TensorBoard's Event message.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_FLOAT32_MAX = 3.4e38


class Sink(Protocol):
    """Made on rank 0 by `factory(folder, options)`."""

    def write(self, kind: str, row: dict[str, Any]) -> None:
        """`kind` is "epoch" or "metrics", and `row` is the row of that log."""

    def close(self) -> None: ...


class Sinks:
    """A tracker that fails is dropped with a warning: it must not cost the run."""

    def __init__(self, factories: list[Callable[..., Any]]) -> None:
        self._factories = factories
        self._open: list[Sink] = []

    def open(self, folder: Path, config: Config, env_steps: int) -> None:
        self._open = [TensorBoardSink(folder, env_steps)] if config.tensorboard else []
        for factory in self._factories:
            try:
                sink = factory(folder, hidden(storable(config)))
                if not (hasattr(sink, "write") and hasattr(sink, "close")):
                    raise TypeError("it must return an object with write and close methods")
                self._open.append(sink)
            except Exception as error:
                _warn_dropped(name_of(factory), error)

    def write(self, kind: str, row: dict[str, Any]) -> None:
        for sink in self._open:
            try:
                sink.write(kind, dict(row))
            except Exception as error:
                self._open = [other for other in self._open if other is not sink]
                _warn_dropped(type(sink).__name__, error)
                with suppress(Exception):
                    sink.close()

    def close(self) -> None:
        while self._open:
            sink = self._open.pop()
            try:
                sink.close()
            except Exception as error:
                _warn_dropped(type(sink).__name__, error)


def _warn_dropped(name: str, error: Exception) -> None:
    log.warning(f"The sink {name} failed, and is dropped: {error!r}")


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
        epochs = (("epoch", row) for row, _ in read_rows(folder / EPOCHS))
        metrics = (("metrics", row) for row, _ in read_rows(folder / METRICS))
        for kind, row in heapq.merge(epochs, metrics, key=lambda item: item[1]["iteration"]):
            self.write(kind, row)


class TensorBoardSink(IterationSink):
    """One event an iteration, by env step.

    The few protobuf fields are written by hand: TensorBoard's own writer would add a tenth of a
    second to every start, and takes ten times as long over a row.
    """

    def __init__(self, folder: Path, env_steps: int) -> None:
        super().__init__()
        (folder / TENSORBOARD).mkdir(exist_ok=True)
        is_first = not any((folder / TENSORBOARD).glob("*tfevents*"))
        name = f"events.out.tfevents.{time.time():.6f}.ppo_mpi"
        self._file = (folder / TENSORBOARD / name).open("ab")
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
