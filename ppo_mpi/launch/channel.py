"""What passes between a caller and its ranks: messages, objects, and the caller's definitions."""

import importlib
import io
import linecache
import marshal
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from ppo_mpi.errors import Audience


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


class Interpreter(NamedTuple):
    """What a rank needs before it can unpickle anything of the user's."""

    path: list[str]
    argv: list[str]
    # The module that was run with -m, if one was, and the file of `__main__`, if it has one.
    module: str | None
    script: str | None
    # The text of a notebook's cells, which is in no file, for tracebacks.
    sources: dict[str, Any]
    types_flags: bool

    @classmethod
    def here(cls) -> "Interpreter":
        spec, script = (vars(sys.modules["__main__"]).get(key) for key in ("__spec__", "__file__"))
        path = [os.path.abspath(entry) for entry in sys.path]
        cells = {name: e for name, e in linecache.cache.items() if len(e) > 1 and e[1] is None}
        return cls(path, sys.argv, spec and spec.name, script, cells, Audience.types_flags)

    def adopt(self) -> None:
        sys.path[:] = self.path
        Audience.types_flags = self.types_flags
        linecache.cache.update(self.sources)
        # So that the provenance, and the advice after a failure, name the user's own program.
        sys.argv[:] = self.argv
        spec = ModuleSpec(self.module, None) if self.module else None
        vars(sys.modules["__main__"]).update(__spec__=spec, __file__=self.script)


class Definitions(NamedTuple):
    """Gymnasium ids that the caller registered, and objects that are named as `__main__:name`."""

    specs: list[Any]
    packages: list[str]
    main: dict[str, Any]

    @classmethod
    def here(cls, options: dict[str, Any], parcels: Parcels) -> "Definitions":
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        specs, packages, names = [], set(), list(_names_in_main(list(options.values())))
        for spec in list(registry.values()):  # packing one may import a module that adds more
            entry = spec.entry_point or spec.vector_entry_point
            module = entry if isinstance(entry, str) else getattr(entry, "__module__", "")
            package = module.replace(":", ".").partition(".")[0]
            own = list(_names_in_main([spec.entry_point, spec.vector_entry_point]))
            with suppress(Exception):  # one that cannot travel must not stop a run of another
                parcels.pack([spec, *(getattr(sys.modules["__main__"], name) for name in own)])
                specs.append(spec)
                names += own
                packages |= {package} & sys.modules.keys() - {"__main__"}
        main = vars(sys.modules["__main__"])
        return cls(specs, sorted(packages), {name: main[name] for name in names if name in main})

    def adopt(self) -> None:
        vars(sys.modules["__main__"]).update(self.main)
        for package in self.packages:  # first, or each would find its own ids taken, and warn
            with suppress(ImportError):
                importlib.import_module(package)
        for spec in self.specs:
            importlib.import_module("gymnasium").registry[spec.id] = spec


def _names_in_main(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _names_in_main(value)
        elif isinstance(value, str) and value.startswith("__main__:"):
            yield value.partition(":")[2].partition(".")[0].partition("(")[0]
