"""Send each row to the logs, the sinks and the screen, and keep the summary."""

import heapq
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

import google_crc32c

from ppo_mpi.base.files import (
    EPOCHS,
    FORMAT,
    METRICS,
    SUMMARY,
    finite_or_none,
    read_rows,
    write_json,
)
from ppo_mpi.base.messages import Console, LossTable, log
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import plan_values
from ppo_mpi.learn.state import RunState
from ppo_mpi.parallel.world import World
from ppo_mpi.run.folder import RunFolder

Row = dict[str, Any]
_SECONDS_BETWEEN_SUMMARIES = 1.0
# Learning is all that is left over, so it includes logging, callbacks and checkpoints.
_TIMES = "time_env", "time_act", "time_learn", "time_wait"
# The numbers of fields in TensorBoard's Event message.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_FLOAT32_MAX = 3.4e38


class Logs:
    """Every rank has one, and the same summary. Only rank 0's has a folder and open sinks."""

    def __init__(
        self,
        state: RunState,
        world: World,
        console: Console,
        folder: RunFolder | None,
        sinks: "Sinks",
        facts: Row,
    ) -> None:
        self._state, self._world, self._console = state, world, console
        self._folder, self._sinks = folder, sinks
        self._table = LossTable(log.info) if state.plan.verbose else None
        self.facts: Row = {"format": FORMAT, "status": "running"} | facts
        self._next_summary = 0.0
        self._origin = perf_counter() - state.metrics.get("seconds", 0.0)
        self._lap, self._waited = perf_counter(), world.pulse.seconds_waited
        # Of this iteration's rollout.
        self.seconds_collecting = self.seconds_in_env = 0.0

    @property
    def summary(self) -> Row:
        state = self._state
        counters = {name: getattr(state, name) for name in ("iteration", "env_steps", "grad_steps")}
        plan = {"plan": plan_values(state.plan)}
        return self.facts | counters | state.metrics | self.facts | plan

    def end_epoch(self, row: Row) -> Row:
        row = self._log(EPOCHS, "epoch", row)
        if self._table:
            self._table.print_row(row)
        return row

    def end_iteration(self, row: Row, logged: Row, others: list[tuple[str, Row]]) -> Row:
        """Collective. Adds the clock's columns, and those that any rank's user has `logged`."""
        state, world = self._state, self._world
        (seconds, lap, times), logged = world.reduce((self._read_clock(), logged), _merged)
        row |= {
            "seconds": round(seconds, 6),
            "steps_per_second": round((state.env_steps - state.env_steps_before_rollout) / lap, 3),
            **{name: round(t / world.size, 6) for name, t in zip(_TIMES, times, strict=True)},
        }
        for name in sorted(row.keys() & logged.keys()):
            log.warning(f"log({name}=...) is dropped: the run logs {name} itself.")
        row |= {name: value for name, value in logged.items() if name not in row}
        state.metrics = self._log(METRICS, "metrics", row)
        if self._folder:
            for name, other in others:
                self._folder.append(name, finite_or_none(other))
            # The size in force: a short last rollout may end in a minibatch of any size.
            shown = state.metrics | {"batch_size": state.plan.batch_size}
            self._console.progress(shown, state.plan.total_steps)
            if time.monotonic() >= self._next_summary:
                self.write_summary()
        return row

    def write_summary(self, sync: bool = False, **facts: Any) -> None:
        self.facts |= facts
        if self._folder:
            self._next_summary = time.monotonic() + _SECONDS_BETWEEN_SUMMARIES
            path = self._folder.path / SUMMARY
            self.facts["out"] = str(self._folder.out)
            write_json(path, self.summary, sync)

    def _log(self, name: str, kind: str, row: Row) -> Row:
        row = finite_or_none(row)
        if self._folder:
            self._folder.append(name, row)
            self._sinks.write(kind, row)
        return row

    def _read_clock(self) -> tuple[float, float, tuple[float, ...]]:
        """Seconds in the run and in this iteration, and the latter's parts, as in _TIMES."""
        now, waited = perf_counter(), self._world.pulse.seconds_waited
        seconds, waiting = now - self._lap, waited - self._waited
        self._lap, self._waited = now, waited
        collecting, in_env = self.seconds_collecting, self.seconds_in_env
        parts = in_env, collecting - in_env, seconds - collecting - waiting, waiting
        return now - self._origin, seconds, parts


def _merged(ranks: list[Any]) -> Any:
    """The lowest rank gives the clock, and the value of a name that several log. Times add up."""
    laps, logs = zip(*ranks, strict=True)
    logged: dict[str, Any] = {}
    for values in logs:
        logged |= values | logged
    return (*laps[0][:2], tuple(map(sum, zip(*(lap[2] for lap in laps), strict=True)))), logged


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
                sink = factory(folder, storable(config))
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
