"""Refuse what cannot fit in a host's memory, before it is allocated."""

import os
import resource
import statistics
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from ppo_mpi.errors import UsageError

# Columns of /proc/self/statm.
_VIRTUAL, _RESIDENT, _DATA = 0, 1, 5


def available_bytes(processes: int = 1) -> int:
    """The least of what the system has free, a cgroup allows, and `ulimit` leaves the processes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        free = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(int(free) * 1024)
    with suppress(OSError, IndexError):
        group = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for folder in group, *group.parents:
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    with suppress(OSError, ValueError):  # the older kind of cgroup, as a container sees its own
        limits.append(int(Path("/sys/fs/cgroup/memory/memory.limit_in_bytes").read_text()))
    for kind, column in (resource.RLIMIT_AS, _VIRTUAL), (resource.RLIMIT_DATA, _DATA):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(processes * max(0, cap - _own_bytes(column)))
    return min(limits)


def typical_growth(action: Callable[[], None], times: int) -> int:
    """The median of the bytes that each call adds to this process. 0 where that is unknown."""
    sizes = [_own_bytes(_RESIDENT)]
    for _ in range(times):
        action()
        sizes.append(_own_bytes(_RESIDENT))
    return max(0, statistics.median_low([b - a for a, b in pairwise(sizes)] or [0]))


def _own_bytes(column: int) -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[column]) * os.sysconf(
            "SC_PAGE_SIZE"
        )
    return 0


def check_fits(what: str, needed: float, available: int, remedy: str) -> None:
    if needed > available:
        raise UsageError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory on this host, which has "
            f"{available / 2**30:,.1f} GiB available. {remedy}"
        )
