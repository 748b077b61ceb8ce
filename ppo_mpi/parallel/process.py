"""This process: the launcher that started it, its cores and threads, and its children."""

import atexit
import ctypes
import os
import re
import runpy
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple, NoReturn
from weakref import WeakSet


class _Launcher(NamedTuple):
    size: str
    rank: str
    # A variable that only an mpirun sets. A scheduler may start an mpirun, but not the reverse.
    mark: str = ""


_LAUNCHERS = (
    _Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _Launcher("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
# Of launchers that give no size. Slurm sets the last two as well, beside its own size.
_BARE_RANKS = ("PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_RANKS_OF_ANY = ("PMI_RANK", "PMIX_RANK")
# What a launcher tells the processes of its own job. A user's OMPI_MCA settings are not among it.
_OF_A_JOB = re.compile(
    r"(PMI|PMIX(?!_MCA)|PALS|ALPS_APP|MV2_COMM_WORLD|MPI_LOCAL|MPIR_CVAR_CH3_INTERFACE|HYDI)\w*"
    r"|OMPI_(?!MCA_|ALLOW_)\w*|OMPI_MCA_(ess|orte|pmix|initial_wdir|num_procs|shmem_RUNTIME)\w*"
    r"|SLURM_STEP_NUM_TASKS"
)
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
# The numbers of two of glibc's settings.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Files whose closing tells others that this process is dead. A worker that an environment forked
# must not keep them open.
CLOSED_IN_FORKS: WeakSet[IO[bytes]] = WeakSet()


def _close_inherited() -> None:
    for file in list(CLOSED_IN_FORKS):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def launcher_size() -> tuple[str, int] | None:
    """The variable that gives the number of processes started, and its value."""
    nearest = _nearest()
    return (nearest.size, int(os.environ[nearest.size])) if nearest else None


def launcher_rank() -> int:
    nearest = _nearest()
    names = [nearest.rank] if nearest else []
    return next(
        (int(os.environ[n]) for n in (*names, *_BARE_RANKS, *_RANKS_OF_ANY) if _is_set(n)), 0
    )


def maybe_several_ranks() -> bool:
    size = launcher_size()
    return size[1] > 1 if size else any(map(_is_set, _BARE_RANKS + _RANKS_OF_ANY))


def _nearest() -> _Launcher | None:
    """An mpirun before a scheduler, and of two alike the larger: a shell is a job of one."""
    found = [launcher for launcher in _LAUNCHERS if _is_set(launcher.size)]
    if any(map(_is_set, _BARE_RANKS)):
        found = [launcher for launcher in found if int(os.environ[launcher.size]) > 1]
    return max(
        found, key=lambda it: (it.mark in os.environ, int(os.environ[it.size])), default=None
    )


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").isdecimal()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, so each step would fault them in again."""
    with suppress(OSError, AttributeError):  # other C libraries have no such call
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 256 << 20)


def allowed_cores() -> frozenset[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def available_cores() -> int:
    return len(allowed_cores())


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
        for name in THREAD_VARIABLES:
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


def child_environment() -> dict[str, str]:
    """For a child that belongs to no MPI job of this process."""
    return {name: value for name, value in os.environ.items() if not _OF_A_JOB.fullmatch(name)}


def end_family(pid: int) -> None:
    """Kill a process's descendants, and then its group if it leads one, which has its orphans."""
    import psutil

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def end_now() -> NoReturn:
    """With the workers that its environments started."""
    # The main thread may see a child die and leave, before another thread has killed the rest.
    atexit.register(threading.Event().wait)
    end_family(os.getpid())
    os._exit(1)


def _run_module_while_input_is_open() -> None:
    """`python -m ppo_mpi.parallel.process MODULE ...`. The system closes a dead parent's pipe."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        end_now()

    threading.Thread(target=watch, name="ppo_mpi parent watch", daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_module_while_input_is_open()
