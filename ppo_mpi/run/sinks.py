"""Where rows go beside the logs: TensorBoard, Weights & Biases, MLflow and the user's sinks."""

import fcntl
import heapq
import inspect
import os
import re
import struct
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Protocol

import google_crc32c

from ppo_mpi.base.files import EPOCHS, METRICS, SUMMARY, read_json, read_rows, write_json
from ppo_mpi.base.messages import log
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import UsageError, did_you_mean, import_extra

# The numbers of fields in TensorBoard's Event message.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_FLOAT32_MAX = 3.4e38
_PROJECT = "ppo_mpi"
_SECONDS_BETWEEN_SENDS = 1.0
_ROWS_A_SEND = 200
# As a run ends, it waits this long for a tracker that makes no progress.
_PATIENCE_SECONDS = 60.0


class Sink(Protocol):
    """Made on rank 0 by `factory(folder, options)`."""

    def write(self, kind: str, row: dict[str, Any]) -> None:
        """`kind` is "epoch" or "metrics", and `row` is the row of that log."""

    def close(self) -> None: ...


class Sinks:
    """A tracker that fails is dropped with a warning: it must not cost the run."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._factories = [_checked(factory) for factory in config.sinks]
        if any(self._factories.count(tracker) > 1 for tracker in TRACKERS.values()):
            raise UsageError("sinks names a tracker twice. Keep one.")
        self._open: list[Sink] = []

    def open(self, folder: Path, env_steps: int) -> None:
        self._open = [TensorBoardSink(folder, env_steps)] if self._config.tensorboard else []
        for factory in self._factories:
            try:
                sink = factory(folder, storable(self._config))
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


def _checked(named: Named) -> Callable[..., Any]:
    if isinstance(named, str) and named.isidentifier():
        if not (tracker := TRACKERS.get(named.lower())):
            raise UsageError(
                f"Unknown sink {named!r}.{did_you_mean(named, TRACKERS)} Give "
                f"{', '.join(TRACKERS)} or module:factory. TensorBoard needs no sink."
            )
        import_extra(tracker.library, tracker.library, f"sinks={named}")
        return tracker
    factory = load_named(named, "sinks")
    try:
        with suppress(ValueError):  # some built-in callables have no signature
            inspect.signature(factory).bind("folder", "options")
    except TypeError as error:
        raise UsageError(
            f"sinks={name_of(named)} cannot be called as factory(folder, options): {error}. "
            "Give it those two parameters."
        ) from None
    return factory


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


class Tracker(IterationSink):
    """One run of a tracker for all the jobs of a folder, where its environment variables say.

    Only a thread of its own calls the library, so that a slow server never holds up training.
    """

    library: ClassVar[str]

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        super().__init__()
        self._folder, self._options = folder, options
        self._record = folder / f"{self.library}.json"
        known = read_json(self._record)
        self._id: str | None = known.get("id")
        self._sent_steps: float = known.get("env_steps", 0)
        self._waiting: deque[dict[str, float]] = deque()
        self._closing = threading.Event()
        self._error: BaseException | None = None
        self.catch_up(folder)
        self._thread = threading.Thread(target=self._work, name=self.library, daemon=True)
        self._thread.start()

    def write_figures(self, figures: dict[str, float]) -> None:
        if self._error:
            raise self._error
        if figures["env_steps"] > self._sent_steps:  # a resume after a crash repeats rows
            self._waiting.append(figures)

    def close(self) -> None:
        self._closing.set()
        before = None
        while self._thread.is_alive() and before != self._sent_steps:
            before = self._sent_steps
            self._thread.join(_PATIENCE_SECONDS)
        if self._error or self._thread.is_alive():
            raise self._error or TimeoutError(f"no answer in {_PATIENCE_SECONDS:g} s")

    def _work(self) -> None:
        try:
            if (found := self._open(self._id)) != self._id:
                self._id = found
                self._remember()
            while not self._closing.wait(_SECONDS_BETWEEN_SENDS):
                self._send_waiting()
            self._send_waiting()
            self._finish(read_json(self._folder / SUMMARY).get("status", "failed"))
        except BaseException as error:
            self._error = error

    def _send_waiting(self) -> None:
        while self._waiting:
            rows = [self._waiting.popleft() for _ in range(min(len(self._waiting), _ROWS_A_SEND))]
            self._send(rows)
            self._sent_steps = rows[-1]["env_steps"]
            self._remember()

    def _remember(self) -> None:
        write_json(self._record, {"id": self._id, "env_steps": self._sent_steps}, sync=False)

    def _open(self, run_id: str | None) -> str:
        """Go on with the tracker's run, or start one. Returns its id."""
        raise NotImplementedError

    def _send(self, rows: list[dict[str, float]]) -> None:
        raise NotImplementedError

    def _finish(self, status: str) -> None:
        raise NotImplementedError


class Wandb(Tracker):
    library = "wandb"

    def _open(self, run_id: str | None) -> str:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            id=run_id or uuid.uuid4().hex[:16],
            resume="allow",
            dir=os.environ.get("WANDB_DIR", self._folder),
            config=self._options,
            # A run that the user's own code has open stays as it is, and so does the terminal.
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=self._options["quiet"]),
        )
        return self._run.id

    def _send(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            self._run.log(row, step=int(row["env_steps"]), commit=True)

    def _finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class Mlflow(Tracker):
    library = "mlflow"

    def _open(self, run_id: str | None) -> str:
        import mlflow
        from mlflow.entities import Param

        # The runs of a sweep would all create a new database's tables at once, and spoil them.
        with _one_at_a_time(self._folder.parent):
            client = self._client = mlflow.MlflowClient()
        if run_id:
            client.update_run(run_id, status="RUNNING")
            return run_id
        run_id = client.create_run(self._experiment(), run_name=self._folder.name).info.run_id
        client.log_batch(run_id, params=[Param(k, str(v)[:500]) for k, v in self._options.items()])
        return run_id

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # it exists, perhaps since another run of a sweep made it just now
            if not (found := self._client.get_experiment_by_name(name)):
                raise
            return found.experiment_id

    def _send(self, rows: list[dict[str, float]]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [
            Metric(re.sub(r"[^\w\- ]", "_", name), float(value), now, int(row["env_steps"]))
            for row in rows
            for name, value in row.items()
        ]
        self._client.log_batch(str(self._id), metrics)

    def _finish(self, status: str) -> None:
        ending = {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED")
        self._client.set_terminated(str(self._id), ending)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    with ExitStack() as undo:
        with suppress(OSError):  # not every file system has locks
            undo.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


TRACKERS = {tracker.library: tracker for tracker in (Wandb, Mlflow)}
