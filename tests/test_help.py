import pytest

from ppo_mpi.__main__ import COMMANDS
from tests.support.jobs import python


@pytest.mark.parametrize("command", COMMANDS)
def test_help_waits_for_no_heavy_import(command):
    result = python("-X", "importtime", "-m", "ppo_mpi", command, "--help")
    assert (result.returncode, "usage:" in result.stdout) == (0, True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numba", "numpy", "mpi4py", "matplotlib", "tabulate"}
