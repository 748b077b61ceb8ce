"""The protocol for other trackers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.naming import load_named, name_of
from ppo_mpi.options.files import storable


class Sink(Protocol):
    """Made on rank 0 by `factory(folder, options)`."""

    def write(self, kind: str, row: dict[str, Any]) -> None:
        """`kind` is "epoch" or "metrics", and `row` is the row of that log."""

    def close(self) -> None: ...


class Sinks:
    """A tracker that fails is dropped with a warning: it must not cost the run."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        self._factories = [load_named(factory, "sinks") for factory in config.sinks]
        self._open: list[Sink] = []

    def open(self, folder: Path, built_in: list[Sink]) -> None:
        self._open = built_in
        for factory in self._factories:
            sink = factory(folder, storable(self._config))
            if not (hasattr(sink, "write") and hasattr(sink, "close")):
                raise UsageError(
                    f"sinks={name_of(factory)} must return an object with write and close methods."
                )
            self._open.append(sink)

    def write(self, kind: str, row: dict[str, Any]) -> None:
        for sink in list(self._open):
            if not self._attempt(sink, "write", kind, dict(row)):
                self._open.remove(sink)
                self._attempt(sink, "close")

    def close(self) -> None:
        while self._open:
            self._attempt(self._open.pop(), "close")

    def _attempt(self, sink: Sink, method: str, *arguments: Any) -> bool:
        try:
            getattr(sink, method)(*arguments)
        except Exception as error:
            self._warn(f"The sink {type(sink).__name__} failed, and is dropped: {error!r}")
            return False
        return True
