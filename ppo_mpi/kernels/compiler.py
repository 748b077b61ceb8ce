"""How Numba compiles the fused backend: each kernel is a C function, compiled on first use."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from llvmlite import binding
from numba import cfunc, njit, types
from numba.core import config
from numba.core.codegen import get_host_cpu_features
from numba.extending import typeof_impl

from ppo_mpi.kernels.cache import cache_folder, caching_in
from ppo_mpi.nets.actions import LOG_STD_BOUNDS
from ppo_mpi.nets.backend import ADAM_BETAS, CompileError

_ASKED = getattr(config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _ASKED is None else _ASKED

# How many float32 values one vector holds, on the CPU that Numba compiles for.
# Arm's registers hold 4, but there are enough of them to work in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES or "+neon" in _FEATURES else 4


# No compiled code comes from these, so an edit to them leaves the cache good.
_PLAIN_PYTHON = {"backend", "cache", "passes", "tape", "tracing", "user_code"}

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
            with caching_in(_cache_folder(), self.name) as is_first:
                if is_first and not any(_cache_folder().glob("*.ready")):
                    print(
                        f"Compiling the fused kernels, once, into {_cache_folder()}",
                        file=sys.stderr,
                    )
                self._code = cfunc(self.signature, cache=True, error_model="numpy")(function)
        except Exception as error:
            raise CompileError(error) from error
        return cast(int, self._code.address)


@cache
def _cache_folder() -> Path:
    sources = sorted(p for p in Path(__file__).parent.glob("*.py") if p.stem not in _PLAIN_PYTHON)
    return cache_folder(sources, (LANES, ADAM_BETAS, LOG_STD_BOUNDS))


@typeof_impl.register(Kernel)
def _as_external_function(kernel: Kernel, context: Any) -> Any:
    return types.ExternalFunction(kernel.name, kernel.signature)
