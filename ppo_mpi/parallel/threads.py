"""Hold every library to the same number of compute threads, for the length of a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_without_thread_pools() -> None:
    """Call before NumPy loads, or each rank's BLAS first starts a thread for every core."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if "numba" not in sys.modules:
        os.environ["NUMBA_NUM_THREADS"] = "1"


@contextmanager
def compute_threads(count: int) -> Iterator[None]:
    """Libraries that are loaded are told now; the variables tell those that load later."""
    from threadpoolctl import threadpool_limits

    with ExitStack() as undo:
        for name in _VARIABLES:
            undo.enter_context(environment_variable(name, str(count)))
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        if numba := sys.modules.get("numba"):
            # Numba refuses a new NUMBA_NUM_THREADS once its pool runs, so the pool is masked.
            undo.callback(numba.set_num_threads, numba.get_num_threads())
            numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        undo.enter_context(threadpool_limits(count))
        yield


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
