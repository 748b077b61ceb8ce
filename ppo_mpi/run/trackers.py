"""What the `sinks` option can name: Weights & Biases, MLflow and the user's own."""

import fcntl
import os
import re
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

from ppo_mpi.base.files import SUMMARY, read_json, write_json
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.naming import check_signature, load_named
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import UsageError, did_you_mean, import_extra
from ppo_mpi.run.sinks import IterationSink

_PROJECT = "ppo_mpi"
_SECONDS_BETWEEN_SENDS = 1.0
_ROWS_A_SEND = 200
_LOCAL_STORE = re.compile(r"(?P<scheme>sqlite:///|file:(?://)?)?(?P<path>(?!databricks$)[^:]+)")
# As a run ends, it waits this long for a tracker that makes no progress.
_PATIENCE_SECONDS = 60.0


def sink_factories(config: Config) -> list[Callable[..., Any]]:
    factories = [_checked(named) for named in config.sinks]
    if any(factories.count(tracker) > 1 for tracker in TRACKERS.values()):
        raise UsageError("sinks names a tracker twice. Keep one.")
    return factories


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
    check_signature(factory, "sinks", "folder", "options")
    return factory


class Tracker(IterationSink):
    """One run of a tracker for all the jobs of a folder, where its environment variables say.

    Only a thread of its own calls the library, so that a slow server never holds up training.
    """

    library: ClassVar[str]

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        super().__init__()
        self._folder, self._options = folder, options
        self._record = folder / f"{self.library}.json"
        self._known: dict[str, Any] = {"id": None, "env_steps": 0} | read_json(self._record)
        self._waiting: deque[dict[str, float]] = deque()
        self._closing = threading.Event()
        self._error: BaseException | None = None
        self.catch_up(folder)
        self._thread = threading.Thread(target=self._work, name=self.library, daemon=True)
        self._thread.start()

    def write_figures(self, figures: dict[str, float]) -> None:
        if self._error:
            raise self._error
        self._waiting.append(figures)

    def close(self) -> None:
        self._closing.set()
        before = None
        while self._thread.is_alive() and before != self._known["env_steps"]:
            before = self._known["env_steps"]
            self._thread.join(_PATIENCE_SECONDS)
        if self._error or self._thread.is_alive():
            raise self._error or TimeoutError(f"no answer in {_PATIENCE_SECONDS:g} s")

    def _work(self) -> None:
        try:
            if (found := self._open(self._known["id"])) != self._known["id"]:
                self._known |= {"id": found, "env_steps": 0}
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
            # A resume catches up from the first row, and after a crash it repeats some.
            if rows := [row for row in rows if row["env_steps"] > self._known["env_steps"]]:
                self._send(rows)
                self._known["env_steps"] = rows[-1]["env_steps"]
                self._remember()

    def _remember(self) -> None:
        write_json(self._record, self._known, sync=False)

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
            settings=wandb.Settings(
                console="off",
                silent=self._options["quiet"],
                # The metadata hold the command line.
                **({"x_disable_meta": True} if hidden(sys.argv) != sys.argv else {}),
            ),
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
        from mlflow.exceptions import MlflowException

        # The runs of a sweep would all create a new database's tables at once, and spoil them.
        with _one_at_a_time(self._folder.parent):
            client = self._client = mlflow.MlflowClient(self._store())
        try:
            if run_id:
                client.update_run(run_id, status="RUNNING")
                return run_id
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        run_id = client.create_run(self._experiment(), run_name=self._folder.name).info.run_id
        client.log_batch(run_id, params=[Param(k, str(v)[:500]) for k, v in self._options.items()])
        return run_id

    def _store(self) -> str:
        """MLflow looks for a local store from the working folder, which a resume may not share."""
        import mlflow

        uri = mlflow.get_tracking_uri()
        if not (local := _LOCAL_STORE.fullmatch(uri)):
            return uri
        scheme, path = local["scheme"] or "", local["path"]
        last = _LOCAL_STORE.fullmatch(self._known.get("store", ""))
        is_chosen = mlflow.is_tracking_uri_set() and path.startswith("/")
        if last and not is_chosen and os.path.exists(unquote(last["path"])):
            return last[0]
        self._known["store"] = scheme + os.path.abspath(path)
        return self._known["store"]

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
        self._client.log_batch(self._known["id"], metrics)

    def _finish(self, status: str) -> None:
        ending = {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED")
        self._client.set_terminated(self._known["id"], ending)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    with ExitStack() as undo:
        with suppress(OSError):  # not every file system has locks
            undo.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


TRACKERS = {tracker.library: tracker for tracker in (Wandb, Mlflow)}
