"""Start real jobs, each with a time limit."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RANK_COUNTS = (2, 3, 8)
TIMEOUT = 240
# Without these, Open MPI refuses to run as root, or more ranks than cores.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpirun():
    """PPO_MPI_TEST_MPIRUN names another library's launcher; set MPI4PY_LIBMPI to match."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    found = shutil.which(os.environ.get("PPO_MPI_TEST_MPIRUN", "mpirun"), path=search)
    assert found, "The tests need mpirun. scripts/setup installs one."
    return found


@contextmanager
def started(*words, ranks=None, env=None, **popen):
    """`python WORDS`, under mpirun if `ranks` is given. It is ended on leaving the context."""
    launcher = [mpirun(), "-n", str(ranks)] if ranks else []
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*launcher, sys.executable, *map(str, words)],
        env=os.environ | OPEN_MPI | (env or {}),
        text=True,
        **pipes | popen,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def python(*words, ranks=None, env=None, timeout=TIMEOUT, input=None, **popen):
    """Run `python WORDS` to its end. Returns a CompletedProcess."""
    popen |= {"stdin": subprocess.PIPE} if input is not None else {}
    with started(*words, ranks=ranks, env=env, **popen) as process:
        stdout, stderr = process.communicate(input, timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(name, *flags, status=0, **settings):
    """Run `python -m ppo_mpi.NAME FLAGS`, and check its exit status unless that is None."""
    result = python("-m", f"ppo_mpi.{name}", *flags, **settings)
    assert status in (None, result.returncode), f"{result.stdout}\n{result.stderr}"
    return result
