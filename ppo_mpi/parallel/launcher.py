"""What the launcher's environment variables say, before MPI is loaded."""

import os

# In this order, because mpirun inside a Slurm job inherits Slurm's count of its own helpers.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "PMI_ID")
_RANKS_OF_CLUSTERS = ("PALS_RANKID", "ALPS_APP_PE")


def launcher_size() -> tuple[str, int] | None:
    """The variable that gives the number of processes started, and its value."""
    return _first_number(_SIZES)


def launcher_rank() -> int:
    in_step = ("SLURM_PROCID",) if "SLURM_STEP_NUM_TASKS" in os.environ else ()
    found = _first_number(_RANKS + _RANKS_OF_CLUSTERS + in_step)
    return found[1] if found else 0


def maybe_several_ranks() -> bool:
    size = launcher_size()
    return size[1] > 1 if size else _first_number(_RANKS + _RANKS_OF_CLUSTERS) is not None


def _first_number(names: tuple[str, ...]) -> tuple[str, int] | None:
    numbers = ((n, int(os.environ[n])) for n in names if os.environ.get(n, "").isdecimal())
    return next(numbers, None)
