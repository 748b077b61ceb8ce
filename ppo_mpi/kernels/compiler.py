"""How Numba compiles the fused backend: each kernel is a C function, compiled on first use.

The code is kept in a folder outside the install, which one process fills while the others wait.
"""

import hashlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numba
import numpy
import platformdirs
from llvmlite import binding
from numba import cfunc, njit, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import typeof_impl

from ppo_mpi.nets.backend import ADAM_BETAS, CompileError
from ppo_mpi.nets.network import LOG_STD_BOUNDS

_ASKED = getattr(numba.config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _ASKED is None else _ASKED

# How many float32 values one vector holds, on the CPU that Numba compiles for.
# Arm's registers hold 4, but there are enough of them to work in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES or "+neon" in _FEATURES else 4


# No compiled code comes from these, so an edit to them leaves the cache good.
_PLAIN_PYTHON = {"backend", "passes", "tape", "tracing", "user_code"}

# For a short function that kernels call.
inlined: Any = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)  # type: ignore[call-overload]


class Kernel:
    """A function of integers and matrices, as its annotations say. Kernels may call each other.

    No kernel sees a NumPy array or allocates, so none pays for Numba's reference counts.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, declared = function, inspect.signature(function)
        self.parameters = [parameter.annotation for parameter in declared.parameters.values()]
        kinds = [types.int64 if kind is int else kind.numba_type for kind in self.parameters]
        self.signature = (types.int64 if declared.return_annotation is int else types.void)(*kinds)
        self.name = f"{function.__module__}.{function.__name__}"

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.name} can only be called by a Tape or by another kernel.")

    @cached_property
    def address(self) -> int:
        function = self._function
        # Those that it calls are linked by name, where Numba would compile them again inside it.
        for name in function.__code__.co_names:
            if isinstance(callee := function.__globals__.get(name), Kernel):
                binding.add_symbol(callee.name, callee.address)
        try:
            with caching_in(_kernels_folder(), self.name) as is_first:
                if is_first and not any(_kernels_folder().glob("*.ready")):
                    print(
                        f"Compiling the fused kernels, once, into {_kernels_folder()}",
                        file=sys.stderr,
                    )
                self._code = cfunc(self.signature, cache=True, error_model="numpy")(function)
        except Exception as error:
            raise CompileError(error) from error
        return cast(int, self._code.address)


@cache
def _kernels_folder() -> Path:
    sources = sorted(p for p in Path(__file__).parent.glob("*.py") if p.stem not in _PLAIN_PYTHON)
    return cache_folder(sources, (LANES, ADAM_BETAS, LOG_STD_BOUNDS))


@typeof_impl.register(Kernel)
def _as_external_function(kernel: Kernel, context: Any) -> Any:
    return types.ExternalFunction(kernel.name, kernel.signature)


def cache_folder(sources: Iterable[Path], constants: Any = ()) -> Path:
    """Numba notices a change only in a function's own file, so the name covers all that it uses."""
    cpu = [binding.get_host_cpu_name(), get_host_cpu_features()]
    cpu += [os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
    files = [(str(path), path.stat().st_mtime, path.read_bytes()) for path in sources]
    facts = [numba.__version__, numpy.__version__, sys.version, cpu, files, constants]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    with suppress(OSError, RuntimeError):  # the latter where the user has no home
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("ppo_mpi")
        (folder := Path(root, name)).mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    # Home is read-only on many clusters' nodes. The cache is code, so its place must be private.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a batch job has no XDG_RUNTIME_DIR
        return platformdirs.user_runtime_path("ppo_mpi", version=name, ensure_exists=True)


@contextmanager
def caching_in(folder: Path, name: str) -> Iterator[bool]:
    """Yields whether this process is the first to compile `name`. Any others wait for that one."""
    ready = folder / f"{name}.ready"
    with ExitStack() as undo:
        undo.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)  # type: ignore[attr-defined]
        numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
        if not ready.exists():
            from filelock import FileLock  # slow to import, and a warm start takes no lock

            lock = FileLock(folder / f"{name}.lock")
            undo.callback(lock.release)
            with suppress(OSError):  # without locks, several compile; Numba writes atomically
                lock.acquire()
            if not ready.exists():
                yield True
                ready.touch()
                return
            lock.release()
        yield False
