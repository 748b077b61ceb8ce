"""How Numba compiles the fused backend."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding
from numba import cfunc, njit, types

f32: Any = np.float32
i32: Any = np.int32
i64: Any = np.int64
u64: Any = np.uint64  # an unsigned index needs no test for a negative value

_compile: Any = partial(
    njit, nogil=True, error_model="numpy", fastmath={"contract"}, no_cfunc_wrapper=True
)

# For what kernels call. To return a slice, a function needs Numba's runtime, the NRT.
inner = _compile(no_cpython_wrapper=True, _nrt=True)
# For a function of scalars, so that the loop around it can be vectorised.
inlined = _compile(no_cpython_wrapper=True, forceinline=True)


def kernel(signature: str, *fastmath: str) -> Any:
    """Compiled on import, and cached. It must not allocate.

    With the NRT, each array from Python would cost an allocation, and each slice of it an atomic
    count of references.
    """
    return _compile(signature, cache=True, fastmath={"contract", *fastmath}, _nrt=False)


def linked_by_name(function: Any) -> Any:
    """For a long function of integers that kernels call. `.ctypes` calls it from Python.

    Numba would otherwise copy it into each caller, and compile it again there.
    """
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    compiled = cfunc(signature, cache=True)(function)
    external: Any = types.ExternalFunction(f"ppo_mpi_{function.__name__}", signature)
    binding.add_symbol(external.symbol, compiled.address)
    external.compiled, external.ctypes = compiled, compiled.ctypes
    return external
