"""How Numba compiles the fused backend: each kernel is a C function, compiled on first use.

The code is kept in a folder outside the install, which one process fills while the others wait.
"""

import glob
import hashlib
import inspect
import os
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numba
import numpy
import platformdirs
from llvmlite import binding
from numba import njit, types
from numba.core import serialize
from numba.core.caching import _cache_log
from numba.core.ccallback import CFunc
from numba.core.codegen import get_host_cpu_features
from numba.core.runtime import rtsys
from numba.extending import typeof_impl

from ppo_mpi.nets import soap
from ppo_mpi.nets.backend import ADAM_BETAS, CompileError
from ppo_mpi.nets.network import LOG_STD_BOUNDS
from ppo_mpi.parallel.shared_memory import LINE

_ASKED = getattr(numba.config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _ASKED is None else _ASKED

# How many float32 values one vector holds, on the CPU that Numba compiles for.
# Arm's registers hold 4, but there are enough of them to work in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES or "+neon" in _FEATURES else 4


# No compiled code comes from these, so an edit to them leaves the cache good.
_PLAIN_PYTHON = {"backend", "passes", "tape", "tracing", "user_code", "audited", "edits", "watch"}
# The variables by which a user changes what Numba generates.
_SETTINGS = "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "BOUNDSCHECK", "DISABLE_INTEL_SVML"
# For another process that compiles the same function, and may have been suspended.
_SECONDS_TO_WAIT = 60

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
            kinds = self.signature.args, self.signature.return_type
            self._code = CFunc(function, kinds, locals={}, options={"error_model": "numpy"})
            # The folder's name does not cover a kernel that is defined outside this package.
            source = zlib.crc32(Path(inspect.getfile(function)).read_bytes())
            name, is_ours = f"{self.name}-{source:08x}", self.name.startswith("ppo_mpi.")
            CodeFile(_kernels_folder(), name, is_ours, _announce).compile(self._code)
        except Exception as error:
            raise CompileError(error) from error
        return cast(int, self._code.address)


@cache
def _kernels_folder() -> Path:
    sources = sorted(p for p in Path(__file__).parent.glob("*.py") if p.stem not in _PLAIN_PYTHON)
    constants = LANES, ADAM_BETAS, LOG_STD_BOUNDS, LINE
    return cache_folder([*sources, Path(soap.__file__)], constants)


@cache
def _announce() -> None:
    if not glob.glob("*.nbc", root_dir=_kernels_folder()):
        print(f"Compiling the fused kernels, once, into {_kernels_folder()}", file=sys.stderr)


@typeof_impl.register(Kernel)
def _as_external_function(kernel: Kernel, context: Any) -> Any:
    return types.ExternalFunction(kernel.name, kernel.signature)


def cache_folder(sources: Iterable[Path], constants: Any = ()) -> Path:
    """Its name covers all that the code depends on, so nothing in it can go stale."""
    cpu = binding.get_host_cpu_name(), get_host_cpu_features()
    settings = [os.environ.get(f"NUMBA_{name}") for name in _SETTINGS]
    files = [(path.name, path.read_bytes()) for path in sources]
    facts = [numba.__version__, numpy.__version__, sys.version, cpu, settings, files, constants]
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    with suppress(OSError, RuntimeError):  # the latter where the user has no home
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("ppo_mpi")
        (folder := Path(root, name)).mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    # Home is read-only on many clusters' nodes. The cache is code, so its place must be private.
    with warnings.catch_warnings(), suppress(OSError):
        warnings.simplefilter("ignore")  # that a batch job has no XDG_RUNTIME_DIR
        return platformdirs.user_runtime_path("ppo_mpi", version=name, ensure_exists=True)
    return Path(os.devnull, name)  # where nothing is found, and nothing kept


class CodeFile:
    """One function's code on disk, in place of Numba's cache, which trusts whatever it finds.

    The file begins with a digest of its name and code. One that does not match it, or cannot be
    read or written, costs a compilation and nothing else.
    """

    def __init__(
        self, folder: Path, name: str, is_ours: bool, on_miss: Callable[[], None] = lambda: None
    ) -> None:
        self._is_ours = is_ours
        self._path, self._on_miss, self._held = folder / f"{name}.nbc", on_miss, ExitStack()

    def compile(self, function: Any, *signature: Any) -> None:
        """Compile a dispatcher or a C function of Numba's, which calls the two methods below."""
        function._cache = self
        with self._held:
            function.compile(*signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Loading the whole compiler is most of a warm start. But it defines symbols, also those of
        # Numba's extensions, that a user's code may name.
        rtsys.initialize(context) if self._is_ours else context.refresh()
        if not (code := self._read()):
            from filelock import FileLock  # slow to import, and a warm start takes no lock

            with suppress(OSError, NotImplementedError):  # without the lock, several compile
                lock = FileLock(self._path.with_suffix(".lock"), timeout=_SECONDS_TO_WAIT)
                self._held.enter_context(lock)
            code = self._read()
        with suppress(Exception):  # as when a module that the code names has gone
            return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(code))
        return self._on_miss()

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses, which hold only in this process
            return
        code = serialize.dumps(result._reduce())
        with suppress(OSError):
            self._path.unlink(missing_ok=True)
            self._path.write_bytes(self._digest(code) + code)
            _cache_log("[cache] data saved to %r", str(self._path))

    def _read(self) -> bytes:
        with suppress(OSError):
            content = self._path.read_bytes()
            if content[:32] == self._digest(content[32:]):
                return content[32:]
        return b""

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(repr(self._path.parts[-2:]).encode() + code).digest()
