"""Tests marked `mpi` run inside mpirun, where test_mpi_suite.py starts them on 2, 3 and 8 ranks."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.jobs import RANK_COUNTS, ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Two test processes share the cores, where spinning thread pools would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # and so would spinning ranks
# So that jobs started in a scratch folder find tests.support, and end sooner.
_paths = [str(ROOT), str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


def under_mpi(config):
    return config.getoption("--only-mpi") or config.getoption("--with-mpi")


def least_ranks(item):
    return item.get_closest_marker("mpi").kwargs.get("min_size", 1)


def most_ranks(item):
    """A test that uses three ranks of any launch gains nothing from a launch on eight."""
    return item.get_closest_marker("mpi").kwargs.get("max_size", max(RANK_COUNTS))


def pytest_ignore_collect(collection_path, config):
    # Each rank would otherwise import every test module, with all that those import.
    if config.getoption("--only-mpi") and collection_path.match("test_*.py"):
        return "mark.mpi" not in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Deselect what another launch runs, so that a skip always means that something is wrong."""
    marked = [item for item in items if item.get_closest_marker("mpi")]
    for item in marked:
        if least_ranks(item) > max(RANK_COUNTS):
            raise pytest.UsageError(f"{item.nodeid} needs more ranks than any launch has.")
    if under_mpi(config):
        from mpi4py import MPI

        elsewhere = [
            item
            for item in marked
            if not least_ranks(item) <= MPI.COMM_WORLD.size <= most_ranks(item)
        ]
        if config.getoption("--only-mpi"):
            elsewhere += [item for item in items if item not in marked]
        else:
            elsewhere += [item for item in items if item.path.name == "test_mpi_suite.py"]
    else:
        elsewhere = marked
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.get_closest_marker("mpi"):
        report.outcome, report.longrepr = "failed", f"An mpi test was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def comm():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def shared_path(comm):
    """One temporary folder for all ranks."""
    from tests.support.runs import wait_for_all

    path = Path(comm.bcast(tempfile.mkdtemp() if comm.rank == 0 else None))
    yield path
    # After a failure the other ranks never arrive; -x and mpi4py's runner then abort the job.
    if wait_for_all(comm, seconds=20) and comm.rank == 0:
        shutil.rmtree(path)
