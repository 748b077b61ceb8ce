"""Compile the rollout loop around one environment's functions, or load it from the cache."""

import builtins
import dis
import enum
import hashlib
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from gymnasium.spaces import Discrete
from numba import types
from numba.core.typing.templates import builtin_registry
from numba.extending import is_jitted

from ppo_mpi.base import generators
from ppo_mpi.errors import UsageError
from ppo_mpi.kernels.compiler import CodeFile, cache_folder
from ppo_mpi.tasks.compiled import kernel, marks
from ppo_mpi.tasks.compiled.env import NOT_COMPILED, CompiledEnv, params_class
from ppo_mpi.tasks.compiled.watch import Watch

_SOURCES = [Path(__file__).with_stem(name) for name in ("env", "jit", "kernel", "marks")]
_OWN = "advance", "observe", "start", "legal"
_LOADED: dict[str, Any] = {}
_PLACE = re.compile(r'(?:File "|Raised from )(.+?)(?:", line | \()(\d+)')
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Their versions name the cache folder.
_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names}
_PLAIN = type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum
_SHAPING = "fastmath", "error_model", "parallel"


class CompiledLoop:
    """`kernel.play` for environments like `env`."""

    def __init__(self, env: CompiledEnv, squashes: bool) -> None:
        self._env, self.functions = env, Functions()
        own = {name: getattr(env, name) for name in _OWN if getattr(env, name)}
        for name in _OWN:
            self.functions.watch.add_attribute(env, name)
        for name in NOT_COMPILED:
            self.functions.watch.add_attribute(type(env), name)
        # Only the user's code can loop for ever.
        self.may_hang = not all(f.__module__.startswith(__package__) for f in own.values())
        own |= {"clear": env._clear, "settle": env._settle}
        self._compiled = {name: self.functions.compiled(f) for name, f in own.items()}
        self._viewed = [name for name in env._arrays() if name in self.functions.names]
        observation, action = env.observation_space, env.action_space
        is_int = isinstance(action, Discrete)
        self._seen = np.zeros(observation.shape or 1, observation.dtype)
        self._chosen = np.zeros(action.shape or 1, np.int64 if is_int else action.dtype)
        self.buffers = self._seen, self._seen.ravel(), self._chosen, self._chosen.ravel()
        self._constants = {
            "ACTION_IS_INT": is_int,
            "HAS_MASK": bool(env.legal),
            "HAS_INFO": bool(env.info_names),
            "SQUASHES": squashes,
        }

    def row(self, env: CompiledEnv) -> list[int]:
        """The environment's addresses."""
        arrays = self._views(env)
        if _layout(arrays) != _layout(self._views(self._env)):
            raise UsageError(f"The states of {env._name} differ in size. Give all the same one.")
        addresses = [array.ctypes.data for array in (env._elapsed, *arrays.values())]
        return kernel.generator_words(env.np_random) + addresses

    def compile(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        """For arguments of these types, the last of which are `buffers`."""
        env, functions, views = self._env, self.functions, self._views(self._env)
        signature = tuple(map(numba.typeof, arguments))
        functions.note(self._constants, list(env.params), _layout(views), signature)
        self.name = name = f"play_{functions.finish()}"
        if functions.can_be_cached and name in _LOADED:
            return _LOADED[name]
        state, elapsed = kernel.type_of_views(views), {"elapsed": env._elapsed}
        scope = vars(kernel) | self._compiled | self._constants
        scope["Params"] = params_class(tuple(env.params))
        scope["state_at"] = kernel.viewer(views, state, kernel.STATE)
        scope["elapsed_at"] = kernel.viewer(elapsed, types.int64[::1], kernel.ELAPSED)
        play = FunctionType(kernel.play.__code__, scope)
        play.__qualname__ = name
        compiled = kernel.njit(play, nogil=True)
        try:
            if functions.can_be_cached:
                CodeFile(cache_folder(_SOURCES), name, not self.may_hang).compile(
                    compiled, signature
                )
            compiled.compile(signature)
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            raise self._explained(state, error) from None
        compiled.disable_compile()
        if functions.can_be_cached:
            _LOADED[name] = compiled
        return compiled

    def _views(self, env: CompiledEnv) -> dict[str, np.ndarray]:
        arrays = env._arrays()
        if "state" in arrays:
            return arrays
        return env.state.inner | {name: arrays[name] for name in self._viewed}

    def _explained(self, state: Any, error: Exception) -> UsageError:
        """Compiled alone, the function at fault gives an error that is about the user's code."""
        env, params = self._env, numba.typeof(self._env._values())
        action = types.int64 if self._constants["ACTION_IS_INT"] else numba.typeof(self._chosen)
        info = [types.float64[::1]] if env.info_names else []
        arguments = {
            "start": (state, params, kernel.STREAM),
            "advance": (state, action, params, kernel.STREAM, *info),
            "observe": (state, params, numba.typeof(self._seen)),
            "legal": (state, params, types.boolean[::1]),
        }
        for name in filter(self._compiled.get, arguments):
            try:
                self._compiled[name].compile(arguments[name])
            except Exception as own:
                return _typing_error(env, name, own)
        outcome = self._compiled["advance"].overloads[arguments["advance"]].signature.return_type
        is_pair = isinstance(outcome, types.BaseTuple) and len(outcome) == 2
        if not (is_pair and all(isinstance(t, (types.Number, types.Boolean)) for t in outcome)):
            return env._wrong_outcome(str(outcome))
        return _typing_error(env, "advance", error)


def _layout(arrays: dict[str, np.ndarray]) -> list[Any]:
    return [(name, array.shape, array.strides, array.dtype) for name, array in arrays.items()]


def _typing_error(env: CompiledEnv, name: str, error: Exception) -> UsageError:
    text, code = _COLOUR.sub("", str(error)), getattr(env, name).__code__
    inner = str(Path(numba.__file__).parent), str(Path(__file__).parent)
    places = [(Path(file).resolve(), int(line)) for file, line in _PLACE.findall(text)]
    own = (place for place in places if not str(place[0]).startswith(inner))
    file, line = next(own, (Path(code.co_filename), code.co_firstlineno))
    lines = [line.strip() for line in text.splitlines()]
    said = [line for line in lines if line and not line.startswith("Failed in nopython")]
    reason = " ".join(said[: 2 if said[0].endswith(":") else 1])
    return UsageError(
        f"Numba cannot compile {env._name}.{name}, at {file}, line {line}:\n"
        f"    {linecache.getline(str(file), line).strip()}\n{reason}\n"
        "Keep to numbers, NumPy arrays and functions of them. Or run it with --vector sync."
    )


class Functions:
    """Hands a user's functions to Numba with all that they refer to, and takes their fingerprint.

    Numba freezes globals into the code, and its own cache notices a change to none of them. Plain
    functions become compiled ones, and compiled ones gain checks of their indices.
    """

    def __init__(self) -> None:
        # Every name that the code reads, as a global or as an attribute.
        self.names: set[str] = set()
        # False once the code refers to something whose changes cannot be seen.
        self.can_be_cached = True
        self.watch = Watch()
        # How many words of cases the code can mark.
        self.words = 0
        self._digest = hashlib.sha256()
        self._made: dict[Any, Any] = {}

    def compiled(self, value: Any) -> Any:
        """What stands for `value` in compiled code."""
        function = value.py_func if is_jitted(value) and _has_no_options(value) else value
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
        scope: dict[str, Any] = {"__name__": __name__, marks.FIRST_WORD: self.words}
        self.words += _length(code) // 32 + 1  # an instruction has 2 bytes, and up to 4 cases
        self.watch.add_attribute(function, "__code__")
        cells = {name: CellType() for name in code.co_freevars}
        copy = FunctionType(code, scope, None, function.__defaults__, tuple(cells.values()))
        self._made[function] = made = kernel.njit(
            copy, boundscheck=True, no_cpython_wrapper=True, pipeline_class=marks.MarkingCompiler
        )
        self._note_constant(function.__defaults__)
        given = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        free = {name: cell.cell_contents for name, cell in given.items()}
        for name, cell in given.items():
            self.watch.add(name, partial(getattr, cell, "cell_contents"))
        closed: dict[str, Any] = {}
        for is_global, path, where in self._references(code):
            source, target = (function.__globals__, scope) if is_global else (free, closed)
            if path[0] in source:
                self.watch.add(path[0], partial(source.get, path[0]))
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
        self.watch.add_attribute(value, path[0])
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
            if value.nbytes <= 10**6:
                self.watch.add("an array", value.tobytes)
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


def _length(code: CodeType) -> int:
    return len(code.co_code) + sum(_length(c) for c in code.co_consts if isinstance(c, CodeType))


def _has_no_options(jitted: Any) -> bool:
    """A signature, `locals`, `fastmath` or `error_model` shapes the result, so Numba keeps it."""
    options = {name for name, value in jitted.targetoptions.items() if value}
    return jitted._can_compile and not jitted.locals and options.isdisjoint(_SHAPING)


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
    return isinstance(getattr(value, "__self__", value), generators.KINDS)
