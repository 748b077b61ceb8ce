"""Hand a user's functions to Numba with all that they refer to, and take their fingerprint.

Numba freezes globals into the code, and its own cache notices a change to none of them.
"""

import builtins
import dis
import enum
import hashlib
import random
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.typing.templates import builtin_registry
from numba.extending import is_jitted

from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.compiled.native import njit

# Their versions name the cache folder.
_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names}
_PLAIN = type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum
_GENERATORS = np.random.RandomState, np.random.Generator, random.Random


class Functions:
    """Plain functions become compiled ones, and compiled ones gain checks of their indices."""

    def __init__(self) -> None:
        # Every name that the code reads, as a global or as an attribute.
        self.names: set[str] = set()
        # False once the code refers to something whose changes cannot be seen.
        self.can_be_cached = True
        self._digest = hashlib.sha256()
        self._made: dict[Any, Any] = {}

    def compiled(self, value: Any) -> Any:
        """What stands for `value` in compiled code."""
        function = value.py_func if is_jitted(value) else value
        if _is_from_library(function):
            self.note(getattr(function, "__module__", None), function.__name__)
        elif isinstance(function, FunctionType) and not _is_overloaded(function):
            return self._copy(function)
        else:
            self._note_constant(value)
        return value

    def note(self, *facts: Any) -> None:
        self._digest.update(repr(facts).encode())

    def finish(self) -> str:
        """The fingerprint. It joins each function's name, by which Numba links cached code."""
        fingerprint = self._digest.hexdigest()[:24]
        for made in self._made.values():
            made.py_func.__qualname__ = f"{made.py_func.__name__}_{fingerprint}"
        return fingerprint

    def _copy(self, function: FunctionType) -> Any:
        if function in self._made:
            self.note(list(self._made).index(function))
            return self._made[function]
        code = function.__code__
        # Under this module's name, which loading the cache can always import.
        scope: dict[str, Any] = {"__name__": __name__}
        cells = {name: CellType() for name in code.co_freevars}
        copy = FunctionType(code, scope, None, function.__defaults__, tuple(cells.values()))
        self._made[function] = made = njit(copy, boundscheck=True, no_cpython_wrapper=True)
        self._note_constant(function.__defaults__)
        given = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        free = {name: cell.cell_contents for name, cell in given.items()}
        closed: dict[str, Any] = {}
        for is_global, path, where in self._references(code):
            source, target = (function.__globals__, scope) if is_global else (free, closed)
            if path[0] in source:
                target[path[0]] = self._reached(
                    source[path[0]], path[1:], target.get(path[0]), where
                )
            elif is_global and not hasattr(builtins, path[0]):
                raise UsageError(f"{where} uses the name {path[0]!r}, which is not defined.")
        for name, cell in cells.items():
            cell.cell_contents = closed.get(name, free[name])
        return made

    def _reached(self, value: Any, path: list[str], stand_in: Any, where: str) -> Any:
        """A module or class of the user's is replaced by one that holds compiled members."""
        if _is_global_generator(value):
            raise UsageError(
                f"{where} draws from a global generator, so the run could be neither repeated nor "
                "resumed. Draw from the `rng` argument."
            )
        is_scope = isinstance(value, (ModuleType, type)) and not isinstance(value, enum.EnumMeta)
        if not (is_scope and path and hasattr(value, path[0])):
            return self.compiled(value)
        stand_in = stand_in or ModuleType(value.__name__)
        member = self._reached(
            getattr(value, path[0]), path[1:], vars(stand_in).get(path[0]), where
        )
        if _is_from_library(value):
            return value
        setattr(stand_in, path[0], member)
        return stand_in

    def _references(self, code: CodeType) -> Iterator[tuple[bool, list[str], str]]:
        """Whether it is a global, the name with its attributes, and the place in the source."""
        self.names.update(code.co_names)
        self.note(code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._references(constant)
            else:
                self.note(constant)
        found, path = [], None
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                path, line = [step.argval], step.positions and step.positions.lineno
                found.append((step.opname == "LOAD_GLOBAL", path, f"{code.co_filename}:{line}"))
            elif path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = None
        yield from found

    def _note_constant(self, value: Any) -> None:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.note(value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
            # Numba copies only such arrays into the code, and refers to others by their address.
            self.can_be_cached &= value.nbytes <= 10**6 and value.flags.forc
        elif isinstance(value, tuple):
            self.note(len(value), getattr(value, "_fields", None))
            for item in value:
                self._note_constant(item)
        elif isinstance(value, enum.EnumMeta):
            self.note(list(value))
        elif isinstance(value, _PLAIN):
            self.note(type(value), value.tobytes() if isinstance(value, np.generic) else value)
        else:
            self.can_be_cached = False


def _is_from_library(value: Any) -> bool:
    if type(value) is np.ufunc:
        return getattr(np, value.__name__, None) is value
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    module = getattr(value, "__module__", None) or ""
    is_public = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value
    return is_public and module.partition(".")[0] in _LIBRARIES


def _is_overloaded(function: FunctionType) -> bool:
    """Then what Numba compiles is not this function's code."""
    return any(known is function for known, _ in builtin_registry.globals)


def _is_global_generator(value: Any) -> bool:
    return isinstance(getattr(value, "__self__", value), _GENERATORS)
