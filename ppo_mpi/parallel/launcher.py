"""What the launcher's environment variables say, before MPI is loaded.

A process inherits the variables of every launcher above it, as when mpirun is typed into a shell
that srun started. Only the nearest one's are true of this job.
"""

import os
from typing import NamedTuple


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
