"""Tests marked `mpi` run inside mpirun, where test_mpi_suite.py starts them on 2, 3 and 8 ranks.

Three ranks, which share most things unevenly, are enough for a test that is not about the rank
count itself: `mpi(min_size=3, max_size=3)`. Every further rank repeats the test's imports.
"""

import gc
import math
import os
import re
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
# The test processes share the cores, where spinning thread pools would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # which has no such policy
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # and so would spinning ranks
# Runs note their code and secrets there, which is no business of the developer's home.
os.environ["XDG_STATE_HOME"] = os.path.join(tempfile.gettempdir(), f"ppo_mpi-tests-{os.getuid()}")
# So that jobs started in a scratch folder find tests.support, and take less time.
_paths = [str(ROOT), str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# These start first, so that no worker is left with a long one at the end. Workers take whole files.
LONGEST = ["test_mpi_suite", "test_watchdog", "test_any_network", "test_examples", "test_docs"]
LONGEST += ["test_export", "test_feature_pairs", "test_seams", "test_sweep", "test_train_command"]


def under_mpi(config):
    return config.getoption("--only-mpi") or config.getoption("--with-mpi")


def world_size():
    from mpi4py import MPI

    return MPI.COMM_WORLD.size


def allows(marker, ranks):
    return marker.get("min_size", 1) <= ranks <= marker.get("max_size", math.inf)


def markers_in(source):
    """The keywords of each `mpi` marker, as far as they are plain numbers on its own line."""
    for line in re.findall(r"mark\.mpi.*", source):
        yield {name: int(size) for name, size in re.findall(r"(m.._size)=(\d+)", line)}


def pytest_ignore_collect(collection_path, config):
    # Each rank would otherwise import every test module, with all that those import.
    if config.getoption("--only-mpi") and collection_path.match("test_*.py"):
        markers = markers_in(collection_path.read_text())
        return not any(allows(marker, world_size()) for marker in markers) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Deselect what another launch runs, so that a skip always means that something is wrong."""
    marked = {item: mark.kwargs for item in items if (mark := item.get_closest_marker("mpi"))}
    for item, marker in marked.items():
        if not any(allows(marker, ranks) for ranks in RANK_COUNTS):
            raise pytest.UsageError(f"{item.nodeid} fits none of the rank counts {RANK_COUNTS}.")
    if under_mpi(config):
        elsewhere = [item for item, marker in marked.items() if not allows(marker, world_size())]
        if config.getoption("--only-mpi"):
            elsewhere += [item for item in items if item not in marked]
        else:
            elsewhere += [item for item in items if item.path.name == "test_mpi_suite.py"]
    else:
        elsewhere = list(marked)
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the test modules imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.get_closest_marker("mpi"):
        report.outcome, report.longrepr = "failed", f"An mpi test was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_snapshots_by_the_clock(monkeypatch):
    """A run in this process leaves the same checkpoints on a slow machine as on a quick one."""
    monkeypatch.setattr("ppo_mpi.run.saving.LEAST_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def with_a_short_trial_of_twins(request, monkeypatch):
    """The whole one is a seventh of a tiny run, and the tests of compiled environments have it."""
    if request.path.parent.name != "compiled":
        monkeypatch.setattr("ppo_mpi.tasks.compiled.source._TRIAL_STATES", 4)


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
