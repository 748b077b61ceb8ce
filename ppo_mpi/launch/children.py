"""Child processes that belong to no MPI job of their parent's, and that end with their parent."""

import os
import re
import runpy
import signal
import sys
import threading
from typing import NoReturn

# What a launcher tells the processes of its own job. A user's OMPI_MCA settings are not among it.
_OF_A_JOB = re.compile(
    r"(PMI|PMIX(?!_MCA)|PALS|ALPS_APP|MV2_COMM_WORLD|MPI_LOCAL|MPIR_CVAR_CH3_INTERFACE|HYDI)\w*"
    r"|OMPI_(?!MCA_|ALLOW_)\w*|OMPI_MCA_(ess|orte|pmix|initial_wdir|num_procs|shmem_RUNTIME)\w*"
    r"|SLURM_STEP_NUM_TASKS"
)


def child_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_A_JOB.fullmatch(name)}


def end_now() -> NoReturn:
    """With the workers that its environments started, if this process leads their group."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _run_module_while_input_is_open() -> None:
    """`python -m ppo_mpi.launch.children MODULE ...`. The system closes a dead parent's pipe."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        end_now()

    threading.Thread(target=watch, name="ppo_mpi parent watch", daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_module_while_input_is_open()
