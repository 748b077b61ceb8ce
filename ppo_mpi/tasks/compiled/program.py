"""Compile the rollout loop around one environment's functions, or load it from the cache."""

import linecache
import re
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from types import FunctionType
from typing import Any

import numba
import numpy as np
from gymnasium.spaces import Discrete
from numba import types

from ppo_mpi.errors import UsageError
from ppo_mpi.kernels.cache import cache_folder, caching_in
from ppo_mpi.tasks.compiled import kernel, native
from ppo_mpi.tasks.compiled.env import CompiledEnv, params_class
from ppo_mpi.tasks.compiled.functions import Functions

_SOURCES = [
    Path(__file__).with_name(f"{n}.py") for n in ("functions", "kernel", "native", "program")
]
_LOADED: dict[str, Any] = {}
_PLACE = re.compile(r'(?:File "|Raised from )(.+?)(?:", line | \()(\d+)')
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Program:
    """`kernel.play` for environments like `env`."""

    def __init__(self, env: CompiledEnv, squashes: bool) -> None:
        self._env, self._functions = env, Functions()
        own = {name: getattr(env, name) for name in kernel.RUNNING if getattr(env, name)}
        # Only the user's code can loop for ever.
        self._may_hang = not all(f.__module__.startswith(__package__) for f in own.values())
        own |= {"clear": env._clear, "settle": env._settle}
        self._compiled = {name: self._functions.compiled(f) for name, f in own.items()}
        self._viewed = [name for name in env._arrays() if name in self._functions.names]
        observation, action = env.observation_space, env.action_space
        is_int = isinstance(action, Discrete)
        self._seen = np.zeros(observation.shape or 1, observation.dtype)
        self._chosen = np.zeros(action.shape or 1, np.int64 if is_int else action.dtype)
        self._buffers = self._seen, self._seen.ravel(), self._chosen, self._chosen.ravel()
        self._constants = {
            "ACTION_IS_INT": is_int,
            "HAS_MASK": bool(env.legal),
            "SQUASHES": squashes,
        }
        self._play: Any = None
        self._worker: _Worker | None = None

    def row(self, env: CompiledEnv) -> list[int]:
        """The environment's addresses."""
        arrays = self._views(env)
        if _layout(arrays) != _layout(self._views(self._env)):
            raise UsageError(f"The states of {env._name} differ in size. Give all the same one.")
        addresses = [array.ctypes.data for array in (env._elapsed, *arrays.values())]
        return native.generator_words(env.np_random) + addresses

    def prepare(self, arguments: tuple[Any, ...]) -> None:
        """Compile for arguments of these types."""
        env, functions, views = self._env, self._functions, self._views(self._env)
        signature = tuple(map(numba.typeof, arguments + self._buffers))
        functions.note(self._constants, list(env.params), _layout(views), signature)
        name = f"play_{functions.finish()}"
        if functions.can_be_cached and name in _LOADED:
            self._play = _LOADED[name]
            return
        state, elapsed = native.type_of_views(views), {"elapsed": env._elapsed}
        scope = vars(kernel) | self._compiled | self._constants
        scope["Params"] = params_class(tuple(env.params))
        scope["state_at"] = native.viewer(views, state, kernel.STATE)
        scope["elapsed_at"] = native.viewer(elapsed, types.int64[::1], kernel.ELAPSED)
        play = FunctionType(kernel.play.__code__, scope)
        play.__qualname__ = name
        try:
            with caching_in(cache_folder(_SOURCES), name):
                self._play = native.njit(signature, cache=functions.can_be_cached, nogil=True)(play)
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            raise self._explained(state, error) from None
        if functions.can_be_cached:
            _LOADED[name] = self._play

    def __call__(self, *arguments: Any) -> None:
        arguments += self._buffers
        if not self._may_hang:
            return self._play(*arguments)
        # A worker that is interrupted may never come back, so it is kept only once it has.
        worker, self._worker = self._worker or _Worker(), None
        error = worker.run(self._play, arguments)
        self._worker = worker
        if error:
            raise error

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _views(self, env: CompiledEnv) -> dict[str, np.ndarray]:
        arrays = env._arrays()
        if "state" in arrays:
            return arrays
        return {"handles": env.state.handles} | {name: arrays[name] for name in self._viewed}

    def _explained(self, state: Any, error: Exception) -> UsageError:
        """Compiled alone, the function at fault gives an error that is about the user's code."""
        env, params = self._env, numba.typeof(self._env._values())
        action = types.int64 if self._constants["ACTION_IS_INT"] else numba.typeof(self._chosen)
        arguments = {
            "start": (state, params, native.STREAM),
            "advance": (state, action, params, native.STREAM),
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


class _Worker:
    """Python handles signals on the main thread, and only while it is outside compiled code."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._errors: SimpleQueue[Exception | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="ppo_mpi rollout", daemon=True).start()

    def run(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> Exception | None:
        self._calls.put((function, arguments))
        return self._errors.get()

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                self._errors.put(call[0](*call[1]))
            except Exception as error:
                self._errors.put(error)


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
