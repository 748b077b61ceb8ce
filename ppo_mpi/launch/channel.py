"""Messages between a caller and one of its ranks, over a Unix socket."""

import io
import marshal
import pickle
import socket
import threading
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any

import cloudpickle


class Parcels:
    """Pickles by value what cannot be imported. Each side's Trainer stands for the other's."""

    def __init__(self, trainer: Any = None) -> None:
        self.trainer = trainer

    def pack(self, item: Any) -> bytes:
        pickler = _Pickler(file := io.BytesIO())
        kind, trainer = type(self.trainer), self.trainer
        pickler.persistent_id = lambda each: kind if trainer and each is trainer else None
        pickler.dump(item)
        return file.getvalue()

    def unpack(self, data: bytes) -> Any:
        unpickler: Any = _Unpickler(io.BytesIO(data))
        unpickler.persistent_load = self._own_trainer
        return unpickler.load()

    def _own_trainer(self, kind: Any) -> Any:
        if self.trainer is None:  # a rank initialises it once the options have arrived
            self.trainer = object.__new__(kind)
        return self.trainer


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


class _Unpickler(pickle.Unpickler):
    """Unlike its base, it takes attributes."""


class Channel:
    """A message is a kind and plain values. A user's objects travel inside it as parcels."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        self.connection = Connection(connected.detach())
        self._sending = threading.Lock()

    def send(self, kind: str, *content: Any) -> None:
        """To a side that has ended, nothing is sent: `receive` reports that."""
        with self._sending:
            try:
                self.connection.send((kind, content))
            except OSError:
                return

    def receive(self) -> tuple[str, tuple[Any, ...]]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return "closed", ()
