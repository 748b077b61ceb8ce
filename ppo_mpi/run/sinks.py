"""The protocol for other trackers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from ppo_mpi.base.messages import log
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import UsageError, did_you_mean, import_extra
from ppo_mpi.run.tensorboard import TensorBoardSink
from ppo_mpi.run.trackers import TRACKERS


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
            with self._dropping(name_of(factory)):
                sink = factory(folder, storable(self._config))
                if not (hasattr(sink, "write") and hasattr(sink, "close")):
                    raise TypeError("it must return an object with write and close methods")
                self._open.append(sink)

    def write(self, kind: str, row: dict[str, Any]) -> None:
        for sink in self._open:
            try:
                sink.write(kind, dict(row))
            except Exception as error:
                self._open = [other for other in self._open if other is not sink]
                self._dropped(type(sink).__name__, error)
                with suppress(Exception):
                    sink.close()

    def close(self) -> None:
        while self._open:
            sink = self._open.pop()
            with self._dropping(type(sink).__name__):
                sink.close()

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._dropped(name, error)

    def _dropped(self, name: str, error: Exception) -> None:
        log.warning(f"The sink {name} failed, and is dropped: {error!r}")


def _checked(named: Named) -> Callable[..., Any]:
    if isinstance(named, str) and named.isidentifier():
        if not (tracker := TRACKERS.get(named.lower())):
            raise UsageError(
                f"Unknown sink {named!r}.{did_you_mean(named, TRACKERS)} Give "
                f"{', '.join(TRACKERS)} or module:factory. TensorBoard needs no sink."
            )
        import_extra(tracker.library, tracker.library, f"--sinks {named}")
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
